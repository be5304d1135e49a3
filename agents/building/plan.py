"""What follows from an agent, its configs and its environment's spec, before anything holds state."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...actors.compiled_policy import CompiledPolicy
from ...actors.evaluator import Evaluator
from ...actors.game_policy import GamePolicy
from ...actors.policy import PolicyInputs
from ...actors.trained_policy import PolicyMakers, TrainedPolicy
from ...configs.numbers import as_fields
from ...configs.run import RunConfig
from ...environments.games.joint import spec_of_agent
from ...environments.goals.judge import Goals
from ...environments.specs.spaces import map_spaces
from ...environments.specs.spec import EnvironmentSpec
from ...learners.compiled_step import CompiledStep
from ...learners.layout import Trees, Vectors, layouts_of, unflatten_all
from ...learners.peers import ALONE, Peers
from ...learners.recipe import Schedule
from ...learners.sgd_step import SGDStep
from ...networks.views import policy_view
from ...replay.adders import blank_item
from ...replay.back_ends import TablePlan
from ...replay.datasets.episodes import Dataset
from ...replay.datasets.offline import OfflineData
from ...replay.items import Sequences, Trajectory, Transition, select, with_info
from ...replay.table_specs import MAIN, Prioritized, TableSpec, side_rows
from ...runtime.errors import TroupeError
from ...runtime.seeds import Stream
from ...runtime.stopwatch import Stopwatch
from ...runtime.xla.threads import cpu_for_learning
from ..addons.extra_experience import DEMONSTRATIONS, demonstration_items, with_extra_experience
from ..agent import Agent
from ..factories import make_agent
from ..teams.checks import check_no_game_settings
from ..teams.fixed import alone
from ..teams.game_agent import LearningTeam, make_game_agent
from .dependence import check_keeps_to_view
from .masks import check_heeds_masks, naming_masks
from .users_losses import with_users_losses

_PAST_ANY_WARM_UP = 1e12  # steps
_SMALL_UPDATE = 8_000_000  # the policy's parameters times the steps in a minibatch


class Plan:
    def __init__(
        self,
        run: RunConfig,
        config: Any,
        spec: EnvironmentSpec,
        dataset: Dataset | None = None,
        peers: Peers = ALONE,
        demonstrations: Dataset | None = None,
    ) -> None:
        self.run, self.config, self.spec, self.peers = run, config, spec, peers
        self._source = run.env or (f"dataset {run.dataset}" if run.dataset else "this environment")
        self._goals: Goals | None = None
        self._unseen: dict[str, Any] = {}  # the spaces that a loaded policy is not given
        self._demonstrations = demonstrations
        self._policy_view = spec if spec.game else policy_view(spec, config)
        with naming_masks(spec, run.agent):
            agent = self._make_agent(config)
            self.layouts = layouts_of({name: agent.groups[name] for name in agent.policy.groups})
        self.agent = with_extra_experience(agent, run, spec, self.goals, demonstrations)
        self.unflatten = functools.partial(unflatten_all, self.layouts)
        self.data = self._offline_data(dataset) if dataset else None
        self.stopwatch = Stopwatch()
        self.is_compiled = False  # a run sets it, before `step` is used

    def with_numbers(self, numbers: Mapping[str, Any]) -> "Plan":
        """For tracing: its agent and `sgd_step` have these arrays in the place of those fields of the config."""
        twin, config = copy.copy(self), copy.copy(self.config)
        vars(config).update(as_fields(config, numbers))
        agent = self._make_agent(config)
        agent = with_extra_experience(agent, self.run, self.spec, self.goals, self._demonstrations)
        policy = dataclasses.replace(agent.policy, initial_state=self.agent.policy.initial_state)
        twin.config, twin.agent, twin.step = config, dataclasses.replace(agent, policy=policy), copy.copy(self.step)
        twin.step.sgd_step = SGDStep(with_users_losses(twin.agent), self.step.devices.axis_name)
        return twin

    def with_config(self, config: Any) -> "Plan":
        """For checking other numbers. Its step is never traced whole."""
        twin = copy.copy(self)
        for cached in ("demonstrations", "blank_step", "tables", "step"):
            vars(twin).pop(cached, None)
        agent = with_extra_experience(self._make_agent(config), self.run, self.spec, self.goals, self._demonstrations)
        twin.config, twin.agent, twin.is_compiled = config, agent, True
        twin.layouts = layouts_of({name: agent.groups[name] for name in agent.policy.groups})
        return twin

    def policy(self, rank: np.ndarray, seed: Sequence[int], evaluating: bool) -> CompiledPolicy:
        return self._policy(rank, seed, evaluating, lambda step: step)

    def sampling_policy(self, rank: np.ndarray, seed: Sequence[int], evaluating: bool) -> CompiledPolicy:
        """It acts as the actor that explores least would at the end of training."""

        def at_the_end(step: PolicyInputs) -> PolicyInputs:
            clock = {"env_steps": jnp.float32(_PAST_ANY_WARM_UP), "progress": jnp.float32(1)}
            return dataclasses.replace(step, evaluating=False, rank=jnp.ones_like(step.rank), **clock)

        return self._policy(rank, seed, evaluating, at_the_end)

    def explaining_policy(self, rank: np.ndarray, seed: Sequence[int], evaluating: bool) -> CompiledPolicy:
        """It evaluates, but keeps its extras."""
        return self._policy(rank, seed, False, functools.partial(dataclasses.replace, evaluating=True, explaining=True))

    def trained_policy(self, vectors: Vectors, seed: int = 0) -> Any:
        """A `TrainedPolicy`, or a `GamePolicy`. `vectors` has the policy's groups, and any of the others."""
        others = layouts_of({name: group for name, group in self.agent.groups.items() if name not in self.layouts})
        layouts = self.layouts | {
            name: each for name, each in others.items() if each.size == len(vectors.get(name, ()))
        }
        params = unflatten_all(layouts, Vectors({name: vectors[name] for name in layouts if name in vectors}))
        if not self.spec.game:
            return self._deployed(params, seed)
        members: dict[str, TrainedPolicy] = {}
        for team in self.agent.networks.teams.values():
            own = Trees(
                {name: params[team.prefix + name] for name in team.agent.groups if team.prefix + name in params}
            )
            members |= {name: self._as_member(team, name)._deployed(own, seed) for name in team.team.agents}
        fixed = {}
        for agents, player in self.agent.networks.fixed.values():
            for name in agents:
                lone = dataclasses.replace(self.agent, policy=alone(player, name, self.spec))
                fixed[name] = self.with_agent(lone, spec_of_agent(self.spec, name))._deployed(params, seed)
        first, *others = self.agent.networks.teams.values()
        search = first.planner and first.planner.searcher(first.policy.decide_for_rows, params, seed)
        return GamePolicy(self.spec.game, members, fixed, not (others or first.team.has_ids), search)

    def with_agent(self, agent: Agent, spec: EnvironmentSpec) -> "Plan":
        """For acting alone."""
        twin = copy.copy(self)
        twin.agent, twin.spec, twin._policy_view = agent, spec, spec
        twin.layouts = layouts_of({name: agent.groups[name] for name in agent.policy.groups})
        return twin

    def _make_agent(self, config: Any) -> Agent:
        if self.spec.game:
            return make_game_agent(self.run, config, self.spec, self._source)
        check_no_game_settings(self.run, self._source)
        return make_agent(self.run.agent, config, self.spec, self._source)

    def _as_member(self, team: LearningTeam, name: str) -> "Plan":
        twin, spec = copy.copy(self), team.team.own_spec
        twin.agent, twin.spec, twin._policy_view = team.member(name), spec, policy_view(spec, self.config)
        return twin

    def _deployed(self, params: Trees, seed: int) -> TrainedPolicy:
        if self._policy_view is self.spec:
            return TrainedPolicy(self.spec, self._policy_makers, params, seed)
        deployed = copy.copy(self)
        deployed._unseen = {
            key: part for key, part in self.spec.observation.items() if key not in self._policy_view.observation
        }
        deployed.spec = self._policy_view
        has_critic = hasattr(self.config, "value_keys")
        for_values = TrainedPolicy(self.spec, self._policy_makers, params, seed) if has_critic else None
        return TrainedPolicy(deployed.spec, deployed._policy_makers, params, seed, for_values)

    def evaluator(self, episodes: int, environments: int | None = None) -> Evaluator:
        make_policy = self.sampling_policy if self.run.eval_sample else self.policy
        return Evaluator(self.run.for_evaluation(), self.spec, make_policy, self.layouts, episodes, environments)

    def evaluation_text(self) -> str:
        """The evaluation policy's program, which is the same for settings that it does not use."""
        policy = (self.sampling_policy if self.run.eval_sample else self.policy)(np.zeros(1), [0], evaluating=True)
        inputs = (self.spec.blank_observation(1), policy.initial_state, np.zeros(2, np.uint32), np.zeros(2, np.float32))
        return jax.jit(policy.decide).lower(self._policy_shapes, *inputs).as_text()

    def for_policy(self, vectors: Vectors) -> Vectors:
        """The groups that the policy needs."""
        return Vectors({name: vectors[name] for name in self.layouts})

    def goals(self, instance: Any = None) -> Goals:
        """For hindsight. The first call decides whose they are: those of `instance`, or else of the run's `env`."""
        if self._goals is None and instance is not None:
            self._goals = Goals(instance, self.spec, self.run.env or type(instance).__name__)
        self._goals = self._goals or Goals.open(self.run, self.spec)
        return self._goals

    @functools.cached_property
    def demonstrations(self) -> Transition | None:
        if self._demonstrations is None:
            return None
        return demonstration_items(self._demonstrations, self.agent, self.run, self.tables.blank)

    @functools.cached_property
    def blank_step(self) -> Trajectory:
        policy, params = self.policy(np.zeros(1), [0], evaluating=False), self._policy_shapes
        with naming_masks(self.spec, self.run.agent):
            step = policy.blank_step(params)
        if self.spec.adds_mask:
            check_heeds_masks(policy, params, step.observation, self.run.agent)
        if self._policy_view is not self.spec:
            check_keeps_to_view(policy, params, step.observation, self._policy_view, self.run.agent)
        return step._replace(extras=with_info(step.extras, dict.fromkeys(self.run.info, step.reward)))

    @functools.cached_property
    def tables(self) -> TablePlan:
        main = self.agent.table
        sides = {name: TableSpec(main.items, side.sampling) for name, side in self.agent.side_tables.items()}
        if self.run.demonstrations:
            sides[DEMONSTRATIONS] = dataclasses.replace(sides[DEMONSTRATIONS], holds_dataset=True)
        if self.data is None:
            return TablePlan({MAIN: main, **sides}, blank_item(main.items, self.blank_step), self.spec)
        blank = jax.tree.map(np.zeros_like, select(self.data.training, 0))
        return TablePlan({MAIN: TableSpec(main.items, self.data.sampling, holds_dataset=True)}, blank, self.spec)

    @functools.cached_property
    def step(self) -> CompiledStep:
        """Only a learner needs this, and with it the user's loss."""
        agent = dataclasses.replace(with_users_losses(self.agent), schedule=self.schedule)
        weighted = any(isinstance(table.sampling, Prioritized) for table in self.tables.specs.values())
        with naming_masks(self.spec, self.run.agent):
            return CompiledStep(
                agent, self.tables.blank, self.run.devices, weighted, not self.is_compiled, self.peers, self._own_cpu()
            )

    @property
    def schedule(self) -> Schedule:
        """On-policy, each actor adds its rollout to the agent's batch.

        Actor threads fill any other queue with several batches at once, and one call then learns from them all.
        """
        own, table = self.agent.schedule, self.agent.table
        if table.on_policy and self.run.actors:
            return dataclasses.replace(own, batch_size=own.batch_size * self.run.actors)
        per_call = own.batch_size * own.batches_per_call * (1 if own.shuffles else self.config.accumulate)
        if table.sampling.pace.consumes and self.run.actor_threads and not self.width % per_call:
            return dataclasses.replace(own, batches_per_call=own.batches_per_call * self.width // per_call)
        return own

    @property
    def batch_rows(self) -> dict[str, int]:
        """How many rows of one device's batch each table gives."""
        schedule = self.schedule
        size = schedule.batch_size * (1 if schedule.shuffles else self.config.accumulate) // self.run.devices
        sides = {name: side_rows(side, size) for name, side in self.agent.side_tables.items()}
        return {MAIN: size - sum(sides.values()), **sides}

    @property
    def width(self) -> int:
        """The environments that the learner's own process steps."""
        return 0 if self.data else self.config.num_envs * max(self.run.actor_threads, 1)

    @property
    def policy_lag(self) -> int:
        """The calls by which the policy that acts may be behind an on-policy learner."""
        return getattr(self.config, "policy_lag", 0) if self.agent.table.on_policy else 0

    @property
    def has_small_updates(self) -> bool:
        """Whether one thread is faster than several, which would spend their time waking each other."""
        items, schedule = self.agent.table.items, self.agent.schedule
        steps = schedule.batch_size * (items.length if isinstance(items, Sequences) else 1) / schedule.minibatches
        return steps * sum(layout.size for layout in self.layouts.values()) < _SMALL_UPDATE and not self.spec.has_images

    def describe_policy(self) -> dict[str, Any]:
        """The names and shapes that a snapshot's vectors stand for."""
        return {name: layout.describe() for name, layout in self.layouts.items()}

    @property
    def _policy_makers(self) -> PolicyMakers:
        return PolicyMakers(self.policy, self.sampling_policy, self.explaining_policy)

    @property
    def _policy_shapes(self) -> Trees:
        return Trees({name: each.shapes for name, each in self.layouts.items()})

    def _own_cpu(self) -> Any:
        """An environment in JAX has its arrays on the caller's device."""
        if (self.is_compiled and not self.data) or self.run.devices > 1:
            return None
        return cpu_for_learning(self.has_small_updates, cores_taken=0 if self.run.ray_address else self.run.actors)

    def _policy(
        self, rank: np.ndarray, seed: Sequence[int], evaluating: bool, adapt: Callable[[PolicyInputs], PolicyInputs]
    ) -> CompiledPolicy:
        agent, unseen = self.agent, self._unseen

        def act(step: PolicyInputs) -> Any:
            if unseen:  # an agent's policy takes whole observations, and may compute a value beside its action
                zeros = map_spaces(lambda space: np.zeros((len(rank), *space.shape), space.observed_dtype), unseen)
                step = dataclasses.replace(step, observation=step.observation | zeros)
            return agent.policy.act(adapt(step), agent.config, agent.networks)

        return CompiledPolicy(act, agent.policy.initial_state, self.spec, rank, seed, evaluating, self.stopwatch)

    def _offline_data(self, dataset: Dataset) -> OfflineData:
        if self.agent.side_tables or self.agent.table.has_own_adder:
            raise TroupeError(
                f"{self.run.agent} has side tables or an adder of its own, which a dataset does not fill."
            )
        fraction = getattr(self.config, "validation_fraction", 0.0)
        return OfflineData.of(dataset, self.agent.table, self.run.agent, fraction, (self.run.seed, Stream.SPLIT))

"""A run's plan holds all that follows from its settings and its environment's spec. It holds no training state."""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ...actors.compiled_policy import CompiledPolicy, Mode
from ...actors.evaluator import Evaluator
from ...configs.built_in.offline import DAggerConfig
from ...configs.run import RunConfig
from ...environments.goals.judge import Goals
from ...environments.opening import probe_spec
from ...environments.pure.traced import TracedEnvironment
from ...environments.specs.reading import Reading
from ...environments.specs.spec import EnvironmentSpec
from ...learners.compiled_step import CompiledStep
from ...learners.debugging.eager import probing, silenced
from ...learners.layout import Layout, Trees, Vectors, layouts_of, unflatten_all
from ...learners.peers import ALONE, Peers
from ...learners.recipe import Schedule
from ...replay.adders import blank_item
from ...replay.back_ends import TablePlan
from ...replay.datasets.checks import check_data, only_clones
from ...replay.datasets.episodes import Dataset, OfflineData
from ...replay.datasets.loading import load_dataset
from ...replay.items import Sequences, Trajectory, Transition, select, with_info
from ...replay.table_specs import MAIN, Prioritized, TableSpec, Uniform, side_rows
from ...runtime.clocks import Stopwatch
from ...runtime.errors import TroupeError
from ...runtime.seeds import Stream
from ...runtime.xla.compiling import is_asked_of_jax
from ...runtime.xla.threads import cpu_for_learning
from ..addons.expert import with_the_runs_expert
from ..addons.extra_experience import DEMONSTRATIONS, demonstration_items, with_extra_experience
from ..agent import Agent
from ..batch_metrics import describe_items
from ..factories import make_agent
from ..teams.checks import check_no_game_settings
from ..teams.game_agent import make_game_agent
from .policies import compile_policy
from .policy_checks import check_reads, naming_masks
from .users_losses import with_users_losses

_SMALL_UPDATE = 8_000_000  # the policy's parameters times the steps in a minibatch


def plan_run(
    run: RunConfig,
    config: Any,
    spec: EnvironmentSpec | None = None,
    stored: EnvironmentSpec | None = None,
    peers: Peers = ALONE,
    instance: Any = None,
) -> "Plan":
    """Builds the agent for its environment, loads any dataset, and refuses what does not fit together.

    Without a `spec`, it makes an environment to read one from, which must match the one `stored` with a checkpoint.
    `instance` is the user's own environment object, if they have given one.
    """
    if (run.debug or is_asked_of_jax()) and run.devices * run.learners > 1:
        raise TroupeError("a run is debugged on one device. Leave out --devices and --learners until it is right.")
    if run.hindsight and instance is None and not run.env:
        raise TroupeError("hindsight needs compute_reward, which a spec lacks. Pass the environment.")
    spec = spec or (probe_spec(run, stored) if run.env else stored)
    name = None if spec and spec.game else run.dataset or run.demonstrations  # a game refuses both by name
    dataset = load_dataset(name, spec, run.env, Reading.of(run), only_clones(run, config)) if name else None
    spec = dataset.spec if dataset and run.dataset else spec
    assert spec
    plan = Plan.of(run, config, spec, dataset, peers, instance)
    if dataset:  # last, since it may step the environment
        check_data(dataset, run, instance, is_new=not stored)
    if run.hindsight:  # now, and not in each actor
        plan.goals()
    return plan


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """Holds the agent, and works out its tables, its policy and its learning step when they are first asked for."""

    run: RunConfig
    config: Any  # the agent's
    spec: EnvironmentSpec
    agent: Agent
    layouts: dict[str, Layout]  # of the groups of parameters that the policy needs
    goals: Callable[[], Goals]  # for hindsight; the first call may open an environment
    data: OfflineData | None = None
    demonstrated: Dataset | None = None  # only in the process that fills replay
    peers: Peers = ALONE
    traced_environment: TracedEnvironment | None = None  # if the environment is written in JAX
    starts_anew: bool = False  # whether it is known that the learner will need a first state
    is_compiled: bool = False  # whether acting, replay and learning are one program
    why_not_compiled: str | None = None  # of a run on a dataset or on an environment in JAX
    find_step: Callable[[Callable[[], CompiledStep]], CompiledStep] = operator.call  # may reuse an earlier run's

    @classmethod
    def of(
        cls,
        run: RunConfig,
        config: Any,
        spec: EnvironmentSpec,
        dataset: Dataset | None = None,
        peers: Peers = ALONE,
        instance: Any = None,
    ) -> "Plan":
        """Plans without opening an environment or a file, as an actor's process and a loaded policy do."""

        @functools.cache
        def goals() -> Goals:
            return (
                Goals.open(run, spec) if instance is None else Goals(instance, spec, run.env or type(instance).__name__)
            )

        demonstrated = dataset if run.demonstrations else None
        with naming_masks(spec, run.agent):
            agent = _make_agent(run, config, spec, goals, demonstrated)
            layouts = _policy_layouts(agent)
        data = _offline_data(dataset, agent, run, config) if dataset and not demonstrated else None
        return cls(run, config, spec, agent, layouts, goals, data, demonstrated, peers)

    def with_agent(self, agent: Agent, spec: EnvironmentSpec) -> "Plan":
        return dataclasses.replace(
            self, agent=agent, spec=spec, layouts=_policy_layouts(agent), find_step=operator.call
        )

    def with_config(self, config: Any) -> "Plan":
        """Returns the plan of the same run with other hyperparameters."""
        return dataclasses.replace(self.with_agent(self.agent_for(config), self.spec), config=config)

    def agent_for(self, config: Any) -> Agent:
        """Builds this run's agent with other hyperparameters. In compiled code, these may be arrays."""
        return _make_agent(self.run, config, self.spec, self.goals, self.demonstrated)

    @property
    def debug(self) -> bool:
        return self.run.debug or is_asked_of_jax()

    @property
    def policy_shapes(self) -> Trees:
        return Trees({name: each.shapes for name, each in self.layouts.items()})

    def describe_policy(self) -> dict[str, Any]:
        """Returns the names and shapes that the vectors of a checkpoint or a snapshot stand for."""
        return {name: layout.describe() for name, layout in self.layouts.items()}

    def for_policy(self, vectors: Vectors) -> Vectors:
        return Vectors({name: vectors[name] for name in self.layouts})

    def unflatten(self, vectors: Vectors) -> Trees:
        return unflatten_all(self.layouts, vectors)

    def policy(self, rank: np.ndarray, seed: Sequence[int], evaluating: bool) -> CompiledPolicy:
        mode: Mode = "greedy" if evaluating else "exploring"
        return compile_policy(self.agent, self.spec, mode, rank, seed, debug=self.debug)

    def policy_for_evaluation(self, count: int, stopwatch: Stopwatch | None = None) -> CompiledPolicy:
        mode: Mode = "sampling" if self.run.eval_sample else "greedy"
        if not self.debug:
            return compile_policy(self.agent, self.spec, mode, np.zeros(count), [0], stopwatch)
        # Whole episodes would take minutes without compiling. So they are compiled if the policy allows that.
        silent = dataclasses.replace(self.agent.policy, act=silenced()(self.agent.policy.act))
        agent = dataclasses.replace(self.agent, policy=silent)
        make = functools.partial(compile_policy, agent, self.spec, mode, np.zeros(count), [0], stopwatch)
        try:
            make().blank_step(self.policy_shapes)
        except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError):
            return make(debug=True)
        return make(debug=is_asked_of_jax())

    def evaluator(
        self, episodes: int, environments: int | None = None, stopwatch: Stopwatch | None = None
    ) -> Evaluator:
        make_policy = functools.partial(self.policy_for_evaluation, stopwatch=stopwatch)
        return Evaluator(self.run.for_evaluation(), self.spec, make_policy, self.layouts, episodes, environments)

    @functools.cached_property
    def blank_step(self) -> Trajectory:
        """A step of zeros, in the shapes that actors store. Finding those shapes also checks the policy."""
        policy, params = self.policy(np.zeros(1), [0], evaluating=False), self.policy_shapes
        with naming_masks(self.spec, self.run.agent):
            step = policy.blank_step(params)
        with probing() if self.debug else contextlib.nullcontext():
            check_reads(policy, params, step.observation, self.spec, self.config, self.run.agent)
        return step._replace(extras=with_info(step.extras, dict.fromkeys(self.run.info, step.reward)))

    @functools.cached_property
    def tables(self) -> TablePlan:
        main = self.agent.table
        if self.data:
            blank = jax.tree.map(np.zeros_like, select(self.data.training, 0))
            return TablePlan({MAIN: TableSpec(main.items, self.data.sampling, holds_dataset=True)}, blank, self.spec)
        sides = {name: TableSpec(main.items, side.sampling) for name, side in self.agent.side_tables.items()}
        if self.run.demonstrations:
            sides[DEMONSTRATIONS] = dataclasses.replace(sides[DEMONSTRATIONS], holds_dataset=True)
        return TablePlan({MAIN: main, **sides}, blank_item(main.items, self.blank_step), self.spec)

    @functools.cached_property
    def demonstrations(self) -> Transition | None:
        if self.demonstrated is None:
            return None
        return demonstration_items(self.demonstrated, self.agent, self.run, self.tables.blank)

    @functools.cached_property
    def step(self) -> CompiledStep:
        """The learner's `sgd_step`. Only this imports the user's loss, so actors and loaded policies do without it."""
        return self.find_step(self._make_step)

    def _make_step(self) -> CompiledStep:
        agent = dataclasses.replace(with_users_losses(self.agent), schedule=self.schedule)
        weighted = any(isinstance(table.sampling, Prioritized) for table in self.tables.specs.values())
        with naming_masks(self.spec, self.run.agent):
            blank, devices = self.tables.blank, self.run.devices
            step = CompiledStep(agent, blank, devices, weighted, self.peers, self._own_cpu(), self.debug)
            if self.starts_anew:
                step.start_compiling_init()
            if not (self.is_compiled or self.debug):  # The compiled loop traces it as a part of its own program.
                step.trace()
        return step

    @property
    def schedule(self) -> Schedule:
        """The agent's schedule, fitted to the number of actors.

        Each actor of an on-policy agent adds its rollout to the batch. Actor threads fill any other queue with several
        batches at once, and one call of the learner then takes them all.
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
        """How many environments the learner's own process steps."""
        return 0 if self.data else self.config.num_envs * max(self.run.actor_threads, 1)

    @property
    def policy_lag(self) -> int:
        """By how many of an on-policy learner's calls the acting policy may be behind."""
        return getattr(self.config, "policy_lag", 0) if self.agent.table.on_policy else 0

    @property
    def has_small_updates(self) -> bool:
        """Whether one thread is faster than several, which would spend their time waking each other."""
        items, schedule = self.agent.table.items, self.agent.schedule
        steps = schedule.batch_size * (items.length if isinstance(items, Sequences) else 1) / schedule.minibatches
        return steps * sum(layout.size for layout in self.layouts.values()) < _SMALL_UPDATE and not self.spec.has_images

    def _own_cpu(self) -> Any:
        """Returns a CPU device for the learner alone. A compiled environment must stay on the caller's device."""
        if (self.is_compiled and not self.data) or self.run.devices > 1 or self.debug:
            return None
        return cpu_for_learning(self.has_small_updates, cores_taken=0 if self.run.ray_address else self.run.actors)


def _make_agent(
    run: RunConfig, config: Any, spec: EnvironmentSpec, goals: Callable[[], Goals], demonstrated: Dataset | None
) -> Agent:
    source = run.env or (f"dataset {run.dataset}" if run.dataset else "this environment")
    if spec.game:
        agent = make_game_agent(run, config, spec, source)
    else:
        check_no_game_settings(run, source)
        agent = with_the_runs_expert(make_agent(run.agent, config, spec, source), run, spec)
    agent = dataclasses.replace(agent, describe_items=functools.partial(describe_items, spec))
    return with_extra_experience(agent, run, spec, goals, demonstrated)


def _policy_layouts(agent: Agent) -> dict[str, Layout]:
    return layouts_of({name: agent.groups[name] for name in agent.policy.groups})


def _offline_data(dataset: Dataset, agent: Agent, run: RunConfig, config: Any) -> OfflineData:
    if isinstance(config, DAggerConfig):
        raise TroupeError("dagger learns from the states that it reaches itself. To clone a dataset, use bc.")
    if agent.side_tables or agent.table.has_own_adder:
        raise TroupeError(f"{run.agent} has side tables or an adder of its own, which a dataset does not fill.")
    if not isinstance(agent.table.sampling, Uniform):
        raise TroupeError(f"{run.agent} learns from its own fresh steps, not from a dataset. Try bc, iql or r2d2.")
    fraction = getattr(config, "validation_fraction", 0.0)
    return OfflineData.of(dataset, agent.table, agent.policy.initial_state, fraction, (run.seed, Stream.SPLIT))

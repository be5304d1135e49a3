"""One torso, and perhaps a recurrent core, in front of any off-policy agent's policy and critics.

The agent is built on the torso's features in the place of observations, so neither it nor a user's loss changes.
As in DrQ-v2 (Yarats et al., 2022), only the critics' loss trains the torso, which has no target. BC has no critic,
so there the policy's loss does.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...actors import Decision, PolicyInputs
from ...actors.policy import as_decision
from ...configs.agent import OnlineConfig, ReplayedCoreConfig
from ...environments.specs.spaces import MASK, Nest, Space
from ...environments.specs.spec import EnvironmentSpec
from ...learners import Group, Loss, LossInputs, Prepared
from ...learners.recipe import CallLoss, PrepareSteps
from ...networks import Network, Tower, for_inference, initial_core_state
from ...networks.views import policy_view, value_view
from ...replay import Sequences, TableSpec, Trajectory, Transition, Transitions
from ...replay.adders import cut_items
from ...replay.table_specs import Uniform
from ...runtime.errors import TroupeError
from ..agent import Agent

TORSO, FEATURES, _CUT = "torso", "features", "~transitions"
_OBSERVATIONS = ("observation", "next_observation")


class _Cut(NamedTuple):
    """The transitions that a batch's steps [B, T] start, without their observations. Without a core, T is 1."""

    transitions: Transition
    end: jax.Array  # the step whose next observation each transition bootstraps from


def with_shared_torso(
    make: Callable[[Any, EnvironmentSpec], Agent], config: Any, spec: EnvironmentSpec, name: str
) -> Agent:
    """Makes the agent, on the torso's features if the config asks for that."""
    if not (
        isinstance(config, ReplayedCoreConfig) and (getattr(config, "share_torso", False) or config.core != "none")
    ):
        return make(config, spec)
    shared = _SharedTorso(config, spec)
    agent = make(shared.inner_config, shared.inner_spec)
    items, trainer = agent.table.items, "critic" if isinstance(config, OnlineConfig) else "policy"
    if not isinstance(items, Transitions) or trainer not in agent.groups or TORSO in agent.groups:
        raise TroupeError(
            f"share_torso and core are for an agent that replays transitions, with a group '{trainer}' and none "
            f"'{TORSO}'. {name} is not one."
        )
    objectives = {
        name: dataclasses.replace(
            each,
            around=functools.partial(shared.around, each.around),
            groups=[*each.groups, TORSO] if trainer in each.groups else each.groups,
        )
        for name, each in agent.objectives.items()
    }
    policy = dataclasses.replace(
        agent.policy,
        act=functools.partial(shared.act, agent.policy.act),
        groups=[*agent.policy.groups, TORSO],
        initial_state={TORSO: shared.initial_state(), "policy": agent.policy.initial_state},
    )
    prepare = functools.partial(shared.prepare, agent.schedule.prepare, items)
    # A loss of the critics need not read any features, as when it is a penalty on their weights.
    rate = getattr(config, "critic_learning_rate", None)
    torso = Group(shared.network.init, learning_rate=rate, needs_gradient=False)
    agent = dataclasses.replace(
        agent.with_schedule(prepare=prepare),
        config=config,
        groups={**agent.groups, TORSO: torso},
        objectives=objectives,
        policy=policy,
    )
    return agent if config.core == "none" else _on_sequences(agent, config, name)


def _on_sequences(agent: Agent, config: Any, name: str) -> Agent:
    """Makes replay hold sequences. The config's sizes still count steps, so a preset suits a core too."""
    length, table, sampling = config.sequence_length, agent.table, agent.table.sampling
    if agent.side_tables or table.has_own_adder or not isinstance(sampling, Uniform):
        raise TroupeError(f"a core replays sequences, which the tables of {name} cannot hold.")
    if agent.schedule.batch_size % length:
        raise TroupeError(f"with a core, batch_size must be a multiple of sequence_length ({length}).")
    sampling = dataclasses.replace(
        sampling, capacity=-(-sampling.capacity // length), min_size=-(-sampling.min_size // length)
    )
    return dataclasses.replace(
        agent,
        table=TableSpec(Sequences(config.burn_in + length, length, table.items.reward_clip), sampling),
        schedule=dataclasses.replace(agent.schedule, batch_size=agent.schedule.batch_size // length),
    )


class _SharedTorso:
    def __init__(self, config: Any, spec: EnvironmentSpec) -> None:
        self.initial_state = functools.partial(initial_core_state, config.core, config.core_size)
        first_layer = _changed(config, hidden_sizes=config.hidden_sizes[:1])

        def unroll(observation: Nest, first: jax.Array, state: Any, next_observation: Nest = None) -> tuple[Any, ...]:
            tower = Tower(spec, first_layer, config.core, config.core_size, "tower")
            features, states = tower(observation, first, state)
            return features, None if next_observation is None else tower.look_ahead(next_observation, states), states

        self.network = Network(unroll, spec.blank_observation(1, 1), np.ones((1, 1), bool), self.initial_state(1))
        self._passed_by = _parts_that_pass_by(spec, config)
        features = Space.of("Box", self.network.blank_features().shape[-1:], np.float32)
        self.inner_spec = dataclasses.replace(
            spec, observation=self._join(features, spec.observation), masks="added" if spec.has_mask else "observed"
        )
        keys = (FEATURES,) if self._passed_by else None
        self.inner_config = _changed(config, network=None, policy_keys=keys, value_keys=())

    def act(self, act: Callable[..., Any], step: PolicyInputs, config: Any, networks: Any) -> Decision:
        inputs = _one_step(step.observation), jnp.zeros((len(step.rank), 1), bool), step.state[TORSO]
        features, _, state = jax.tree.map(lambda leaf: leaf[:, 0], self.network(step.params[TORSO], *inputs))
        seen = dataclasses.replace(step, observation=self._join(features, step.observation), state=step.state["policy"])
        decision = as_decision(act(seen, config, networks))
        return decision._replace(state={TORSO: state, "policy": decision.state})

    def prepare(
        self, own: PrepareSteps, items: Transitions, step: LossInputs[Any], config: Any, networks: Any
    ) -> Prepared:
        """Cuts the batch into transitions, and runs the agent's own steps on them. The batch's extras carry them."""
        batch = step.batch

        def holding(cut: _Cut) -> Any:
            return batch._replace(extras={**(batch.extras if isinstance(batch.extras, dict) else {}), _CUT: cut})

        cut = _cut_sequences(batch, items, config.burn_in) if isinstance(batch, Trajectory) else _cut_steps(batch)
        if not own:
            return Prepared(holding(cut))
        seen = self.view(dataclasses.replace(step, batch=holding(cut)))
        prepared = own(seen, config, networks)
        if any(getattr(prepared.batch, each) is not getattr(seen.batch, each) for each in _OBSERVATIONS):
            raise TroupeError("with share_torso or a core, an agent's prepare step cannot change observations.")
        transitions = prepared.batch._replace(observation=None, next_observation=None)
        transitions = jax.tree.map(lambda leaf: leaf.reshape(*cut.end.shape, *leaf.shape[1:]), transitions)
        return dataclasses.replace(prepared, batch=holding(_Cut(transitions, cut.end)), raw_batch=None, batches={})

    def around(self, inner: Callable[..., Loss], call: CallLoss, step: LossInputs[Any], networks: Any) -> Loss:
        """A sequence's priority is the largest of its steps'."""
        loss = inner(call, self.view(step), networks)
        if loss.priorities is None:
            return loss
        return dataclasses.replace(loss, priorities=jnp.abs(loss.priorities).reshape(len(step.weights), -1).max(axis=1))

    def view(self, step: LossInputs[Any]) -> LossInputs[Transition]:
        """Returns the inputs with every learned step as a transition between features."""
        batch, params, (transitions, end) = step.batch, step.params[TORSO], step.batch.extras[_CUT]
        count, length = end.shape
        if isinstance(batch, Trajectory):
            steps, state = (batch.observation, batch.first, batch.next_observation), batch.state[TORSO]
        else:
            steps, state = _one_step((batch.observation, jnp.zeros(count, bool), batch.next_observation)), ()
        if burn_in := steps[1].shape[1] - length:
            *_, states = self.network(params, *jax.tree.map(lambda leaf: leaf[:, :burn_in], steps[:2]), state)
            state = jax.lax.stop_gradient(jax.tree.map(lambda leaf: leaf[:, -1], states))
        observation, first, next_observation = jax.tree.map(lambda leaf: leaf[:, burn_in:], steps)
        features, ahead, _ = self.network(params, observation, first, state, next_observation)
        following = self._join(jax.lax.stop_gradient(ahead), next_observation)
        batch = transitions._replace(
            observation=self._join(features, observation),
            next_observation=jax.tree.map(lambda leaf: leaf[jnp.arange(count)[:, None], end], following),
        )
        batch = jax.tree.map(lambda leaf: leaf.reshape(count * length, *leaf.shape[2:]), batch)
        batches = {
            name: self._on_features(for_inference(params), each) if isinstance(each, Transition) else each
            for name, each in step.batches.items()
        }
        return dataclasses.replace(step, batch=batch, weights=jnp.repeat(step.weights, length), batches=batches)

    def _on_features(self, params: Any, batch: Transition) -> Transition:
        """Passes a batch of one of the agent's datasets through the torso. A core starts afresh on each transition."""
        inputs = _one_step((batch.observation, jnp.ones(batch.size, bool), batch.next_observation))
        features, ahead, _ = self.network(params, *inputs[:2], self.initial_state(batch.size), inputs[2])
        return batch._replace(
            observation=self._join(features[:, 0], batch.observation),
            next_observation=self._join(jax.lax.stop_gradient(ahead[:, 0]), batch.next_observation),
        )

    def _join(self, features: Any, observation: Nest) -> Nest:
        others = {key: observation[key] for key in self._passed_by}
        return {FEATURES: features, **others} if others else features


def _parts_that_pass_by(spec: EnvironmentSpec, config: Any) -> list[str]:
    """Returns the keys that the torso does not replace: a mask, and what only critics may read."""
    if not isinstance(spec.observation, dict):
        return []
    of_policy, of_critics = policy_view(spec, config).observation, value_view(spec, config).observation
    if hidden := [key for key in of_policy if key not in of_critics]:
        raise TroupeError(f"critics that share a torso read all that the policy does. Add {hidden[0]} to value_keys.")
    keys = [key for key in of_critics if key not in of_policy or (key == MASK and spec.has_mask)]
    if FEATURES in keys:
        raise TroupeError(f"share_torso and core need the key '{FEATURES}' for themselves. Rename the observation's.")
    return keys


def _cut_steps(batch: Transition) -> _Cut:
    transitions = _one_step(batch._replace(observation=None, next_observation=None))
    return _Cut(transitions, jnp.zeros((batch.size, 1), jnp.int32))


def _cut_sequences(batch: Trajectory, items: Transitions, burn_in: int) -> _Cut:
    """Towards a sequence's end, transitions have fewer than n steps."""
    learned = jax.tree.map(lambda leaf: leaf[:, burn_in:], batch._replace(state=None, version=None))
    count, length = learned.reward.shape
    time, items = jnp.indices((count, length))[1], dataclasses.replace(items, n_step=min(items.n_step, length))
    steps = learned._replace(
        observation=None,
        next_observation=time,
        last=learned.last | (time == length - 1),
        version=jnp.broadcast_to(batch.version[:, None], time.shape),
    )
    padded = np.minimum(np.arange(length + items.n_step - 1), length - 1)
    cut = cut_items(jax.tree.map(lambda leaf: jnp.swapaxes(leaf, 0, 1)[padded], steps), items)
    cut = jax.tree.map(lambda leaf: leaf.reshape(length, count, *leaf.shape[1:]).swapaxes(0, 1), cut)
    return _Cut(cut._replace(next_observation=None), cut.next_observation)


def _one_step(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[:, None], tree)


def _changed(config: Any, **changes: Any) -> Any:
    """Changes a config without running its checks, since a sweep's floats may be traced."""
    twin = copy.copy(config)
    vars(twin).update(changes)
    return twin

"""Extracts one team's part of a game's observations, in the form that the team's agent is built for."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...configs.agent import NetworkConfig
from ...configs.run import RunConfig
from ...environments.games.joint import spec_of_agent
from ...environments.specs.game import AGENTS, WORLD_STATE
from ...environments.specs.spaces import MASK, Nest, Space, map_spaces
from ...environments.specs.spec import OWN, EnvironmentSpec
from ...networks.views import policy_view, value_view
from ...runtime.errors import TroupeError

IDENTITY, CENTRAL = "agent_id", "central_state"


class Team:
    """Describes a team. `own_spec` is what the game gives one member, and `spec` adds its id and the central state.

    A member's id is appended to a flat observation, and is a part `agent_id` of any other.
    """

    def __init__(self, name: str, spec: EnvironmentSpec, run: RunConfig) -> None:
        assert spec.game
        self.name, self.game, self.agents = name, spec.game, spec.game.teams[name]
        self.size, self.world_spaces = len(self.agents), world_of(spec.observation)
        self.has_waits = self.game.takes_turns or self.game.may_wait
        self.has_ids = self.size > 1 and (not self.game.takes_turns if run.agent_ids is None else run.agent_ids)
        self.own_spec = own = spec_of_agent(spec, self.agents[0])
        spaces, self._added = own.observation, dict[str, Nest]()
        is_flat = isinstance(spaces, Space) and spaces.observed_dtype == np.float32 and len(spaces.shape) == 1
        self._appends_id = self.has_ids and is_flat
        if self._appends_id:
            spaces = Space.of("Box", (spaces.size + self.size,), np.float32)
        elif self.has_ids:
            self._added[IDENTITY] = Space.of("Discrete", (), np.int32, 0, self.size - 1)
        if run.central_value:
            self._added[CENTRAL] = self.world_spaces
        if isinstance(spaces, dict) and (taken := sorted(spaces.keys() & self._added.keys())):
            raise TroupeError(f"Troupe needs the key '{taken[0]}' in an agent's observation. Rename the environment's.")
        masks = "added" if own.masks == "wrapped" and self._added else own.masks
        self.spec = dataclasses.replace(own, observation=_joined(spaces, self._added), masks=masks)

    def with_added_keys(self, config: NetworkConfig) -> Any:
        """Returns the config with the added parts among the keys that networks read. Only critics read the state."""
        if not self._added:
            return config
        policy, value = (_keys_in(view(self.own_spec, config)) for view in (policy_view, value_view))
        twin = copy.copy(config)  # `dataclasses.replace` would check hyperparameters, which may be traced.
        vars(twin).update(policy_keys=(*policy, *(self._added.keys() - {CENTRAL})))
        if hasattr(config, "value_keys"):
            vars(twin).update(value_keys=(*value, *self._added))
        return twin

    def observe(self, observation: Nest, rank: int) -> Nest:
        """Converts a game's observation with `rank` leading axes. The result has an axis of members before those."""
        own = stacked([observation[AGENTS][agent] for agent in self.agents])
        shape = jax.tree.leaves(own)[0].shape[: rank + 1]
        world = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (self.size, *leaf.shape)), world_of(observation))
        return self._with_parts(own, jnp.indices(shape)[0], world)

    def observe_alone(self, observation: Nest, agent: str) -> Nest:
        """Converts a batch of one member's own observations. The state is zeros, since a policy does not read it."""
        count = len(jax.tree.leaves(observation)[0])
        world = map_spaces(lambda space: np.zeros((count, *space.shape), space.observed_dtype), self.world_spaces)
        return self._with_parts(observation, jnp.full(count, self.agents.index(agent)), world)

    def columns(self, array: jax.Array) -> jax.Array:
        """Returns the team's part of an array whose last axis is the game's agents, with that axis first."""
        return jnp.moveaxis(array, -1, 0)[self.game.places(self.agents)]

    def _with_parts(self, own: Nest, identity: jax.Array, world: Nest) -> Nest:
        if self._appends_id:
            own = jnp.concatenate([own, jax.nn.one_hot(identity, self.size)], axis=-1)
        return _joined(own, {key: identity if key == IDENTITY else world for key in self._added})


def world_of(observation: Nest) -> Nest:
    """Returns the game's state, or else all that its agents observe. It also works on spaces."""
    return observation[WORLD_STATE] if WORLD_STATE in observation else observation[AGENTS]


def stacked(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def moved(tree: Any, source: int, destination: int) -> Any:
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, source, destination), tree)


def merged(tree: Any) -> Any:
    """Joins the first two axes of every array."""
    return jax.tree.map(lambda leaf: leaf.reshape(leaf.shape[0] * leaf.shape[1], *leaf.shape[2:]), tree)


def parted(tree: Any, count: int) -> Any:
    """Splits the first axis of every array in two, of which the first has `count` entries."""
    return jax.tree.map(lambda leaf: leaf.reshape(count, len(leaf) // count, *leaf.shape[1:]), tree)


def of_member(tree: Any, member: jax.Array) -> Any:
    """Picks one entry of the first axis for each place in the next axes, which have the shape of `member`."""
    return jax.tree.map(lambda leaf: leaf[member, *jnp.indices(member.shape)], tree)


def where(condition: jax.Array, chosen: Any, otherwise: Any) -> Any:
    """Applies `jnp.where` to trees whose arrays start with the condition's axes."""

    def choose(one: jax.Array, other: jax.Array) -> jax.Array:
        spare = max(jnp.ndim(one), jnp.ndim(other)) - condition.ndim
        return jnp.where(condition.reshape(*condition.shape, *[1] * spare), one, other)

    return jax.tree.map(choose, chosen, otherwise)


def _joined(own: Nest, added: dict[str, Nest]) -> Nest:
    return {**(own if isinstance(own, dict) else {OWN: own}), **added} if added else own


def _keys_in(view: EnvironmentSpec) -> list[str]:
    seen = view.observation
    return [key for key in seen if key != MASK or not view.adds_mask] if isinstance(seen, dict) else [OWN]

"""One team's part of a game's observations, in the form that its agent is built for."""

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
    """An agent's place in it is appended to a flat observation, and is a part `agent_id` of any other."""

    def __init__(self, name: str, spec: EnvironmentSpec, run: RunConfig) -> None:
        assert spec.game
        self.name, self.game, self.agents = name, spec.game, spec.game.teams[name]
        self.places, self.size = spec.game.places(self.agents), len(self.agents)
        self.has_waits = self.game.takes_turns or self.game.may_wait  # so a move is kept until its step is complete
        self.own_spec = own = spec_of_agent(spec, self.agents[0])
        self.has_ids = self.size > 1 and (not self.game.takes_turns if run.agent_ids is None else run.agent_ids)
        self.world_spaces = world_of(spec.observation)
        self.is_central, spaces = run.central_value, own.observation
        self._appends = self.has_ids and isinstance(spaces, Space) and spaces.is_continuous and len(spaces.shape) == 1
        self._appends &= not self._appends or spaces.observed_dtype == np.float32
        if self._appends:
            spaces = Space.of("Box", (spaces.size + self.size,), np.float32)
        self._added = {IDENTITY: Space.of("Discrete", (), np.int32, 0, self.size - 1)} if self._has_id_part else {}
        self._added |= {CENTRAL: self.world_spaces} if self.is_central else {}
        if isinstance(spaces, dict) and (taken := sorted(spaces.keys() & self._added.keys())):
            raise TroupeError(f"Troupe needs the key '{taken[0]}' in an agent's observation. Rename the environment's.")
        masks = "added" if own.masks == "wrapped" and self._added else own.masks
        self.spec = dataclasses.replace(own, observation=_joined(spaces, self._added), masks=masks)

    def suited(self, config: NetworkConfig) -> Any:
        """The config, whose choice of keys takes in the added parts. Only critics read the central one."""
        if not self._added:
            return config
        policy, value = (_keys_in(view(self.own_spec, config)) for view in (policy_view, value_view))
        twin, identity = copy.copy(config), [IDENTITY] * self._has_id_part  # unchecked, since numbers may be traced
        vars(twin).update(policy_keys=(*policy, *identity))
        if hasattr(config, "value_keys"):
            vars(twin).update(value_keys=(*value, *self._added))
        return twin

    def observe(self, observation: Nest, rank: int) -> Nest:
        """From a game's, with `rank` leading axes, to one with the team's agents on another axis before those."""
        own = stacked([observation[AGENTS][agent] for agent in self.agents])
        shape = jax.tree.leaves(own)[0].shape[: rank + 1]
        world = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (self.size, *leaf.shape)), world_of(observation))
        return self._with_parts(own, jnp.indices(shape)[0], world)

    def observe_alone(self, observation: Nest, agent: str) -> Nest:
        """From a batch of one agent's own. Nothing is known of the world, which its policy does not read."""
        count = len(jax.tree.leaves(observation)[0])
        world = map_spaces(lambda space: np.zeros((count, *space.shape), space.observed_dtype), self.world_spaces)
        return self._with_parts(observation, jnp.full(count, self.agents.index(agent)), world)

    def columns(self, array: jax.Array) -> jax.Array:
        """The team's part of an array whose last axis is the game's agents, with that axis first."""
        return jnp.moveaxis(array, -1, 0)[self.places]

    @property
    def _has_id_part(self) -> bool:
        return self.has_ids and not self._appends

    def _with_parts(self, own: Nest, identity: jax.Array, world: Nest) -> Nest:
        if self._appends:
            own = jnp.concatenate([own, jax.nn.one_hot(identity, self.size)], axis=-1)
        parts = {IDENTITY: identity, CENTRAL: world}
        return _joined(own, {key: parts[key] for key in self._added})


def world_of(observation: Nest) -> Nest:
    """The game's state, or else all that its agents observe. It takes spaces too."""
    return observation[WORLD_STATE] if WORLD_STATE in observation else observation[AGENTS]


def stacked(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def merged(tree: Any) -> Any:
    """With its first two axes as one."""
    return jax.tree.map(lambda leaf: leaf.reshape(leaf.shape[0] * leaf.shape[1], *leaf.shape[2:]), tree)


def parted(tree: Any, count: int) -> Any:
    """With its first axis as two, of which the first has `count` entries."""
    return jax.tree.map(lambda leaf: leaf.reshape(count, len(leaf) // count, *leaf.shape[1:]), tree)


def where(condition: jax.Array, chosen: Any, otherwise: Any) -> Any:
    """For trees whose arrays start with the condition's axes."""

    def choose(one: jax.Array, other: jax.Array) -> jax.Array:
        spare = max(jnp.ndim(one), jnp.ndim(other)) - condition.ndim
        return jnp.where(condition.reshape(*condition.shape, *[1] * spare), one, other)

    return jax.tree.map(choose, chosen, otherwise)


def _joined(own: Nest, added: dict[str, Nest]) -> Nest:
    return {**(own if isinstance(own, dict) else {OWN: own}), **added} if added else own


def _keys_in(view: EnvironmentSpec) -> list[str]:
    seen = view.observation
    return [key for key in seen if key != MASK or not view.adds_mask] if isinstance(seen, dict) else [OWN]

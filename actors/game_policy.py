"""A trained policy for a game: one for each agent that has learned, behind one call."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from ..environments.specs.game import Game
from ..environments.specs.observations import pick_parts
from ..environments.specs.spaces import MASK, Nest, map_spaces
from ..environments.specs.spec import EnvironmentSpec
from ..runtime.errors import TroupeError
from .trained_policy import TrainedPolicy

Search = Callable[[Nest, Any, str, Any], Nest]


class GamePolicy:
    """`policy(observations, infos)` takes and gives dicts by agent, or in a game of turns, the mover's own.

    It acts for the agents that it is given. `policy[agent]` is that one's `TrainedPolicy`, with its own recurrent
    state. `agents` lists those that have learned, which are all that `step` and an export hold.
    """

    def __init__(
        self,
        game: Game,
        members: Mapping[str, TrainedPolicy],
        fixed: Mapping[str, TrainedPolicy],
        are_alike: bool,
        search: Search | None,
    ) -> None:
        self.agents, self.takes_turns = tuple(members), game.takes_turns
        self._members, self._everyone, self._are_alike = members, {**members, **fixed}, are_alike
        self._search, self._searches = search, 0

    def __call__(
        self, observation: Nest, info: Any = None, *, agent: Any = None, state: Any = None, sample: bool = False
    ) -> Nest:
        """In a game of turns, name the `agent` unless all play alike and have no memory.

        A policy that plans searches from `state`, the environment's own, and without one its network plays alone.
        """
        if state is not None:
            return self._searched(observation, self._mover(agent), state)
        if self.takes_turns or agent is not None:
            return self[self._mover(agent)](observation, info, sample=sample)
        if not isinstance(observation, Mapping):
            raise TroupeError(f"the policy takes a dict of observations by agent, not {observation!r:.60}.")
        return {name: self[name](seen, (info or {}).get(name), sample=sample) for name, seen in observation.items()}

    def __getitem__(self, agent: Any) -> TrainedPolicy:
        if str(agent) not in self._everyone:
            raise TroupeError(f"the game has no agent '{agent}'. It has {', '.join(self._everyone)}.")
        return self._everyone[str(agent)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._everyone)

    def reset(self) -> None:
        """Clears every agent's recurrent state."""
        for member in self._everyone.values():
            member.reset()

    @property
    def spec(self) -> EnvironmentSpec:
        """The observation and action spaces, as dicts by agent."""
        specs = {name: member.spec for name, member in self._members.items()}
        observation = {name: spec.observation for name, spec in specs.items()}
        return EnvironmentSpec(observation, {name: spec.action for name, spec in specs.items()}, "ignored")

    @property
    def initial_state(self) -> dict[str, Any]:
        """The state that `step` takes at a game's start."""
        return {name: member.initial_state for name, member in self._members.items()}

    def step(self, observations: Nest, state: Any, *, key: jax.Array | None = None) -> tuple[Nest, Any]:
        """Returns all its agents' actions and next states, as a pure JAX function. With a `key`, it samples."""
        actions, states = {}, {}
        for place, (name, member) in enumerate(self._members.items()):
            own_key = None if key is None else jax.random.fold_in(key, place)
            actions[name], states[name] = member.step(observations[name], state[name], key=own_key)
        return actions, states

    def for_export(self, agent: str | None) -> "TrainedPolicy | GamePolicy":
        if agent is None and not self.takes_turns:
            return self
        return self[agent or self._one_for_all("--agent")]

    def _mover(self, agent: Any) -> str:
        if agent is None and len(self.agents) > 1 and jax.tree.leaves(self.initial_state):
            raise TroupeError("each player has a memory of its own. Say whose turn it is, with agent=.")
        return self._one_for_all("agent=") if agent is None else str(agent)

    def _one_for_all(self, how: str) -> str:
        if not self._are_alike:
            raise TroupeError(
                f"these players have ids, or policies of their own. Name one of {', '.join(self.agents)} with {how}."
            )
        return self.agents[0]

    def _searched(self, observation: Nest, agent: str, state: Any) -> Nest:
        if self._search is None:
            raise TroupeError("this policy does not plan, so it has no use for the game's state. Leave it out.")
        spec = self[agent].spec
        try:
            own = pick_parts(spec.observation, observation)
        except (KeyError, IndexError, TypeError):
            raise TroupeError(f"the policy takes the mover's observation, with its '{MASK}' if it has one.") from None
        self._searches += 1
        action = self._search(own, state, agent, np.uint32(self._searches))
        return map_spaces(
            lambda space, part: int(part) if space.kind == "Discrete" else np.asarray(part), spec.action, action
        )

"""Adapters for Pgx's games. A player observes the board and the legal actions."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from ....runtime.errors import import_extra
from ...specs.spaces import MASK, Nest
from ...specs.spec import OWN
from ...suites.registry import check_arguments
from ..protocol import PureStep
from .adapter import Adapter, task_of

_HIDDEN = dict.fromkeys(("kuhn_poker", "leduc_holdem", "bridge_bidding"), "the other players' cards")
_HIDDEN |= dict.fromkeys(("sparrow_mahjong", "mahjong"), "the wall and the other players' tiles")


def make_pgx(name: str, arguments: Mapping[str, Any]) -> Any:
    pgx = import_extra("pgx", "pgx", name)
    env = pgx.make(task_of(name, pgx.available_envs()))
    if not arguments:
        return env
    check_arguments(type(env), arguments, name)
    return type(env)(**arguments)


def adapt_pgx(env: Any, limit: int | None, name: str) -> Adapter:
    return (PgxEnvironment if env.num_players == 1 else PgxGame)(env, limit)


class _Pgx(Adapter):
    def __init__(self, env: Any, limit: int | None) -> None:
        self._env, self._init = env, jax.jit(env.init, inline=True)
        self.time_limit, self.hidden = limit, _HIDDEN.get(env.id)
        state = self._init.eval_shape(jax.random.key(0))
        board, (actions,) = state.observation, state.legal_action_mask.shape
        low, high = (0, 1) if board.dtype == bool else (-np.inf, np.inf)
        self.observation_space = {OWN: spaces.Box(low, high, board.shape), MASK: spaces.MultiBinary(actions)}
        self.action_space: spaces.Discrete = spaces.Discrete(actions)


class PgxEnvironment(_Pgx):
    """Plays a game for one player."""

    def reset(self, key: jax.Array) -> tuple[Any, Nest]:
        state = self._init(key)
        return state, {OWN: state.observation, MASK: state.legal_action_mask}

    def step(self, key: jax.Array, state: Any, action: Nest) -> tuple[Any, PureStep]:
        state = self._env.step(state, action, key)
        observation = {OWN: state.observation, MASK: state.legal_action_mask}
        return state, PureStep(observation, state.rewards[0], state.terminated, state.truncated)


class PgxGame(_Pgx):
    """Plays a game in which `player_0` moves first. Pgx draws that player's number, so the state keeps it too."""

    takes_turns = True

    def __init__(self, env: Any, limit: int | None) -> None:
        super().__init__(env, limit)
        self._players = [f"player_{seat}" for seat in range(env.num_players)]
        self.observation_spaces = dict.fromkeys(self._players, self.observation_space)
        self.action_spaces = dict.fromkeys(self._players, self.action_space)

    def reset(self, key: jax.Array) -> tuple[Any, Nest]:
        state = self.adopt(self._init(key))
        return state, self._observations(*state)

    def step(self, key: jax.Array, state: Any, actions: Nest) -> tuple[Any, PureStep]:
        own, first = state
        action = jnp.stack([actions[player] for player in self._players])[(own.current_player - first) % len(actions)]
        own = self._env.step(own, action, key)
        rewards = {player: own.rewards[number] for player, number in self._numbers(first).items()}
        return (own, first), PureStep(self._observations(own, first), rewards, own.terminated, own.truncated)

    def acting(self, state: Any) -> dict[str, jax.Array]:
        own, first = state
        return {player: own.current_player == number for player, number in self._numbers(first).items()}

    def adopt(self, state: Any) -> Any:
        """Converts one of Pgx's own states, as if the game began there."""
        return state, state.current_player

    def _numbers(self, first: jax.Array) -> dict[str, jax.Array]:
        return {player: (first + seat) % len(self._players) for seat, player in enumerate(self._players)}

    def _observations(self, state: Any, first: jax.Array) -> Nest:
        observe = self._env._observe  # Pgx has deprecated the public way to observe a player that is not to move.
        numbers = self._numbers(first)
        return {player: {OWN: observe(state, numbers[player]), MASK: state.legal_action_mask} for player in numbers}

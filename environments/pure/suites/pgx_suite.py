"""Pgx's games."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from ....runtime.errors import TroupeError, suggestion
from ....runtime.extras import import_extra
from ...specs.spaces import MASK, Nest
from ...specs.spec import OWN
from ...suites.registry import check_arguments
from ..protocol import PureStep

_HIDDEN = dict.fromkeys(("kuhn_poker", "leduc_holdem", "bridge_bidding"), "the other players' cards")
_HIDDEN |= dict.fromkeys(("sparrow_mahjong", "mahjong"), "the wall and the other players' tiles")


def make_pgx(task: str, arguments: Mapping[str, Any], name: str) -> Any:
    pgx = import_extra("pgx", "pgx", name)
    if task not in pgx.available_envs():
        hint = suggestion(name, [f"pgx/{known}" for known in pgx.available_envs()])
        raise TroupeError(f"pgx has no game '{task}'.{hint}")
    env = pgx.make(task)
    if not arguments:
        return env
    check_arguments(type(env), arguments, name)
    return type(env)(**arguments)


def adapt_pgx(env: Any, limit: int | None, name: str) -> "PgxEnvironment | PgxGame":
    return (PgxEnvironment if env.num_players == 1 else PgxGame)(env, limit, name)


class PgxEnvironment:
    """For one player. It observes the board and the legal actions."""

    def __init__(self, env: Any, limit: int | None, name: str) -> None:
        self._env, self.time_limit = env, limit
        self._init = jax.jit(env.init, inline=True)
        state = jax.eval_shape(lambda: self._init(jax.random.key(0)))
        board, (actions,) = state.observation, state.legal_action_mask.shape
        low, high = (0, 1) if board.dtype == bool else (-np.inf, np.inf)
        self.observation_space = {OWN: spaces.Box(low, high, board.shape), MASK: spaces.MultiBinary(actions)}
        self.action_space: spaces.Discrete = spaces.Discrete(actions)

    def reset(self, key: jax.Array) -> tuple[Any, Nest]:
        state = self._init(key)
        return state, _observation(state)

    def step(self, key: jax.Array, state: Any, action: Nest) -> tuple[Any, PureStep]:
        state = self._env.step(state, action, key)
        return state, PureStep(_observation(state), state.rewards[0], state.terminated, state.truncated)


class PgxGame:
    """`player_0` moves first. Pgx gives that seat to one of its own numbers at random, which the state keeps."""

    takes_turns = True

    def __init__(self, env: Any, limit: int | None, name: str) -> None:
        one, self._env, self.time_limit = PgxEnvironment(env, limit, name), env, limit
        self.hidden = _HIDDEN.get(env.id)
        self._players = [f"player_{seat}" for seat in range(env.num_players)]
        self.observation_spaces = dict.fromkeys(self._players, one.observation_space)
        self.action_spaces = dict.fromkeys(self._players, one.action_space)

    def reset(self, key: jax.Array) -> tuple[Any, Nest]:
        state = self.adopt(self._env.init(key))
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
        """One of Pgx's own states, as if the game began there."""
        return state, state.current_player

    def _numbers(self, first: jax.Array) -> dict[str, jax.Array]:
        return {player: (first + seat) % len(self._players) for seat, player in enumerate(self._players)}

    def _observations(self, state: Any, first: jax.Array) -> Nest:
        observe = self._env._observe  # nothing public shows the board to a player that is not to move
        return {
            player: {OWN: observe(state, number), MASK: state.legal_action_mask}
            for player, number in self._numbers(first).items()
        }


def _observation(state: Any) -> Nest:
    return {OWN: state.observation, MASK: state.legal_action_mask}

"""Pgx's games for one player."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from gymnasium import spaces

from ....runtime.errors import TroupeError, suggestion
from ....runtime.extras import import_extra
from ...specs.spaces import MASK, Nest
from ...specs.spec import OWN
from ...suites.registry import check_arguments
from ..protocol import PureStep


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


class PgxEnvironment:
    """It observes the board and the legal actions."""

    def __init__(self, env: Any, limit: int | None, name: str) -> None:
        if env.num_players != 1:
            raise TroupeError(
                f"{name} is a game for {env.num_players} players, and Troupe trains one. Choose pgx/2048 or a "
                "pgx/minatar- game, or write a PureEnvironment whose step plays the others."
            )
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


def _observation(state: Any) -> Nest:
    return {OWN: state.observation, MASK: state.legal_action_mask}

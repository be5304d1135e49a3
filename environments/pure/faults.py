"""Compiled code cannot raise at a bad value, so it gives a code, which the host explains."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from ..games.joint import LOST_MOVE, LOST_MOVE_STATUS, explain_bad_action, find_bad_action
from ..specs.checks import PROBLEMS, explain, find_problem
from ..specs.game import STATUS, Status
from ..specs.spaces import Nest, Space, by_path, flatten
from ..specs.spec import EnvironmentSpec

_SEVERAL_MOVERS, _LOST_MOVE = 2**30, 2**30 + 1
_BAD_ACTIONS = 2**30 + 2  # the codes of `find_bad_action` are added to this


class Faults:
    """A code is 0 where all is well. Any other stands for the first part with a problem, and that problem."""

    def __init__(self, spec: EnvironmentSpec, info_keys: Sequence[str]) -> None:
        self._spec, self._observation, self._game = spec, spec.observation, spec.game
        self._parts: list[tuple[str, Space | None]] = [*by_path(spec.observation, "observation").items()]
        self._parts += [(name, None) for name in ("the reward", *(f"info['{key}']" for key in info_keys))]

    def find(self, observation: Nest, *numbers: jax.Array) -> jax.Array:
        """In an observation in the environment's own form. After a step, `numbers` are its reward and named info."""
        code, values = jnp.int32(0), [*flatten(self._observation, observation), *numbers]
        if self._game:
            code = jnp.where((observation[STATUS] == LOST_MOVE_STATUS).any(), _LOST_MOVE, code)
        for index, ((_, space), value) in enumerate(zip(self._parts, values, strict=False)):
            problem = find_problem(value, space, jnp)
            code = first_fault(code, jnp.where(problem > 0, index * len(PROBLEMS) + problem, 0))
        if self._game and self._game.takes_turns:
            code = first_fault(code, jnp.where((observation[STATUS] == Status.ACTS).sum() > 1, _SEVERAL_MOVERS, 0))
        return code

    def find_in_action(self, action: Nest) -> jax.Array:
        """Check a game's joint action, in the agent's form."""
        code = find_bad_action(self._spec, action, jnp)
        return jnp.where(code > 0, _BAD_ACTIONS + code, 0)

    def explain(self, code: int) -> str:
        if code > _BAD_ACTIONS:
            return explain_bad_action(self._spec, code - _BAD_ACTIONS)
        if code == _LOST_MOVE:
            return LOST_MOVE
        if code == _SEVERAL_MOVERS:
            return "its players take turns, but acting(state) names several"
        index, problem = divmod(int(code) - 1, len(PROBLEMS))
        return explain(problem + 1, *self._parts[index])


def first_fault(earlier: jax.Array, later: jax.Array) -> jax.Array:
    return jnp.where(earlier == 0, later, earlier)

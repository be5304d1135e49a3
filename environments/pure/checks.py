"""Checks what an environment in JAX returns: its shapes while it is traced, and its values at every step."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ...runtime.errors import TroupeError
from ..games.joint import explain_bad_action, find_bad_action
from ..specs.checks import PROBLEMS, explain, find_problem
from ..specs.game import STATUS, Status
from ..specs.observations import pick_parts
from ..specs.spaces import Nest, Space, by_path, flatten, map_spaces, paths_of
from ..specs.spec import EnvironmentSpec
from .protocol import PureStep

LOST_MOVE_STATUS = -1  # A game reports the fault `_LOST_MOVE` by giving an agent this status.
_SEVERAL_MOVERS, _LOST_MOVE, _BAD_ACTIONS = range(2**30, 2**30 + 3)  # `find_bad_action`'s codes follow the last.
_GAMES_FAULTS = {
    _SEVERAL_MOVERS: "its players take turns, but acting(state) names several",
    _LOST_MOVE: "an agent ended while acting(state) still named it, and then played on, so a move of its was lost. "
    "Have acting(state) leave it out after the step that ends it, or keep it terminated",
}


def checked_reset(result: Any, name: str) -> tuple[Any, Nest]:
    if not (isinstance(result, tuple) and len(result) == 2):
        raise TroupeError(f"{name}: reset must return (state, observation).")
    return result


def checked_step(result: Any, name: str) -> tuple[Any, PureStep]:
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], PureStep)):
        raise TroupeError(f"{name}: step must return (state, PureStep(observation, reward, terminated, truncated)).")
    if not isinstance(result[1].info, Mapping):
        raise TroupeError(f"{name}: a step's info must be a dict, not {type(result[1].info).__name__}.")
    return result


def checked_number(value: Any, what: str, dtype: Any) -> jax.Array:
    if not isinstance(value, jax.Array) or value.size != 1:
        found = f"has shape {value.shape}" if isinstance(value, jax.Array) else f"is {value!r:.60}"
        raise TroupeError(f"{what} {found}, but must be one number.")
    return value.reshape(()).astype(dtype)


def checked_observation(raw: Any, spaces: Nest, name: str, reminder: str) -> Nest:
    """Returns the parts of an observation that the run keeps, with their values as they came."""

    def part(space: Space, path: str, value: Any) -> jax.Array:
        if not isinstance(value, jax.Array) or value.shape != space.shape:
            found = f"has shape {value.shape}" if isinstance(value, jax.Array) else f"is a {type(value).__name__}"
            raise TroupeError(f"{name}: {path} {found}, but its space is {space}. Note that {reminder}.")
        if jnp.iscomplexobj(value):
            raise TroupeError(f"{name}: {path} has {value.dtype} values, but its space is {space}.")
        return value

    try:
        return map_spaces(part, spaces, paths_of(spaces, "observation"), pick_parts(spaces, raw))
    except (KeyError, IndexError, TypeError, ValueError):
        expected = ", ".join(by_path(spaces, "observation"))
        raise TroupeError(f"{name}: the observation does not consist of {expected}.") from None


class Faults:
    """Finds bad values. Compiled code cannot raise, so it returns a code, which is 0 if all is well."""

    def __init__(self, spec: EnvironmentSpec, info_keys: Sequence[str]) -> None:
        self._spec = spec
        self._parts: list[tuple[str, Space | None]] = [*by_path(spec.observation, "observation").items()]
        self._parts += [(name, None) for name in ("the reward", *(f"info['{key}']" for key in info_keys))]

    def find(self, observation: Nest, *numbers: jax.Array) -> jax.Array:
        """Checks an observation in the environment's own form. After a step, `numbers` are its reward and info."""
        game, values = self._spec.game, [*flatten(self._spec.observation, observation), *numbers]
        code = jnp.int32((observation[STATUS] == LOST_MOVE_STATUS).any() * _LOST_MOVE if game else 0)
        for index, ((_, space), value) in enumerate(zip(self._parts, values, strict=False)):
            problem = find_problem(value, space, jnp)
            code = first_fault(code, jnp.where(problem > 0, index * len(PROBLEMS) + problem, 0))
        if game and game.takes_turns:
            code = first_fault(code, jnp.where((observation[STATUS] == Status.ACTS).sum() > 1, _SEVERAL_MOVERS, 0))
        return code

    def find_in_action(self, action: Nest) -> jax.Array:
        """Checks a game's joint action, in the agent's form."""
        code = find_bad_action(self._spec, action, jnp)
        return jnp.where(code > 0, _BAD_ACTIONS + code, 0)

    def explain(self, code: int) -> str:
        if code >= _SEVERAL_MOVERS:
            return _GAMES_FAULTS.get(int(code)) or explain_bad_action(self._spec, code - _BAD_ACTIONS)
        index, problem = divmod(int(code) - 1, len(PROBLEMS))
        return explain(problem + 1, *self._parts[index])


def first_fault(earlier: jax.Array, later: jax.Array) -> jax.Array:
    return jnp.where(earlier == 0, later, earlier)

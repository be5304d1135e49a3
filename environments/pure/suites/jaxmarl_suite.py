"""JaxMARL's environments."""

import contextlib
import io
import sys
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from ....runtime.errors import TroupeError, suggestion
from ....runtime.extras import import_extra
from ...host.wrappers import layers_of
from ...specs.spaces import MASK, Nest, Space
from ...specs.spec import OWN
from ..protocol import PureStep
from .facts import fact_about
from .wrappers import NO_LIMIT, usable_layers, with_attribute

SHAPING = "shaped_reward_weight"
_ALL, _WORLD_STATE, _SHAPED = "__all__", "world_state", "shaped_reward"


class _Task(NamedTuple):
    """JaxMARL has one `done` for a time limit and for an ending by the rules, so `ends_by` tells which it can be."""

    ends_by: Literal["time", "rules", "either", "brax"]
    limit: str | None = None  # the attribute that holds the time limit
    masks: str | None = None  # the method that gives the legal actions


_TASKS = {
    # Only time ends these three, but a subclass may add an ending.
    **dict.fromkeys(("SimpleMPE", "Overcooked", "OvercookedV2"), _Task("either", "max_steps")),
    "CoinGame": _Task("time"),  # Its limit is fixed when it is made, but its rounds go on if it is stepped further.
    "SMAX": _Task("either", "max_steps", "get_avail_actions"),
    "JaxNav": _Task("either", "max_steps"),  # Its `get_avail_actions` is a placeholder.
    "MABraxEnv": _Task("brax", "episode_length"),
    "HanabiEnv": _Task("rules", masks="get_legal_moves"),
    "SwitchRiddle": _Task("rules"),  # Its `max_steps` is the riddle's own deadline.
}
_STORM = ("InTheGrid", "InTheGrid_2p", "InTheMatrix")


def make_jaxmarl(task: str, arguments: Mapping[str, Any], name: str) -> Any:
    # It prints which optional suites it lacks, after pointing the standard streams at the interpreter's first ones.
    with (
        contextlib.redirect_stdout(io.StringIO()) as unread,
        contextlib.redirect_stderr(sys.stderr),
        mock.patch.object(sys, "__stdout__", unread),
    ):
        jaxmarl = import_extra("jaxmarl", "jaxmarl", name)
    if task not in jaxmarl.registered_envs:
        hint = suggestion(name, [f"jaxmarl/{known}" for known in jaxmarl.registered_envs])
        raise TroupeError(f"JaxMARL has no environment '{task}'.{hint}")
    if task.startswith("JaxRobotarium"):
        raise _unknown(name)
    if task == "LearnedPolicyEnemySMAX":
        raise TroupeError(
            f"{name} needs the enemy's network and parameters, which env_args cannot give. Make it in a "
            "MODULE:FACTORY, or use jaxmarl/HeuristicEnemySMAX."
        )
    arguments = dict(arguments)
    weight = arguments.pop(SHAPING, 0)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            env = jaxmarl.make(task, **arguments)
    except (AssertionError, TypeError, ValueError) as error:
        if not arguments:
            raise
        raise TroupeError(f"env_args do not fit {name}: {error}") from None
    setattr(env, SHAPING, weight)
    return env


def adapt_jaxmarl(env: Any, limit: int | None, name: str) -> "JaxMARLGame":
    is_hanabi = fact_about(env, "jaxmarl", _TASKS) is _TASKS["HanabiEnv"]
    return (HanabiGame if is_hanabi else JaxMARLGame)(env, limit, name)


class JaxMARLGame:
    """A fallen agent stays until the episode ends, since the team's later rewards are still its own."""

    def __init__(self, env: Any, limit: int | None, name: str) -> None:
        self._task = task = _task_of(env, name)
        self._env = usable_layers(env, name)[0] if task.ends_by == "brax" else env  # MABrax resets inside `step_env`
        if task.limit:
            self._unlimited = with_attribute(self._env, task.limit, NO_LIMIT)
        if task.limit and limit:  # It is set, and not lifted, since Overcooked's observations show that time is short.
            self._env = with_attribute(self._env, task.limit, NO_LIMIT if limit < 0 else limit)
        self.time_limit = limit
        self._ignores_done = bool(limit) and task.ends_by == "time"

        key = jax.eval_shape(jax.random.key, 0)
        seen, state = jax.eval_shape(self._env.reset, key)
        shapes = jax.eval_shape(self._observations, seen, state)
        self.observation_spaces = {str(agent): jax.tree.map(_observed, shapes[str(agent)]) for agent in env.agents}
        self.action_spaces = {str(agent): _chosen(env.action_space(agent), name) for agent in env.agents}
        if _WORLD_STATE in seen:
            self.world_state = lambda state: state[1]

        self._name, self._shaping = name, getattr(env, SHAPING, 0)
        if not isinstance(self._shaping, int | float):
            raise TroupeError(f"env_args: {SHAPING} must be a number, not {self._shaping!r}.")

    def reset(self, key: jax.Array) -> tuple[Any, Nest]:
        seen, state = self._env.reset(key)
        return (state, seen.get(_WORLD_STATE)), self._observations(seen, state)

    def step(self, key: jax.Array, state: Any, actions: Nest) -> tuple[Any, PureStep]:
        actions = {agent: actions[str(agent)] for agent in self._env.agents}
        seen, after, rewards, dones, info = self._env.step_env(key, state[0], actions)
        done = dones[_ALL] & (not self._ignores_done)
        match self._task.ends_by:
            case "time":
                terminated = False
            case "rules":
                terminated = done
            case "brax":
                terminated = done & (info["truncation"] == 0)
            case (
                "either"
            ):  # The step is taken again without the limit. The compiler shares what the two have in common.
                terminated = done & self._unlimited.step_env(key, state[0], actions)[3][_ALL]
        step = PureStep(self._observations(seen, after), self._rewards(rewards, info), terminated, done, info)
        return (after, seen.get(_WORLD_STATE)), step

    def _rewards(self, rewards: Mapping[Any, Any], info: Mapping[str, Any]) -> dict[str, jax.Array]:
        if not self._shaping:
            return {str(agent): rewards[agent] for agent in self._env.agents}
        if _SHAPED not in info:
            raise TroupeError(f"{self._name} has no shaped rewards, as Overcooked has. Leave out {SHAPING}.")
        return {str(agent): rewards[agent] + self._shaping * info[_SHAPED][agent] for agent in self._env.agents}

    def _observations(self, seen: Mapping[Any, Any], state: Any) -> Nest:
        if not self._task.masks or not all(hasattr(self._env.action_space(agent), "n") for agent in self._env.agents):
            return {str(agent): seen[agent] for agent in self._env.agents}
        masks = getattr(self._env, self._task.masks)(state)
        return {str(agent): {OWN: seen[agent], MASK: masks[agent] > 0} for agent in self._env.agents}


class HanabiGame(JaxMARLGame):
    """JaxMARL takes an action from every player, and reads only that of the one whose turn it is."""

    takes_turns = True
    hidden = "the deck and a player's own cards"

    def acting(self, state: Any) -> dict[str, jax.Array]:
        mover = state[0].seat_order[state[0].cur_player_idx.argmax()]
        return {str(agent): mover == number for number, agent in enumerate(self._env.agents)}


def _task_of(env: Any, name: str) -> _Task:
    """A class of the user's declares its time limit, unless it derives from a known task or wraps one."""
    if fact_about(env, "jaxmarl", dict.fromkeys(_STORM, True)):
        raise TroupeError(
            f"{name} gives arrays in the place of dicts by agent, and a new episode's observation in the place of "
            "the last one. Write a game of your own around it, as docs/games.md shows."
        )
    known = fact_about(env, "jaxmarl", _TASKS)
    if not hasattr(env, "time_limit_attribute"):
        if not known or (known.ends_by == "time" and not type(env).__module__.startswith("jaxmarl.")):
            raise _unknown(name)
        return known._replace(masks=known.masks or _own_masks(env))
    limit = env.time_limit_attribute
    if limit is not None and not any(limit in vars(layer) for layer in layers_of(env)):
        raise TroupeError(f"{name}: time_limit_attribute is {limit!r}, but its constructor sets no such attribute.")
    return _Task("either" if limit else "rules", limit, (known and known.masks) or _own_masks(env))


def _own_masks(env: Any) -> str | None:
    """`get_avail_actions`, if a class of the user's implements it."""
    method = "get_avail_actions"
    owner = next(kind for kind in type(env).__mro__ if method in vars(kind))
    if owner.__module__.startswith("jaxmarl."):
        return None
    try:
        jax.eval_shape(lambda: env.get_avail_actions(env.reset(jax.random.key(0))[1]))
    except NotImplementedError:  # JaxMARL's way to say that there are none
        return None
    return method


def _unknown(name: str) -> TroupeError:
    return TroupeError(
        f"{name} is not a JaxMARL task that Troupe knows, and its `done` does not tell a time limit from an ending. "
        "Return it from a MODULE:FACTORY with `time_limit_attribute` set to the name of the attribute that holds its "
        "time limit, such as 'max_steps', or to None if only its rules end an episode."
    )


def _observed(part: jax.ShapeDtypeStruct) -> Space:
    """By what it gives, since some of its declared spaces have other shapes."""
    return Space.of("Box", part.shape, jnp.float32)


def _chosen(space: Any, name: str) -> Space:
    if hasattr(space, "n"):
        return Space.of("Discrete", (), np.int32, 0, space.n - 1)
    if hasattr(space, "num_categories"):
        return Space.of("MultiDiscrete", space.shape, np.int32, 0, np.asarray(space.num_categories) - 1)
    if hasattr(space, "low"):
        return Space.of("Box", space.shape, np.float32, space.low, space.high)
    raise TroupeError(f"{name} has actions of {type(space).__name__}, which Troupe does not take from JaxMARL.")

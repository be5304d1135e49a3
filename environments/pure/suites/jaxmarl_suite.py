"""Adapters for JaxMARL's games."""

import contextlib
import sys
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple
from unittest import mock

import jax
import numpy as np

from ....runtime.errors import TroupeError, import_extra
from ...host.wrappers import layers_of
from ...specs.spaces import MASK, Nest, Space
from ...specs.spec import OWN
from ..protocol import PureStep
from ..wrappers import with_attribute, without_resets
from .adapter import NO_LIMIT, Adapter, discrete, fact_about, making, spaces_of, task_of

_SHAPING, _ALL, _WORLD_STATE, _SHAPED = "shaped_reward_weight", "__all__", "world_state", "shaped_reward"
_UNKNOWN = (
    "is not a JaxMARL task that Troupe knows, and its `done` does not tell a time limit from an ending. "
    "Return it from a MODULE:FACTORY with `time_limit_attribute` set to the name of the attribute that holds its "
    "time limit, such as 'max_steps', or to None if only its rules end an episode."
)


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
_STORM = dict.fromkeys(("InTheGrid", "InTheGrid_2p", "InTheMatrix"), True)


def make_jaxmarl(name: str, arguments: Mapping[str, Any]) -> Any:
    own = {key: value for key, value in arguments.items() if key != _SHAPING}
    # Importing JaxMARL points the standard streams at the interpreter's first ones, and then prints.
    with making(name, own), contextlib.redirect_stderr(sys.stderr), mock.patch.object(sys, "__stdout__", sys.stdout):
        jaxmarl = import_extra("jaxmarl", "jaxmarl", name)
        task = task_of(name, jaxmarl.registered_envs)
        if task.startswith("JaxRobotarium"):
            raise TroupeError(f"{name} {_UNKNOWN}")
        if task == "LearnedPolicyEnemySMAX":
            raise TroupeError(
                f"{name} needs the enemy's network and parameters, which env_args cannot give. Make it in a "
                "MODULE:FACTORY, or use jaxmarl/HeuristicEnemySMAX."
            )
        env = jaxmarl.make(task, **own)
    setattr(env, _SHAPING, arguments.get(_SHAPING, 0))
    return env


class JaxMARLGame(Adapter):
    """Keeps a fallen agent in the game until the episode ends, since the team's later rewards are still its own."""

    def __init__(self, env: Any, limit: int | None, name: str) -> None:
        self._task = task = _facts_of(env, name)
        self._name, self._shaping, self.time_limit = name, getattr(env, _SHAPING, 0), limit
        if not isinstance(self._shaping, int | float):
            raise TroupeError(f"env_args: {_SHAPING} must be a number, not {self._shaping!r}.")
        self._env = without_resets(env, name) if task.ends_by == "brax" else env  # MABrax resets inside `step_env`.
        if task.limit:
            self._unlimited = with_attribute(self._env, task.limit, NO_LIMIT)
        if task.limit and limit:  # It is set, and not lifted, since Overcooked's observations show that time is short.
            self._env = with_attribute(self._env, task.limit, limit)
        (_, world), observations = jax.eval_shape(self.reset, jax.random.key(0))
        self.observation_spaces = {str(agent): spaces_of(observations[str(agent)]) for agent in env.agents}
        self.action_spaces = {str(agent): _action_space(env.action_space(agent), name) for agent in env.agents}
        if world is not None:
            self.world_state = lambda state: state[1]
        if fact_about(env, "jaxmarl", {"HanabiEnv": True}):
            self.takes_turns, self.acting, self.hidden = True, self._hanabi_mover, "the deck and a player's own cards"

    def reset(self, key: jax.Array) -> tuple[Any, Nest]:
        seen, state = self._env.reset(key)
        return (state, seen.get(_WORLD_STATE)), self._observations(seen, state)

    def step(self, key: jax.Array, state: Any, actions: Nest) -> tuple[Any, PureStep]:
        actions = {agent: actions[str(agent)] for agent in self._env.agents}
        seen, after, rewards, dones, info = self._env.step_env(key, state[0], actions)
        terminated = done = dones[_ALL]
        if self._task.ends_by == "time":
            terminated, done = False, done & (not self.time_limit)  # The user's limit replaces the task's.
        elif self._task.ends_by == "brax":
            terminated = done & (info["truncation"] == 0)
        elif self._task.ends_by == "either":  # The compiler shares what this second step has in common with the first.
            terminated = done & self._unlimited.step_env(key, state[0], actions)[3][_ALL]
        if self._shaping:
            if _SHAPED not in info:
                raise TroupeError(f"{self._name} has no shaped rewards, as Overcooked has. Leave out {_SHAPING}.")
            rewards = {agent: rewards[agent] + self._shaping * info[_SHAPED][agent] for agent in actions}
        rewards = {str(agent): rewards[agent] for agent in actions}
        step = PureStep(self._observations(seen, after), rewards, terminated, done, info)
        return (after, seen.get(_WORLD_STATE)), step

    def _observations(self, seen: Mapping[Any, Any], state: Any) -> Nest:
        if not self._task.masks or not all(hasattr(self._env.action_space(agent), "n") for agent in self._env.agents):
            return {str(agent): seen[agent] for agent in self._env.agents}
        masks = getattr(self._env, self._task.masks)(state)
        return {str(agent): {OWN: seen[agent], MASK: masks[agent] > 0} for agent in self._env.agents}

    def _hanabi_mover(self, state: Any) -> dict[str, jax.Array]:
        """Names the player whose turn it is. JaxMARL takes an action from every player, but reads only that one's."""
        mover = state[0].seat_order[state[0].cur_player_idx.argmax()]
        return {str(agent): mover == number for number, agent in enumerate(self._env.agents)}


def _facts_of(env: Any, name: str) -> _Task:
    """Returns the facts about a task. A user's class declares its time limit, unless it builds on a known task."""
    if fact_about(env, "jaxmarl", _STORM):
        raise TroupeError(
            f"{name} gives arrays in the place of dicts by agent, and a new episode's observation in the place of "
            "the last one. Write a game of your own around it, as docs/guides/games.md shows."
        )
    known = fact_about(env, "jaxmarl", _TASKS)
    masks = (known and known.masks) or _users_masks(env)
    if not hasattr(env, "time_limit_attribute"):
        if not known or (known.ends_by == "time" and not type(env).__module__.startswith("jaxmarl.")):
            raise TroupeError(f"{name} {_UNKNOWN}")
        return known._replace(masks=masks)
    limit = env.time_limit_attribute
    if limit is not None and not any(limit in vars(layer) for layer in layers_of(env)):
        raise TroupeError(f"{name}: time_limit_attribute is {limit!r}, but its constructor sets no such attribute.")
    return _Task("either" if limit else "rules", limit, masks)


def _users_masks(env: Any) -> str | None:
    """Returns the name `get_avail_actions`, if a class of the user's implements that method."""
    if type(env).get_avail_actions.__module__.startswith("jaxmarl."):
        return None
    try:
        jax.eval_shape(lambda: env.get_avail_actions(env.reset(jax.random.key(0))[1]))
    except NotImplementedError:  # This is JaxMARL's way to say that there are no masks.
        return None
    return "get_avail_actions"


def _action_space(space: Any, name: str) -> Space:
    if hasattr(space, "n"):
        return discrete(space.n)
    if hasattr(space, "num_categories"):
        return Space.of("MultiDiscrete", space.shape, np.int32, 0, np.asarray(space.num_categories) - 1)
    if hasattr(space, "low"):
        return Space.of("Box", space.shape, np.float32, space.low, space.high)
    raise TroupeError(f"{name} has actions of {type(space).__name__}, which Troupe does not take from JaxMARL.")

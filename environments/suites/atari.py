"""Atari games by id, with the usual preprocessing."""

import importlib.util
import re
from collections.abc import Mapping
from typing import Any

import gymnasium

from ...runtime.errors import TroupeError
from ...runtime.extras import import_extra
from .registry import make_registered, step_limit

_FOR_SCREENS = ("noop_max", "screen_size", "grayscale_obs")


def is_atari_id(name: str) -> bool:
    return name.startswith("ALE/") or "NoFrameskip" in name


def import_ale(name: str) -> None:
    ale = import_extra("ale_py", "atari", name)
    ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)  # as each game sets it, but only after a banner


def make_atari(name: str, arguments: Mapping[str, Any]) -> gymnasium.Env:
    """Four stacked 84x84 grey frames, each the maximum of the last two of four (Mnih et al., 2015)."""
    import_ale(name)
    import_extra("cv2", "atari", name)
    arguments = dict(arguments)
    limit = step_limit(arguments.pop("max_episode_steps", None))
    by_life, skip = arguments.pop("terminal_on_life_loss", False), arguments.pop("frame_skip", 4)
    screen = {key: arguments.pop(key) for key in _FOR_SCREENS if key in arguments}
    is_ram = arguments.get("obs_type") == "ram"
    stack = arguments.pop("frame_stack", None if is_ram else 4)
    try:
        if is_ram:
            if screen:
                raise TroupeError(f"env_args: {next(iter(screen))} is for screens, and obs_type=ram has none.")
            env = make_registered(name, {"frameskip": skip} | arguments)
        else:
            if skip != 1 and arguments.get("frameskip", 1) != 1:
                raise TroupeError(f"env_args: {name} already skips frames. To change how many, set frame_skip.")
            colour = "grayscale" if screen.get("grayscale_obs", True) else "rgb"
            env = make_registered(name, {"frameskip": 1, "obs_type": colour} | arguments)
            env = gymnasium.wrappers.AtariPreprocessing(env, frame_skip=skip, **screen)
        env = env if stack is None else gymnasium.wrappers.FrameStackObservation(env, stack)
    except (AssertionError, TypeError, ValueError) as error:
        raise TroupeError(f"env_args do not fit {name}: {error}") from error
    env = _EndsAtLostLife(env) if by_life else env
    # Outside the frame skip, so that the limit counts the agent's steps.
    return gymnasium.wrappers.TimeLimit(env, limit) if limit and limit > 0 else env


def refuse_other_atari_id(name: str) -> None:
    """Say what an id such as Pong-v4 is, if it names a game."""
    match = re.fullmatch(r"(\w+?)(-ram)?(Deterministic)?-v\d", name)
    if not match or not importlib.util.find_spec("ale_py"):
        return
    import_extra("ale_py", "atari", name)
    if (current := f"ALE/{match[1]}-v5") in gymnasium.registry:
        choices = f"{current} --env-args obs_type=ram" if match[2] else current
        if not match[2] and (plain := f"{match[1]}NoFrameskip-v4") in gymnasium.registry:
            choices += f", or {plain} for no sticky actions"
        raw = f" ale_py:{name} gives its frames unprocessed." if name in gymnasium.registry else ""
        raise TroupeError(f"{name} names an Atari game, by an id that Troupe does not preprocess. Use {choices}.{raw}")


class _EndsAtLostLife(gymnasium.Wrapper):
    """Unlike `AtariPreprocessing`'s own option, it lets the step that loses the life show its frame."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self.terminal_on_life_loss, self._ale = True, env.get_wrapper_attr("ale")

    def step(self, action: Any) -> Any:
        lives = self._ale.lives()
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated or self._ale.lives() < lives, truncated, info

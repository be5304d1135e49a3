"""Steps EnvPool's C++ environments as a pool."""

import subprocess
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...runtime.errors import TroupeError, import_extra
from ..episodes.info import Info, InfoReader, row_of, success_in
from ..host.calls import Call
from ..host.pools import Outcome, read_infos
from ..specs.conversion import make_spec
from ..specs.observations import pick_parts
from ..specs.spaces import MASK, Nest, Space, map_spaces
from .atari import LearningRules
from .registry import check_task, step_limit
from .sources import EnvironmentSource

_AS_IN_ALE = {"repeat_action_probability": 0.25, "use_fire_reset": False}
_BY_LIFE = ("episodic_life", "zero_discount_on_life_loss", "terminal_on_life_loss")
_NO_LIMIT = 2**31 - 1
_DRAW = "import envpool, sys; e = envpool.make_gymnasium(sys.argv[1], render_mode='rgb_array'); e.reset(); e.render()"


class EnvPool:
    """EnvPool is seeded once, when it is made, so the seeds of later resets have no effect."""

    steps_rows_alone = True

    def __init__(self, source: EnvironmentSource, seeds: Sequence[int]) -> None:
        name, reading, arguments = source.name, source.reading, dict(source.arguments)
        envpool, task, family = _find(name)
        if (limit := step_limit(arguments.pop("max_episode_steps", None))) == -1 and family == "minigrid":
            raise TroupeError(f"{name} scales its rewards by its time limit, so max_episode_steps cannot be -1.")
        if limit:
            arguments["max_episode_steps"] = _NO_LIMIT if limit == -1 else min(limit, _NO_LIMIT)
        self._rules = LearningRules(len(seeds))
        if family == "atari":
            by_life = [arguments.pop(key, False) for key in _BY_LIFE]
            self._rules = LearningRules(len(seeds), any(by_life), bool(arguments.pop("reward_clip", False)))
            arguments = _AS_IN_ALE | arguments
        if source.render:
            arguments["render_mode"] = "rgb_array"
            if family == "mujoco":
                _check_drawing(task, name)
        try:
            self._pool = envpool.make_gymnasium(task, num_envs=len(seeds), seed=seeds[0] // 2, **arguments)
        except TypeError as error:
            raise TroupeError(f"env_args do not fit {name}: {error}.") from None
        if self._pool.config["max_num_players"] > 1:
            raise TroupeError(f"{name} is a game for several players, and Troupe trains one agent.")
        self._has_keys, self._info = bool(reading.info), InfoReader(reading.info, name, reading.needs_info)
        self._declared = make_spec(self._pool.observation_space, self._pool.action_space, name, reading)

        def look() -> tuple[Any, Any]:
            observation, info = envpool.make_gymnasium(task, num_envs=1, seed=0, **arguments).reset()
            return observation, _mask_in(row_of(info, 0))

        self.spec = reading.spec_for(self._declared, name, look)

    def reset(self, indices: Sequence[int], seeds: Sequence[int]) -> Nest:
        observation, info = self._pool.reset(np.array(indices, np.int32))
        self._rules.note_lives(indices, info)
        return self._observe(observation, info)

    def step(self, indices: Sequence[int], actions: Nest) -> Outcome:
        observation, reward, terminated, truncated, info = self._pool.step(actions, np.array(indices, np.int32))
        score, last, reported = reward.astype(np.float64), terminated | truncated, None
        if self._has_keys:
            reported = read_infos(self._info, indices, [row_of(info, row) for row in range(len(last))], last)
        elif (flags := success_in(info)) is not None and flags.size == len(last):
            reported = flags.astype(np.float64).reshape(-1, 1)
        reward, discount = self._rules.apply(indices, score, (~terminated).astype(np.float32), info)
        return Outcome(self._observe(observation, info), reward, discount, last, score, reported)

    def call(self, call: Call) -> None:
        raise call.refusal("EnvPool's environments are in C++")

    def render(self) -> np.ndarray | None:
        return self._pool.render()[0]

    def close(self) -> None:
        self._pool.close()

    def _observe(self, observation: Any, info: Info) -> Nest:
        observation = pick_parts(self._declared.observation, observation)
        if self.spec.adds_mask:
            observation = self.spec.with_mask(observation, _mask_in(info))
        return map_spaces(Space.observe, self.spec.observation, observation)


def stacks_grey_frames(source: EnvironmentSource) -> bool:
    """Whether it is an Atari game in grey. In colour, EnvPool joins the frames and their channels in one axis."""
    return _find(source.name)[2] == "atari" and bool(source.arguments.get("gray_scale", True))


def _find(name: str) -> tuple[Any, str, str]:
    """Returns the library, its id for the task, and the task's family, such as "atari"."""
    envpool, task = import_extra("envpool", "envpool", name), name.removeprefix("envpool/").removeprefix("ALE/")
    check_task("envpool", task, envpool.list_all_envs())
    return envpool, task, envpool.registration.registry.specs[task][0].split(".")[1]


def _mask_in(info: Info) -> np.ndarray | None:
    return info.get(MASK, info.get("legal_action_mask"))


def _check_drawing(task: str, name: str) -> None:
    """Draws in another process first, since without OpenGL EnvPool's MuJoCo ends the whole process."""
    trial = subprocess.run([sys.executable, "-P", "-c", _DRAW, task], capture_output=True, text=True, timeout=300)
    if trial.returncode:
        cause = "".join((trial.stdout + trial.stderr).strip().splitlines()[-1:])
        raise TroupeError(f"{name} could not draw itself ({cause}). EnvPool draws MuJoCo with OpenGL, through EGL.")

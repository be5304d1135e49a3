"""Makes Atari games with the usual preprocessing, and keeps their scores those of whole games."""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper

from ...runtime.errors import TroupeError, import_extra
from .registry import find_registered, make_registered, step_limit

_FOR_SCREENS = ("noop_max", "screen_size", "grayscale_obs")
_ATARI_RULES = ("game", "repeat_action_probability", "full_action_space", "max_num_frames_per_episode")


def is_atari_id(name: str) -> bool:
    return name.startswith("ALE/") or "NoFrameskip" in name


def make_atari(name: str, arguments: Mapping[str, Any]) -> gymnasium.Env:
    """Makes a game that shows four 84x84 grey frames, each the maximum of the last two of four (Mnih et al., 2015)."""
    _import_ale(name)
    import_extra("cv2", "atari", name)
    arguments = dict(arguments)
    limit = step_limit(arguments.pop("max_episode_steps", None))
    by_life, skip = arguments.pop("terminal_on_life_loss", False), arguments.pop("frame_skip", 4)
    screen = {key: arguments.pop(key) for key in _FOR_SCREENS if key in arguments}
    is_ram = arguments.get("obs_type") == "ram"
    stack = arguments.pop("frame_stack", None if is_ram else 4)
    if is_ram and screen:
        raise TroupeError(f"env_args: {next(iter(screen))} is for screens, and obs_type=ram has none.")
    if not is_ram and skip != 1 and arguments.get("frameskip", 1) != 1:
        raise TroupeError(f"env_args: {name} already skips frames. To change how many, set frame_skip.")
    colour = "grayscale" if screen.get("grayscale_obs", True) else "rgb"
    try:
        env = make_registered(name, {"frameskip": skip if is_ram else 1, "obs_type": colour} | arguments)
        env = env if is_ram else gymnasium.wrappers.AtariPreprocessing(env, frame_skip=skip, **screen)
        env = env if stack is None else gymnasium.wrappers.FrameStackObservation(env, stack)
    except (AssertionError, TypeError, ValueError) as error:
        raise TroupeError(f"env_args do not fit {name}: {error}") from error
    env = _EndsAtLostLife(env) if by_life else env
    # The time limit is outside the frame skip, so that it counts the agent's steps.
    return gymnasium.wrappers.TimeLimit(env, limit) if limit and limit > 0 else env


def make_atari_batch(name: str, count: int) -> VectorEnv | None:
    """Makes ALE's own batch, which steps on all cores and shows the same frames. Other ids and one game give None."""
    if not is_atari_id(name) or count == 1:
        return None
    _import_ale(name)
    spec = find_registered(name)
    return _AtariBatch(spec.kwargs, count) if spec and spec.entry_point == "ale_py.env:AtariEnv" else None


class LearningRules:
    """Clips rewards and cuts returns at a lost life. A library that did this would change the score too."""

    def __init__(self, count: int, by_life: bool = False, clips: bool = False) -> None:
        self._by_life, self._clips, self._lives = by_life, clips, np.zeros(count, np.int32)

    def note_lives(self, rows: Sequence[int] | slice, info: Mapping[str, Any]) -> None:
        if self._by_life:
            self._lives[rows] = info["lives"]

    def apply(self, rows: Sequence[int], score: np.ndarray, discount: np.ndarray, info: Any) -> tuple[Any, Any]:
        """Returns the reward and discount that agents learn from."""
        if self._by_life:
            discount = discount * (info["lives"] >= self._lives[rows])
            self.note_lives(rows, info)
        return np.sign(score) if self._clips else score, discount


def with_true_score(env: VectorEnv, name: str, is_users_own: bool) -> tuple[VectorEnv, LearningRules]:
    """Makes a user's `AtariVectorEnv` again if it clips rewards, as it does by default, or ends at a lost life."""
    if (spec := env.unwrapped.spec) is None:
        raise TroupeError(
            f"{name} is an AtariVectorEnv, which does not show whether it clips rewards, so returns may not be the "
            "game's score. Make it with gymnasium.make_vec('ALE/GAME-v5', num_envs, ...), which keeps its arguments."
        )
    clips = bool(spec.kwargs.get("reward_clipping", True))
    by_life = bool(spec.kwargs.get("episodic_life") or spec.kwargs.get("life_loss_info"))
    if clips or by_life:
        if is_users_own or env is not env.unwrapped:
            raise TroupeError(
                f"{name} clips its rewards or ends at a lost life, so returns would not be the game's score. Make it "
                "with reward_clipping=False and neither episodic_life nor life_loss_info, and learn with "
                "--reward-clip 1. Or pass a function that returns it without wrappers."
            )
        env.close()
        env = gymnasium.make_vec(spec, reward_clipping=False, episodic_life=False, life_loss_info=False)
    return env, LearningRules(env.num_envs, by_life, clips)


def _import_ale(name: str) -> None:
    ale = import_extra("ale_py", "atari", name)
    ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)  # each game sets this too, but only after a banner


class _EndsAtLostLife(gymnasium.Wrapper):
    """Terminates at a lost life. Unlike `AtariPreprocessing`'s own option, it lets that step show its frame."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self.terminal_on_life_loss, self._ale = True, env.get_wrapper_attr("ale")

    def step(self, action: Any) -> Any:
        lives = self._ale.lives()
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated or self._ale.lives() < lives, truncated, info


class _AtariBatch(VectorWrapper):
    """ALE pads a new stack with black frames. This repeats the first frame instead, as `make_atari` does."""

    def __init__(self, registered: dict[str, Any], count: int) -> None:
        make = import_extra("ale_py.vector_env", "atari", registered["game"]).AtariVectorEnv
        rules = {name: value for name, value in registered.items() if name in _ATARI_RULES}
        super().__init__(make(num_envs=count, reward_clipping=False, use_fire_reset=False, **rules))
        self._black_frames = np.zeros(count, int)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        rows = options["reset_mask"] if options else slice(None)
        stacks, info = self.env.reset(seed=seed, options=options)
        self._black_frames[rows] = stacks.shape[1] - 1
        return self._filled(stacks), info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        stacks, reward, terminated, truncated, info = self.env.step(actions)
        self._black_frames = np.maximum(self._black_frames - 1, 0)
        return self._filled(stacks), reward, terminated, truncated, info

    def _filled(self, stacks: np.ndarray) -> np.ndarray:
        for row in self._black_frames.nonzero()[0]:
            stacks[row, : self._black_frames[row]] = stacks[row, self._black_frames[row]]
        return stacks

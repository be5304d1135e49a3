"""A gymnasium vector environment as a pool, in any of its three ways to reset."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from ..runtime.errors import TroupeError, warn
from .calls import Call
from .conversion import make_spec
from .info import SUCCESS, InfoReader, row_of
from .pools import Outcome, read_info
from .reading import Reading
from .seeding import Seeding
from .spaces import MASK, Nest, flatten, map_spaces
from .steps import Info, StepReader
from .wrappers import is_atari, normalizer_warnings


class VectorPool:
    """Unless it resets in the same step, an ended episode is reset by `reset_mask`, so that no step is false."""

    steps_rows_alone = False

    def __init__(self, env: VectorEnv, name: str, reading: Reading, is_borrowed: bool = False) -> None:
        self._env, self._name, self._is_borrowed, self._count = env, name, is_borrowed, env.num_envs
        self._resets_by_itself = autoreset_mode(env) == AutoresetMode.SAME_STEP
        self._wraps_instances = isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        self._seeding, self._info = Seeding(env), InfoReader(reading.info, name, reading.needs_info)
        declared = make_spec(env.single_observation_space, env.single_action_space, name, reading)
        self._asks_for_masks = declared.may_add_mask and self._has_method("action_masks")

        def look() -> tuple[Any, Any]:
            raw, info = env.reset(seed=None if is_borrowed else 0)
            return raw, row_of(self._with_masks(info), 0).get(MASK)

        self.spec = reading.spec_for(declared, name, look)
        if not reading.spec:
            for warning in normalizer_warnings(env, name):
                warn(warning)
        if _clips_by_default(env) and not (reading.spec and reading.needs_info):  # at the start, and in evaluation
            warn(
                f"{name} clips its rewards, as ALE's vector environment does by default, so returns are not the game's "
                "score. Make it with reward_clipping=False, and learn with --reward-clip 1."
            )
        self._reader, self._has_keys = StepReader(self.spec, self._count, name), bool(reading.info)
        self._latest: Nest = None
        self._have_restarted = np.zeros(self._count, bool)

    def reset(self, indices: Sequence[int], seeds: Sequence[int]) -> Nest:
        waiting = np.isin(np.arange(self._count), indices) & ~self._have_restarted
        if waiting.all():
            self._latest = self._observe(*self._seeding.reset(seeds[0]))
        elif waiting.any():
            self._reset_some(waiting)
        self._have_restarted[indices] = False
        return map_spaces(lambda _, rows: rows[indices], self.spec.observation, self._latest)

    def step(self, indices: Sequence[int], actions: Nest) -> Outcome:
        raw, reward, terminated, truncated, given = self._env.step(actions)
        info = self._with_masks(given)
        result = self._reader.step(raw, reward, terminated, truncated, info)
        last, self._latest = result.last(), result.observation
        self._check_final_observations(last, info)
        self._have_restarted = last & self._resets_by_itself
        if self._have_restarted.any():
            self._latest = self._reader.observation(raw, info)
        rows = None
        if self._has_keys or SUCCESS in info or SUCCESS in info.get("final_info", ()):
            by_row = self._reader.by_row(info, last)
            rows = np.array([read_info(self._info, row, by_row[row], last[row]) for row in indices])
        score = np.asarray(reward, np.float64).reshape(self._count)
        return Outcome(result.observation, score, result.discount, last, score, rows)

    def call(self, call: Call) -> None:
        if self._has_method(call.method):
            self._env.unwrapped.call(call.method, *call.args, **call.kwargs)  # type: ignore[attr-defined]
        else:
            call.make_on(self._env)

    def render(self) -> np.ndarray | None:
        frames: Any = self._env.render() if self._env.render_mode == "rgb_array" else None
        return None if frames is None else frames[0]

    def close(self) -> None:
        if not self._is_borrowed:
            self._env.close()

    def _has_method(self, name: str) -> bool:
        """Whether the instances inside have it."""
        return self._wraps_instances and all(self._env.unwrapped.call("has_wrapper_attr", name))  # type: ignore[attr-defined]

    def _with_masks(self, info: Info) -> Info:
        if not isinstance(info, Mapping):
            raise TroupeError(f"{self._name} gives a {type(info).__name__} as info, not a dict. Remove DictInfoToList.")
        if not self._asks_for_masks or MASK in info:
            return info
        return {**info, MASK: self._env.unwrapped.call("action_masks")}  # type: ignore[attr-defined]

    def _observe(self, raw: Any, info: Info) -> Nest:
        return self._reader.observation(raw, self._with_masks(info))

    def _reset_some(self, rows: np.ndarray) -> None:
        try:
            raw, info = self._env.reset(options={"reset_mask": rows.copy()})
        except (AssertionError, NotImplementedError, TypeError, ValueError) as error:
            raise self._cannot_reset_some(f"it answers {error!r}") from error
        observation = self._reader.observation(raw, self._with_masks(info), may_lack_mask=~rows)
        own = self.spec.declared().observation
        before, after = (flatten(own, self.spec.without_mask(each)) for each in (self._latest, observation))
        if not all(np.array_equal(old[~rows], new[~rows]) for old, new in zip(before, after, strict=True)):
            raise self._cannot_reset_some("the others' observations changed too")
        self._latest = observation  # only these rows' masks are right, and only they are asked for

    def _check_final_observations(self, last: np.ndarray, info: Info) -> None:
        if last.any() and self._resets_by_itself != ("final_obs" in info):
            says, gives = ("", "no") if self._resets_by_itself else ("not ", "an")
            raise TroupeError(
                f"{self._name} does {says}have metadata['autoreset_mode'] = SAME_STEP, yet gave {gives} "
                "info['final_obs'] where an episode ended. The two go together."
            )

    def _cannot_reset_some(self, sign: str) -> TroupeError:
        return TroupeError(
            f"{self._name} cannot reset one of its environments by options={{'reset_mask': ...}}: {sign}. A step spent "
            "on a reset would be learned from as a real one. Give make_vec vectorization_mode='sync', and put wrappers "
            "around each environment, not around the batch. A batch of your own can reset in SAME_STEP mode."
        )


def autoreset_mode(env: VectorEnv, default: AutoresetMode | None = AutoresetMode.NEXT_STEP) -> AutoresetMode | None:
    """The attribute first, since instances of one class may share their metadata."""
    mode = getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode", default))
    return None if mode is None else AutoresetMode(mode)


def _clips_by_default(env: VectorEnv) -> bool:
    spec = env.unwrapped.spec
    return is_atari(env) and spec is not None and "reward_clipping" not in spec.kwargs

"""Steps a gymnasium vector environment as a pool, in any of its three autoreset modes."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from ...runtime.errors import TroupeError
from ...runtime.interrupts import release
from ...runtime.user_instances import user_instance, using_instance
from ..episodes.endings import EndingCheck
from ..episodes.info import Info, InfoReader, row_of, success_in
from ..specs.conversion import make_spec
from ..specs.reading import Reading
from ..specs.spaces import MASK, Nest, map_spaces, take_rows
from ..suites.atari import LearningRules, with_true_score
from ..suites.sources import EnvironmentSource
from .calls import Call
from .pools import Outcome, read_infos
from .running_statistics import refusing_running_statistics
from .simulators import Simulator
from .step_reader import StepReader
from .vector_instances import check_async_batch, guard_instances
from .wrappers import Seeding, is_atari


class VectorPool:
    """Unless the batch resets in the same step, ended episodes are reset by `reset_mask`, so that no step is false."""

    steps_rows_alone = False

    def __init__(self, env: VectorEnv, source: EnvironmentSource) -> None:
        self.env, self._name, self._reading = env, source.name, source.reading
        self.is_simulator, self._is_users_own = isinstance(env, Simulator), user_instance(source.name) is not None
        self._rules, self._guards = LearningRules(env.num_envs), contextlib.ExitStack()
        try:
            if is_atari(env) and (self._is_users_own or source.factory):
                self.env, self._rules = with_true_score(env, source.name, self._is_users_own)
            self._open(self.env, source.name, source.reading)
        except BaseException:
            self.close()
            raise
        self._reader = StepReader(self.spec, env.num_envs, source.name)
        self._info = InfoReader(source.reading.info, source.name, source.reading.needs_info)
        self._seeding, self._endings = Seeding(self.env), EndingCheck(self.spec)
        self._endings.is_settled = isinstance(self._batch, SyncVectorEnv)  # whose guards copy each last observation
        self._gives_last_observations = self._batch is not None
        self._latest: Nest = None
        self._have_restarted = np.zeros(env.num_envs, bool)

    def _open(self, env: VectorEnv, name: str, reading: Reading) -> None:
        """Refuses a batch that would give false steps, and finds its spec."""
        if self.is_simulator and reading.needs_last_observations:
            raise TroupeError(f"hindsight needs an instance of its own, and {name} is a simulator, which exists once.")
        self._batch: Any = env.unwrapped if isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv) else None
        self._resets_by_itself = autoreset_mode(env) == AutoresetMode.SAME_STEP
        declared = make_spec(env.single_observation_space, env.single_action_space, name, reading)
        self._asks_for_masks = declared.may_add_mask and self._instances_have("action_masks")
        self._guards.enter_context(refusing_running_statistics(env, name))
        if isinstance(self._batch, SyncVectorEnv):
            asks_before_reset = self._asks_for_masks and self._resets_by_itself
            guard_instances(self._batch, declared.observation, name, asks_before_reset, self._guards)
        elif self._batch:
            check_async_batch(self._batch, declared.observation, name, self._is_users_own)

        def look() -> tuple[Any, Any]:
            raw, info = env.reset(seed=None if self._is_users_own else 0)
            return raw, row_of(self._with_masks(info), 0).get(MASK)

        self.spec = reading.spec_for(declared, name, look)
        if self.is_simulator and not self._is_users_own:  # evaluation plays in this same instance
            self._guards.enter_context(using_instance(env, name))

    def reset(self, indices: Sequence[int], seeds: Sequence[int]) -> Nest:
        waiting = np.isin(np.arange(self.env.num_envs), indices) & ~self._have_restarted
        if waiting.all():
            self._observe(*self.env.reset(seed=self._seeding.for_reset(seeds[0])))
        elif waiting.any() and not (self.is_simulator and self._resets_by_itself):  # evaluation is done with those rows
            self._reset_some(waiting)
        self._have_restarted[indices] = False
        return take_rows(self.spec.observation, self._latest, indices)

    def step(self, indices: Sequence[int], actions: Nest) -> Outcome:
        raw, reward, terminated, truncated, given = self.env.step(actions)
        info = self._with_masks(given)
        result = self._reader.step(raw, reward, terminated, truncated, info)
        last, before, self._latest = result.last(), self._latest, result.observation
        self._gives_last_observations |= "final_obs" in info
        lacks_last = self._resets_by_itself and not self._gives_last_observations
        unknown = last & (result.discount > 0) if lacks_last else None
        self._have_restarted, following = last & self._resets_by_itself, result.observation
        if last.any():
            if lacks_last:
                following = self._stand_in(before, following, last)
            else:
                self._check_mode(info)
            if self._resets_by_itself:
                self._latest = self._reader.observation(raw, info)
                self._check_endings(last, before, following)
        rows = None
        if self._reading.info or any(success_in(each) is not None for each in (info, info.get("final_info", {}))):
            rows = read_infos(self._info, indices, self._reader.by_row(info, last), last)
        score = np.asarray(reward, np.float64).reshape(len(last))
        reward, discount = self._rules.apply(indices, score, result.discount, info)
        return Outcome(following, reward, discount, last, score, rows, unknown)

    def call(self, call: Call) -> None:
        if self._instances_have(call.method):
            self._batch.call(call.method, *call.args, **call.kwargs)
        else:
            call.make_on(self.env)

    def render(self) -> np.ndarray | None:
        frames: Any = self.env.render() if self.env.render_mode == "rgb_array" else None
        return None if frames is None else frames[0]

    def close(self) -> None:
        self._guards.close()
        if not self._is_users_own:
            release(self.env)

    def _instances_have(self, method: str) -> bool:
        return self._batch is not None and all(self._batch.call("has_wrapper_attr", method))

    def _with_masks(self, info: Info) -> Info:
        if not isinstance(info, Mapping):
            raise TroupeError(f"{self._name} gives a {type(info).__name__} as info, not a dict. Remove DictInfoToList.")
        return {**info, MASK: self._batch.call("action_masks")} if self._asks_for_masks and MASK not in info else info

    def _observe(self, raw: Any, info: Info, may_lack_mask: np.ndarray | None = None) -> None:
        self._latest = self._reader.observation(raw, self._with_masks(info), may_lack_mask)
        self._rules.note_lives(slice(None), info)

    def _reset_some(self, rows: np.ndarray) -> None:
        before = self._latest
        try:
            raw, info = self.env.reset(options={"reset_mask": rows.copy()})
        except (AssertionError, NotImplementedError, TypeError, ValueError) as error:
            raise self._cannot_reset_some(f"it answers {error!r}") from error
        self._observe(raw, info, may_lack_mask=~rows)  # the other rows' masks may be wrong, but are not asked for
        if self._endings.moved(before, self._latest)[~rows].any():
            raise self._cannot_reset_some("the others' observations changed too")

    def _stand_in(self, before: Nest, after: Nest, last: np.ndarray) -> Nest:
        """Puts the observation from before the step in the place of a last one that the batch did not give.

        No value is taken from it after a termination. At a time limit, actors leave the step out of replay.
        """
        if self._reading.needs_last_observations:
            raise TroupeError(f"hindsight needs each episode's last observation. {self._name} gives no final_obs.")
        return map_spaces(
            lambda _, old, new: np.where(last, old.T, new.T).T.copy(), self.spec.observation, before, after
        )

    def _check_mode(self, info: Info) -> None:
        if self._resets_by_itself != ("final_obs" in info):
            says, gives = ("", "no") if self._resets_by_itself else ("not ", "an")
            raise TroupeError(
                f"{self._name} does {says}have metadata['autoreset_mode'] = SAME_STEP, yet gave {gives} "
                "info['final_obs'] where an episode ended. The two go together."
            )

    def _check_endings(self, last: np.ndarray, before: Nest, final: Nest) -> None:
        endings = self._endings
        if not endings.is_settled and endings.is_false(last, endings.moved(before, final), final, self._latest):
            raise TroupeError(
                f"{self._name} gives each episode's first observation as info['final_obs'] of the one before. An "
                "environment that reuses its array must return a copy. If the task truly goes on from there, report "
                "no ending, or reset in another mode than SAME_STEP."
            )

    def _cannot_reset_some(self, sign: str) -> TroupeError:
        return TroupeError(
            f"{self._name} cannot reset one of its environments by options={{'reset_mask': ...}}: {sign}. A step spent "
            "on a reset would be learned from as a real one. Give make_vec vectorization_mode='sync', and put wrappers "
            "around each environment, not around the batch. A batch of your own can reset in SAME_STEP mode."
        )


def autoreset_mode(env: VectorEnv, default: AutoresetMode | None = AutoresetMode.NEXT_STEP) -> AutoresetMode | None:
    """Returns the declared mode. The attribute comes first, since instances of one class may share their metadata."""
    mode = getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode", default))
    return None if mode is None else AutoresetMode(mode)

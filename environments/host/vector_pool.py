"""A gymnasium vector environment as a pool, in any of its three ways to reset."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import dm_env
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from ...runtime.errors import TroupeError
from ...runtime.lending import lending_as
from ..episodes.endings import EndingCheck
from ..episodes.info import InfoReader, row_of, success_in
from ..specs.conversion import make_spec
from ..specs.reading import Reading
from ..specs.spaces import MASK, Nest, flatten, map_spaces
from ..specs.spec import EnvironmentSpec
from ..suites.atari_scores import LearningRules
from .calls import Call
from .pools import Outcome, Pool, read_info
from .running_statistics import NORMALISER, StatisticsWatch
from .seeding import Seeding
from .simulators import Simulator
from .step_reader import Info, StepReader
from .unseen_endings import ResetCheck, with_last_seen
from .vector_instances import check_types, guarding, one_instance
from .wrappers import ends_at_lost_life


class VectorPool:
    """Unless it resets in the same step, an ended episode is reset by `reset_mask`, so that no step is false."""

    steps_rows_alone = False

    def __init__(
        self, env: VectorEnv, name: str, reading: Reading, is_borrowed: bool = False, rules: LearningRules | None = None
    ) -> None:
        self._rules = rules or LearningRules(env.num_envs)
        self.env, self._name, self._is_borrowed, self._count = env, name, is_borrowed, env.num_envs
        self._resets_by_itself = autoreset_mode(env) == AutoresetMode.SAME_STEP
        self._wraps_instances = isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        self.is_simulator, self._needs_last_observations = isinstance(env, Simulator), reading.needs_last_observations
        if self.is_simulator and self._needs_last_observations:
            raise TroupeError(f"hindsight needs an instance of its own, and {name} is a simulator, which exists once.")
        self._reset_check, self._gives_last_observations = ResetCheck(name, env.num_envs), self._wraps_instances
        self._seeding, self._info = Seeding(env), InfoReader(reading.info, name, reading.needs_info)
        declared = make_spec(env.single_observation_space, env.single_action_space, name, reading)
        self._asks_for_masks = declared.may_add_mask and self._has_method("action_masks")

        def look() -> tuple[Any, Any]:
            raw, info = env.reset(seed=None if is_borrowed else 0)
            return raw, row_of(self._with_masks(info), 0).get(MASK)

        self._statistics = StatisticsWatch(name, reading.spec)
        self._statistics.add(env)
        with contextlib.ExitStack() as guards:
            if isinstance(batch := env.unwrapped, SyncVectorEnv | AsyncVectorEnv):
                self._check_instances(batch, declared)
            adds_mask = self._asks_for_masks and self._resets_by_itself
            for instance in batch.envs if isinstance(batch, SyncVectorEnv) else ():
                guards.enter_context(guarding(instance, declared.observation, name, adds_mask))
            self.spec = reading.spec_for(declared, name, look)
            if self.is_simulator and not is_borrowed:  # evaluation borrows it
                guards.enter_context(lending_as(name, env))
            self._guards = guards.pop_all()
        self._endings = EndingCheck(self.spec)
        self._endings.is_settled = isinstance(batch, SyncVectorEnv)  # by the guards
        self._reader, self._has_keys = StepReader(self.spec, self._count, name), bool(reading.info)
        self._latest: Nest = None
        self._have_restarted = np.zeros(self._count, bool)
        self.unknown_rows: np.ndarray | None = None

    def reset(self, indices: Sequence[int], seeds: Sequence[int]) -> Nest:
        waiting = np.isin(np.arange(self._count), indices) & ~self._have_restarted
        if waiting.all():
            self._latest = self._observe(*self._seeding.reset(seeds[0]))
            self._reset_check.forget_endings()
        elif waiting.any() and not (self.is_simulator and self._resets_by_itself):  # evaluation is done with those rows
            self._reset_some(waiting)
        self._have_restarted[indices] = False
        return map_spaces(lambda _, rows: rows[indices], self.spec.observation, self._latest)

    def step(self, indices: Sequence[int], actions: Nest) -> Outcome:
        raw, reward, terminated, truncated, given = self.env.step(actions)
        info = self._with_masks(given)
        result = self._reader.step(raw, reward, terminated, truncated, info)
        last, before, self._latest = result.last(), self._latest, result.observation
        self._statistics.after_step()
        self._gives_last_observations |= "final_obs" in info
        if self._resets_by_itself and not self._gives_last_observations:
            result = self._with_last_seen(result, before)
            self.unknown_rows = last & (result.discount > 0)
        else:
            self.unknown_rows = None
            self._check_final_observations(last, info)
        self._have_restarted = last & self._resets_by_itself
        if self._have_restarted.any():
            self._latest = self._reader.observation(raw, info)
            self._check_endings(last, before, result.observation)
        rows = None
        if self._has_keys or any(success_in(each) is not None for each in (info, info.get("final_info", {}))):
            by_row = self._reader.by_row(info, last)
            rows = np.array([read_info(self._info, row, by_row[row], last[row]) for row in indices])
        score = np.asarray(reward, np.float64).reshape(self._count)
        return self._rules.apply(indices, Outcome(result.observation, score, result.discount, last, score, rows), info)

    def call(self, call: Call) -> None:
        if self._has_method(call.method):
            self.env.unwrapped.call(call.method, *call.args, **call.kwargs)  # type: ignore[attr-defined]
        else:
            call.make_on(self.env)

    def render(self) -> np.ndarray | None:
        frames: Any = self.env.render() if self.env.render_mode == "rgb_array" else None
        return None if frames is None else frames[0]

    def close(self) -> None:
        self._guards.close()
        if not self._is_borrowed:
            self.env.close()

    def _check_instances(self, batch: SyncVectorEnv | AsyncVectorEnv, declared: EnvironmentSpec) -> None:
        read = None
        if isinstance(batch, AsyncVectorEnv):
            if not batch.shared_memory and autoreset_mode(batch) == AutoresetMode.NEXT_STEP:
                raise TroupeError(
                    f"{self._name} is an AsyncVectorEnv with shared_memory=False, which in NEXT_STEP mode resets once "
                    "more after it was reset, and ignores that step's action. Make it with "
                    "autoreset_mode=AutoresetMode.DISABLED, or with shared_memory=True."
                )
            if self._is_borrowed and not NORMALISER.search(batch.call("__str__")[0]):
                return  # what is lent may allow no further instance
            read = functools.partial(_first_attribute, batch)
        with one_instance(batch) as instance:
            self._statistics.add(instance, read)
            if ends_at_lost_life(instance):
                raise TroupeError(
                    f"{self._name} ends its games at a lost life, so returns would not be the game's score. Return a "
                    "single environment, whose game Troupe plays on; --env-workers steps those in parallel."
                )
            if read:
                check_types(instance, declared.observation, self._name)

    def _has_method(self, name: str) -> bool:
        """Whether the instances inside have it."""
        return self._wraps_instances and all(self.env.unwrapped.call("has_wrapper_attr", name))  # type: ignore[attr-defined]

    def _with_masks(self, info: Info) -> Info:
        if not isinstance(info, Mapping):
            raise TroupeError(f"{self._name} gives a {type(info).__name__} as info, not a dict. Remove DictInfoToList.")
        if not self._asks_for_masks or MASK in info:
            return info
        return {**info, MASK: self.env.unwrapped.call("action_masks")}  # type: ignore[attr-defined]

    def _observe(self, raw: Any, info: Info) -> Nest:
        self._rules.note_lives(slice(None), info)
        return self._reader.observation(raw, self._with_masks(info))

    def _reset_some(self, rows: np.ndarray) -> None:
        try:
            raw, info = self.env.reset(options={"reset_mask": rows.copy()})
        except (AssertionError, NotImplementedError, TypeError, ValueError) as error:
            raise self._cannot_reset_some(f"it answers {error!r}") from error
        observation = self._reader.observation(raw, self._with_masks(info), may_lack_mask=~rows)
        own = self.spec.declared().observation
        before, after = (flatten(own, self.spec.without_mask(each)) for each in (self._latest, observation))
        if not all(np.array_equal(old[~rows], new[~rows]) for old, new in zip(before, after, strict=True)):
            raise self._cannot_reset_some("the others' observations changed too")
        self._rules.note_lives(slice(None), info)
        self._latest = observation  # only these rows' masks are right, and only they are asked for

    def _with_last_seen(self, result: dm_env.TimeStep, before: Nest) -> dm_env.TimeStep:
        self._reset_check.note(result.reward, last := result.last())
        if not last.any():
            return result
        if self._needs_last_observations:
            raise TroupeError(f"hindsight needs each episode's last observation. {self._name} gives no final_obs.")
        return result._replace(observation=with_last_seen(self.spec.observation, before, result.observation, last))

    def _check_final_observations(self, last: np.ndarray, info: Info) -> None:
        if last.any() and self._resets_by_itself != ("final_obs" in info):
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


def unknown_next_observations(pool: Pool) -> np.ndarray | None:
    """The rows in which the latest step met a time limit, and did not show the observation to bootstrap from.

    It is None for a pool that always gives an episode's last observation.
    """
    return pool.unknown_rows if isinstance(pool, VectorPool) else None


def autoreset_mode(env: VectorEnv, default: AutoresetMode | None = AutoresetMode.NEXT_STEP) -> AutoresetMode | None:
    """The attribute first, since instances of one class may share their metadata."""
    mode = getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode", default))
    return None if mode is None else AutoresetMode(mode)


def _first_attribute(batch: AsyncVectorEnv, name: str) -> Any:
    return batch.get_attr(name)[0]

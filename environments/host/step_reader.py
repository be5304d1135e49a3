"""Checks the steps that a user's loop or a vector environment gives, and copies them into the agents' form."""

from collections.abc import Mapping, Sequence
from typing import Any

import dm_env
import numpy as np

from ...runtime.errors import TroupeError
from ..episodes.info import Info, InfoReader, by_key, row_of
from ..specs.checks import BadValueError
from ..specs.observations import ObservationReader
from ..specs.spaces import MASK, Nest, Space, describe, finite_as_float32, flatten, map_spaces, stack_rows
from ..specs.spec import EnvironmentSpec
from .pools import split_actions, time_step

_HOW_TO_PASS_MASKS = (
    " In your own loop, pass the environment's info, as in policy(observation, info) or "
    f"select_action(observation, info) and observe, or {{'{MASK}': env.action_masks()}}."
)


class StepReader:
    """Reads `count` environments at a time, or with None one that has no batch axis. Errors name `user`."""

    def __init__(self, spec: EnvironmentSpec, count: int | None, user: str, info_keys: Sequence[str] = ()) -> None:
        self.spec, self.count, self.is_batched = spec, count or 1, count is not None
        self._user, self._batch = user, () if count is None else (count,)
        self._observations = ObservationReader(spec)
        self._info_keys, self._info = info_keys, InfoReader(info_keys, user)

    def observation(self, raw: Any, info: Info | None = None, may_lack_mask: np.ndarray | None = None) -> Nest:
        """Returns a batch of observations to act on, with their masks."""
        raw, joined_info = _own_part(self.spec, raw)
        info, nowhere = joined_info or self._checked_info(info), np.zeros(self.count, bool)
        optional = nowhere if may_lack_mask is None else may_lack_mask
        return self._with_masks(self._read_batch(raw), info, nowhere, optional)

    def action(self, batch: Nest) -> Nest:
        """Returns the agent's actions in the environment's own form."""
        raw = map_spaces(Space.to_raw_action, self.spec.action, batch)
        return raw if self.is_batched else split_actions(self.spec.action, raw, 1)[0]

    def step(
        self, observation: Any, reward: Any, terminated: Any, truncated: Any, info: Info | None
    ) -> dm_env.TimeStep:
        """Returns a batch of steps, from gymnasium's values or from a `TimeStep` in the place of `observation`."""
        if isinstance(given := observation, dm_env.TimeStep):
            if np.any(given.first()):
                raise TroupeError("observe got an episode's first TimeStep. That goes to select_action alone.")
            observation, reward = given.observation, given.reward
            discount, last = self._numbers("discount", given.discount), self._flags("step_type", given.last())
        elif terminated is None or truncated is None:
            raise TroupeError(
                "observe takes (observation, reward, terminated, truncated), or one dm_env TimeStep. "
                "A single `done` does not say whether to bootstrap."
            )
        else:
            ended = self._flags("terminated", terminated)
            discount, last = (~ended).astype(np.float32), ended | self._flags("truncated", truncated)
        info, following, spaces = self._checked_info(info), self._read_batch(observation), self._observations.spaces
        for row in np.flatnonzero(last) if self.is_batched and "final_obs" in info else ():
            final = self._read(info["final_obs"][row], ())
            for part, value in zip(flatten(spaces, following), flatten(spaces, final), strict=True):
                part[row] = value
        following = self._with_masks(following, info, last, optional=last & (discount == 0))
        return time_step(last, self._numbers("reward", reward), discount, following)

    def named_info(self, info: Info | None, last: np.ndarray) -> dict[str, np.ndarray]:
        """Returns the step's value of each key of `info` that the run names."""
        if not (keys := self._info_keys):
            return {}
        if info is None:
            raise TroupeError(f"{self._user} carries info['{keys[0]}'] to the loss. Give observe the info too.")
        try:
            rows = [self._info.read(row, own, last[row]) for row, own in enumerate(self.by_row(info, last))]
        except BadValueError as error:
            raise TroupeError(f"{self._user} cannot use this step: {error}.") from None
        return by_key(keys, np.array(rows))

    def by_row(self, info: Info, last: np.ndarray) -> list[Info]:
        """Returns each environment's info. Where a vector environment has already reset, that is `final_info`."""
        if not self.is_batched:
            return [info]
        rows = enumerate(row_of(info, row) for row in range(self.count))
        return [own.get("final_info", {}) if last[row] and "final_obs" in own else own for row, own in rows]

    def _checked_info(self, info: Any) -> Info:
        if info is not None and not isinstance(info, Mapping):
            raise TroupeError(f"{self._user} takes a dict as info, not {info!r:.60}. A mask goes under '{MASK}'.")
        return info or {}

    def _with_masks(self, observation: Nest, info: Info, last: np.ndarray, optional: np.ndarray) -> Nest:
        try:
            if not self.spec.adds_mask:
                self._observations.read_mask(info)  # which refuses a mask that the run would ignore
                return observation
            masks = list(map(self._observations.read_mask, self.by_row(info, last), optional))
        except BadValueError as error:
            advice = _HOW_TO_PASS_MASKS if self.spec.adds_mask else ""
            raise TroupeError(f"{self._user} cannot use this info: {error}.{advice}") from None
        return self.spec.with_mask(observation, stack_rows(self.spec.observation[MASK], masks))

    def _read_batch(self, raw: Any) -> Nest:
        seen = self._read(raw, self._batch)
        return seen if self.is_batched else stack_rows(self._observations.spaces, [seen])

    def _read(self, raw: Any, batch: tuple[int, ...]) -> Nest:
        spaces = self._observations.spaces
        try:
            seen = self._observations.read(raw, batch)
            for part in flatten(spaces, seen):
                if part.dtype.kind == "f" and not np.isfinite(part).all():
                    where = f" for environment {np.argwhere(~np.isfinite(part))[0, 0]}" if batch else ""
                    raise BadValueError(f"it holds NaN or infinity{where}")
        except BadValueError as error:
            if isinstance(raw, tuple) and len(raw) == 2 and isinstance(raw[1], dict) and not isinstance(spaces, tuple):
                problem = "got a pair. reset returns (observation, info): pass the first"
            else:
                many = f"a batch of {self.count} observations" if batch else "one observation"
                problem = f"takes {many} of {describe(spaces)}: {error}"
            raise TroupeError(f"{self._user} {problem}.") from None
        return seen

    def _numbers(self, name: str, raw: Any) -> np.ndarray:
        values = np.asarray(raw)
        if values.size != self.count or values.dtype.kind not in "biuf" or not finite_as_float32(values).all():
            wanted = f"{self.count} finite numbers" if self.is_batched else "one finite number"
            raise TroupeError(f"{self._user} takes {wanted} as {name}, not {raw!r:.60}.")
        return values.astype(np.float32).reshape(self.count)

    def _flags(self, name: str, raw: Any) -> np.ndarray:
        values = np.asarray(raw)
        if values.size != self.count or values.dtype.kind not in "biuf" or ((values != 0) & (values != 1)).any():
            wanted = f"{self.count} truth values" if self.is_batched else "true or false"
            raise TroupeError(f"{self._user} takes {wanted} as {name}, not {raw!r:.60}.")
        return values.astype(bool).reshape(self.count)


def batch_size_of(spec: EnvironmentSpec, raw: Any) -> int | None:
    """Returns the length of an observation's leading axis, if its first part has one more axis than its space."""
    spaces = spec.declared().observation
    try:
        space, shape = flatten(spaces, spaces)[0], np.shape(flatten(spaces, _own_part(spec, raw)[0])[0])
    except (KeyError, IndexError, TypeError, ValueError):  # reading it will say what is wrong
        return None
    return shape[0] if shape[1:] == space.shape and len(shape) > len(space.shape) and shape[0] else None


def _own_part(spec: EnvironmentSpec, raw: Any) -> tuple[Any, Info]:
    """Takes an observation out of a `TimeStep`. If its mask is already joined to it, that is returned as info."""
    raw = raw.observation if isinstance(raw, dm_env.TimeStep) else raw
    if spec.adds_mask and isinstance(raw, Mapping) and MASK in raw:
        return spec.without_mask(raw), {MASK: raw[MASK]}
    return raw, {}

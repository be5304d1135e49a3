"""Steps of environments that a user drives: checked, and copied into batches in the agent's form."""

from collections.abc import Mapping, Sequence
from typing import Any

import dm_env
import numpy as np

from ...runtime.errors import TroupeError
from ..episodes.info import BadInfoError, InfoReader, by_key, row_of
from ..specs.masks import plain_mask
from ..specs.observations import BadObservationError, ObservationReader, allow_all
from ..specs.spaces import MASK, Nest, Space, describe, finite_as_float32, flatten, map_spaces
from ..specs.spec import EnvironmentSpec

Info = Mapping[str, Any]


class StepReader:
    """For `count` environments at a time, or with None for one that has no batch axis. `user` names the caller."""

    def __init__(self, spec: EnvironmentSpec, count: int | None, user: str, info_keys: Sequence[str] = ()) -> None:
        self._info_keys, self._info = info_keys, InfoReader(info_keys, user)
        self.spec, self._spaces, self._user = spec, spec.declared().observation, user
        self.count, self.is_batched = count or 1, count is not None
        self._shape = () if count is None else (count,)
        self._one = ObservationReader(self._spaces)
        self._all = ObservationReader(map_spaces(self._batched, self._spaces))
        self._mask = ObservationReader(spec.observation[MASK], MASK) if spec.adds_mask else None
        self._expects_no_mask = spec.may_add_mask

    def observation(self, raw: Any, info: Info | None = None, may_lack_mask: np.ndarray | None = None) -> Nest:
        raw = raw.observation if isinstance(raw, dm_env.TimeStep) else raw
        info = self._checked_info(info)
        if self._mask and isinstance(raw, Mapping) and MASK in raw:  # already joined, as the spec has it
            raw, info = self.spec.without_mask(raw), {MASK: raw[MASK]}
        excused = np.zeros(self.count, bool) if may_lack_mask is None else may_lack_mask
        return self._with_masks(self._own_part(raw), info, np.zeros(self.count, bool), excused)

    def action(self, batch: Nest) -> Nest:
        def raw(space: Space, action: np.ndarray) -> Any:
            action = space.to_raw_action(action)
            if self.is_batched:
                return action
            if space.kind != "Discrete":
                return action[0, ...]
            return int(action[0]) if space.dtype == np.int64 else action[0]  # a dm_env spec insists on its dtype

        return map_spaces(raw, self.spec.action, batch)

    def step(
        self, observation: Any, reward: Any, terminated: Any, truncated: Any, info: Info | None
    ) -> dm_env.TimeStep:
        """From gymnasium's values, or from a `TimeStep` in the place of `observation`."""
        if isinstance(observation, dm_env.TimeStep):
            if np.any(observation.first()):
                raise TroupeError("observe got an episode's first TimeStep. That goes to select_action alone.")
            reward, discount = observation.reward, self._numbers("discount", observation.discount)
            last = self._flags("step_type", observation.last())
        elif terminated is None or truncated is None:
            raise TroupeError(
                "observe takes (observation, reward, terminated, truncated), or one dm_env TimeStep. "
                "A single `done` does not say whether to bootstrap."
            )
        else:
            ended = self._flags("terminated", terminated)
            discount, last = (~ended).astype(np.float32), ended | self._flags("truncated", truncated)
        info = self._checked_info(info)
        following = self._own_part(observation.observation if isinstance(observation, dm_env.TimeStep) else observation)
        if self.is_batched and "final_obs" in info:
            for row in np.flatnonzero(last):
                final = flatten(self._spaces, self._read(self._one, info["final_obs"][row]))
                for part, value in zip(flatten(self._spaces, following), final, strict=True):
                    part[row] = value
        step_type = np.where(last, dm_env.StepType.LAST, dm_env.StepType.MID).astype(np.int8)
        following = self._with_masks(following, info, last, excused=last & (discount == 0))
        return dm_env.TimeStep(step_type, self._numbers("reward", reward), discount, following)

    def named_info(self, info: Info | None, last: np.ndarray) -> dict[str, np.ndarray]:
        """The step's value of each key that the run names."""
        if not self._info_keys:
            return {}
        if info is None:
            raise TroupeError(
                f"{self._user} carries info['{self._info_keys[0]}'] to the loss. Give observe the info too."
            )
        try:
            rows = [self._info.read(row, own, last[row]) for row, own in enumerate(self.by_row(info, last))]
        except BadInfoError as error:
            raise TroupeError(f"{self._user} cannot use this step: {error}.") from None
        return by_key(self._info_keys, np.array(rows))

    def _own_part(self, raw: Any) -> Nest:
        seen = self._read(self._all, raw)
        return seen if self.is_batched else map_spaces(lambda _, part: np.asarray(part)[None], self._spaces, seen)

    def _checked_info(self, info: Any) -> Info:
        if info is not None and not isinstance(info, Mapping):
            raise TroupeError(f"{self._user} takes a dict as info, not {info!r:.60}. A mask goes under '{MASK}'.")
        return info or {}

    def by_row(self, info: Info, last: np.ndarray) -> list[Info]:
        """Where a vector environment has already reset, the info of the step itself is under `final_info`."""
        if not self.is_batched:
            return [info]
        rows = [row_of(info, row) for row in range(self.count)]
        return [
            own.get("final_info", {}) if ended and "final_obs" in own else own
            for own, ended in zip(rows, last, strict=True)
        ]

    def _with_masks(self, observation: Nest, info: Info, last: np.ndarray, excused: np.ndarray) -> Nest:
        if self._mask is None:
            if self._expects_no_mask and MASK in info:
                raise TroupeError(
                    f"{self._user} got an action mask in info, but was made for an environment or dataset that gave "
                    "none, and would take forbidden actions. Train where every reset gives the mask. To allow every "
                    "action, leave the mask out of info, or set action_masks='ignore'."
                )
            return observation
        masks = [self._read_mask(*each) for each in zip(self.by_row(info, last), last, excused, strict=True)]
        return self.spec.with_mask(
            observation, map_spaces(lambda _, *rows: np.array(rows), self.spec.observation[MASK], *masks)
        )

    def _read_mask(self, info: Info, has_ended: bool, is_excused: bool) -> Nest:
        if (raw := info.get(MASK)) is None:
            if is_excused:
                return allow_all(self.spec)
            cure = (
                f"at a time limit, which is bootstrapped from. Put '{MASK}' in the info of that step too"
                if has_ended
                else "with this observation. Pass the environment's info, as in policy(observation, info) or "
                f"select_action(observation, info) and observe, or {{'{MASK}': env.action_masks()}}"
            )
            raise TroupeError(
                f"{self._user} masks its actions, and got no mask {cure}. To go without masks, train or build with "
                "action_masks='ignore'."
            )
        try:
            assert self._mask
            return self._mask.read(plain_mask(raw))
        except BadObservationError as error:
            which = f"each of the {self.count} rows of the mask" if self.is_batched else "the mask"
            raise TroupeError(f"{self._user} cannot use {which} in info: {error}.") from None

    def _batched(self, space: Space) -> Space:
        return Space.of(space.kind, (*self._shape, *space.shape), space.dtype, space.low, space.high)

    def _read(self, reader: ObservationReader, raw: Any) -> Nest:
        try:
            seen = reader.read(raw)
            for part in flatten(self._spaces, seen):
                if part.dtype.kind == "f" and not np.isfinite(part).all():
                    is_batch = self.is_batched and reader is self._all
                    where = f" for environment {np.argwhere(~np.isfinite(part))[0, 0]}" if is_batch else ""
                    raise BadObservationError(f"it holds NaN or infinity{where}")
        except BadObservationError as error:
            many = f"a batch of {self.count} observations" if self.is_batched else "one observation"
            if (
                isinstance(raw, tuple)
                and len(raw) == 2
                and isinstance(raw[1], dict)
                and not isinstance(self._spaces, tuple)
            ):
                raise TroupeError(
                    f"{self._user} got a pair. reset returns (observation, info): pass the first."
                ) from None
            raise TroupeError(f"{self._user} takes {many} of {describe(self._spaces)}: {error}.") from None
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
    """The length of an observation's leading axis, if its first part has one more than its space."""
    spaces, raw = spec.declared().observation, raw.observation if isinstance(raw, dm_env.TimeStep) else raw
    try:
        if spec.adds_mask and isinstance(raw, Mapping) and MASK in raw:
            raw = spec.without_mask(raw)
        space, shape = flatten(spaces, spaces)[0], np.shape(flatten(spaces, raw)[0])
    except (KeyError, IndexError, TypeError, ValueError):  # reading it says what is wrong
        return None
    return shape[0] if shape[1:] == space.shape and len(shape) > len(space.shape) and shape[0] else None

"""Steps of environments that a user drives: checked, and copied into batches in the agent's form."""

from collections.abc import Mapping
from typing import Any

import dm_env
import numpy as np

from ..runtime.errors import TroupeError
from .observations import BadObservationError, ObservationReader
from .spaces import EnvironmentSpec, Nest, Space, describe, flatten, map_spaces


class StepReader:
    """For `count` environments at a time, or with None for one that has no batch axis. `user` names the caller."""

    def __init__(self, spec: EnvironmentSpec, count: int | None, user: str) -> None:
        self._spec, self._user = spec, user
        self.count, self.is_batched = count or 1, count is not None
        self._shape = () if count is None else (count,)
        self._one = ObservationReader(spec.observation)
        self._all = ObservationReader(map_spaces(self._batched, spec.observation))

    def observation(self, raw: Any, info: Mapping[str, Any] | None = None) -> Nest:
        seen = self._read(self._all, raw.observation if isinstance(raw, dm_env.TimeStep) else raw)
        return seen if self.is_batched else map_spaces(lambda _, part: np.asarray(part)[None], self._spaces, seen)

    def action(self, batch: Nest) -> Nest:
        def raw(space: Space, action: np.ndarray) -> Any:
            action = space.to_raw_action(action)
            if self.is_batched:
                return action
            if space.kind != "Discrete":
                return action[0, ...]
            return int(action[0]) if space.dtype == np.int64 else action[0]  # a dm_env spec insists on its dtype

        return map_spaces(raw, self._spec.action, batch)

    def step(
        self, observation: Any, reward: Any, terminated: Any, truncated: Any, info: Mapping[str, Any] | None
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
        following = self.observation(observation, info)
        if self.is_batched and info and "final_obs" in info:
            for row in np.flatnonzero(last):
                final = flatten(self._spaces, self._read(self._one, info["final_obs"][row]))
                for part, value in zip(flatten(self._spaces, following), final, strict=True):
                    part[row] = value
        step_type = np.where(last, dm_env.StepType.LAST, dm_env.StepType.MID).astype(np.int8)
        return dm_env.TimeStep(step_type, self._numbers("reward", reward), discount, following)

    @property
    def _spaces(self) -> Nest:
        return self._spec.observation

    def _batched(self, space: Space) -> Space:
        return Space.of(space.kind, (*self._shape, *space.shape), space.dtype, space.low, space.high)

    def _read(self, reader: ObservationReader, raw: Any) -> Nest:
        try:
            seen = reader.read(raw)
            if not all(np.isfinite(part).all() for part in flatten(self._spaces, seen) if part.dtype.kind == "f"):
                raise BadObservationError("it holds NaN or infinity")
        except BadObservationError as error:
            many = f"a batch of {self.count} observations" if self.is_batched else "one observation"
            is_pair = isinstance(raw, tuple) and len(raw) == 2 and isinstance(raw[1], dict)
            hint = " reset returns (observation, info): pass the first." if is_pair else ""
            raise TroupeError(f"{self._user} takes {many} of {describe(self._spaces)}: {error}.{hint}") from None
        return seen

    def _numbers(self, name: str, raw: Any) -> np.ndarray:
        values = np.asarray(raw)
        if values.size != self.count or values.dtype.kind not in "biuf" or not np.isfinite(values).all():
            wanted = f"{self.count} finite numbers" if self.is_batched else "one finite number"
            raise TroupeError(f"{self._user} takes {wanted} as {name}, not {raw!r:.60}.")
        return values.astype(np.float32).reshape(self.count)

    def _flags(self, name: str, raw: Any) -> np.ndarray:
        values = np.asarray(raw)
        if values.size != self.count or values.dtype.kind not in "biuf" or ((values != 0) & (values != 1)).any():
            wanted = f"{self.count} truth values" if self.is_batched else "true or false"
            raise TroupeError(f"{self._user} takes {wanted} as {name}, not {raw!r:.60}.")
        return values.astype(bool).reshape(self.count)

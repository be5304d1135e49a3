"""Refuse wrappers that normalise by running statistics, which no checkpoint holds."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium

from ...runtime.errors import TroupeError, warn
from ..specs.spec import EnvironmentSpec
from .wrappers import attributes_of, layers_of, moments_in

NORMALISER = re.compile(r"normali[sz]|standardi[sz]|whiten|cent(er|r)|scal|running", re.IGNORECASE)
_TRANSFORMS = (
    gymnasium.ObservationWrapper,
    gymnasium.RewardWrapper,
    gymnasium.vector.VectorObservationWrapper,
    gymnasium.vector.VectorRewardWrapper,
)


@dataclass
class _Suspect:
    problem: str
    look: Callable[[], str]
    first_seen: str | None = None


class StatisticsWatch:
    """gymnasium's own wrappers say whether they are frozen. Any other is refused once its statistics have moved."""

    def __init__(self, name: str, spec: EnvironmentSpec | None) -> None:
        """`spec` is the run's, if it has one already."""
        self._name, self._is_new, self._steps = name, spec is None, 0
        self._suspects: list[_Suspect] = []

    def add(self, env: Any, read: Callable[[str], Any] | None = None) -> None:
        """If `env` only stands for an instance in another process, `read` gets that one's attributes."""
        for layer in list(layers_of(env))[:-1]:
            is_updating = attributes_of(layer).get("_update_running_mean")
            if is_updating:
                raise TroupeError(self._problem(layer))
            if is_updating is not None or not (paths := _paths_of_moments(layer)):
                continue
            if _normalises(layer, paths):
                look = functools.partial(_look, read or functools.partial(getattr, layer), paths)
                self._suspects.append(_Suspect(self._problem(layer), look))
            elif self._is_new:
                warn(
                    f"{self._name} is wrapped in {type(layer).__name__}, which keeps statistics that no checkpoint "
                    "holds. That is harmless unless observations or rewards depend on them."
                )

    def after_step(self) -> None:
        self._steps += 1
        if self._suspects and self._steps.bit_count() == 1:  # ever more rarely, so that it costs nothing
            for suspect in self._suspects:
                seen = suspect.look()
                if suspect.first_seen not in (None, seen):
                    raise TroupeError(suspect.problem)
                suspect.first_seen = seen

    def _problem(self, layer: Any) -> str:
        names = " ".join([*_class_names(layer), *attributes_of(layer)]).lower()
        cure = (
            "PPO, IMPALA and V-MPO have --normalize-rewards, and every agent --reward-clip"
            if "reward" in names or "return" in names
            else "Every agent has --normalize-observations"
        )
        return (
            f"{self._name} is wrapped in {type(layer).__name__}, whose running statistics no checkpoint holds. Each "
            "copy of the environment starts them afresh, so evaluation, a resumed run and a loaded policy would get "
            "other values than training did. Remove the wrapper, or freeze its statistics where it is made. "
            f"{cure}, which is stored with the run."
        )


def _paths_of_moments(layer: Any) -> list[tuple[str, ...]]:
    """They are attributes of the wrapper, or of an object that it holds."""
    own = attributes_of(layer)
    paths: list[tuple[str, ...]] = [(name,) for name in moments_in(own)]
    for holder, value in own.items():
        paths += [] if hasattr(value, "step") else [(holder, name) for name in moments_in(attributes_of(value))]
    return paths


def _normalises(layer: Any, paths: list[tuple[str, ...]]) -> bool:
    """As opposed to keeping a mean for a log, or the deviation of some noise."""
    has_mean = any(path[-1].endswith("mean") for path in paths)
    is_named_so = any(map(NORMALISER.search, _class_names(layer)))
    return is_named_so or (has_mean and (isinstance(layer, _TRANSFORMS) or len(paths) > 1))


def _look(read: Callable[[str], Any], paths: list[tuple[str, ...]]) -> str:
    values = [functools.reduce(getattr, inner, read(name)) for name, *inner in paths]
    return repr([value.tolist() if hasattr(value, "tolist") else value for value in values])


def _class_names(layer: Any) -> list[str]:
    return [kind.__name__ for kind in type(layer).__mro__]

"""Call an environment's `compute_reward` or `compute_terminated` in the form that it takes."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import jax
import numpy as np

from ...runtime.errors import TroupeError
from ..specs.spaces import Nest

Arguments = tuple[Nest, Nest, Any]


class _UnnamedKeyError(TroupeError):
    """The method needs a key of `info` that the steps do not carry."""


class _Info(dict[str, Any]):
    """The keys that the run names. Asking for another is refused, since a default would stand in for its value."""

    def __init__(self, named: Mapping[str, Any], prefix: str = "") -> None:
        super().__init__(named)
        self._prefix = prefix

    def __missing__(self, key: Any) -> "_Info":
        inner = {name.removeprefix(f"{key}/"): value for name, value in self.items() if name.startswith(f"{key}/")}
        return _Info(inner, f"{self._prefix}{key}/") if inner else self._refuse(key)

    def __bool__(self) -> bool:
        return True

    def __contains__(self, key: Any) -> bool:
        return self[key] is not None

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key]

    def _refuse(self, key: Any) -> NoReturn:
        if not isinstance(key, str):  # it wants a batch of dicts
            raise KeyError(key)
        raise _UnnamedKeyError(
            f"compute_reward or compute_terminated reads info['{key}'], and hindsight has only the keys that the run "
            f"names. Add --info {self._prefix}{key}, or do not read a key that step never gives."
        )


def _as_one(achieved: Nest, desired: Nest, info: Mapping[str, Any]) -> Arguments:
    return achieved, desired, _Info(info)


def _with_array_of_dicts(achieved: Nest, desired: Nest, info: Mapping[str, Any]) -> Arguments:
    """As Stable-Baselines3 calls it."""
    return _batch(achieved), _batch(desired), np.array([_Info(info)], object)


def _with_dict_of_arrays(achieved: Nest, desired: Nest, info: Mapping[str, Any]) -> Arguments:
    return _batch(achieved), _batch(desired), _Info(_batch(info))


def _batch(nest: Nest) -> Nest:
    return jax.tree.map(lambda leaf: (leaf if isinstance(leaf, jax.Array) else np.asarray(leaf))[None], nest)


class GoalMethod:
    """It judges one pair of goals. A method that takes only batches gets a batch of one."""

    def __init__(self, method: Callable[..., Any], name: str) -> None:
        self._method, self._name = method, name
        self._forms = [_as_one, _with_array_of_dicts, _with_dict_of_arrays]

    def __call__(self, achieved: Nest, desired: Nest, info: Mapping[str, Any]) -> Any:
        """The first call finds the form. If none works, the plainest one's error is raised."""
        errors = []
        for form in self._forms:
            try:
                number = self._number(self._method(*form(achieved, desired, info)))
            except (_UnnamedKeyError, NotImplementedError):
                raise
            except Exception as error:
                errors.append(error)
            else:
                self._forms = [form]
                return number
        raise errors[0]

    def _number(self, result: Any) -> Any:
        if isinstance(result, jax.core.Tracer):
            return result.reshape(())
        value = np.asarray(result)
        if value.size != 1 or value.dtype.kind not in "biuf" or not np.isfinite(value):
            raise TroupeError(f"{self._name} gave {result!r:.60} for one pair of goals, not a finite number.")
        return value.item()

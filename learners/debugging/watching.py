"""Follows values that are not finite through an eager call, from the operation that made them to a result.

Many such values are harmless, such as the -inf of a masked logit. So only one that reaches a result is an error.
"""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...networks.jax_internals import current_stack, seeing_operations
from ...runtime.errors import TroupeError
from .eager import is_eager, is_probing
from .places import Places


class NotFiniteError(TroupeError):
    """A loss, gradient, batch or action is not finite. `inputs` has those of the update, if one has failed."""

    inputs: dict[str, Any] | None = None


class _Event(NamedTuple):
    """An array that was not finite, with the operation and the stack that made it, or its name if it was an input."""

    array: jax.Array
    source: str
    stack: Any = None


class _Origin(NamedTuple):
    infinite: _Event | None
    nan: _Event | None
    is_computed: bool  # and not a constant, such as those that libraries keep ready for bad arguments


class _Watcher:
    def __init__(self) -> None:
        self.inputs: dict[str, Any] | None = None
        self.first_nan: _Origin | None = None
        self._places = Places()
        self._origins: dict[int, tuple[jax.Array, _Origin]] = {}  # Holding each array keeps its id from being reused.

    def see(self, operation: str, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        for array in filter(_has_fault, outputs):
            known = [self._origins[id(each)][1] for each in inputs if id(each) in self._origins]
            origin = max(known, key=lambda each: (each.is_computed, each.nan is not None), default=None)
            event, has_nan = _Event(array, f"the result of `{operation}`", current_stack()), np.isnan(array).any()
            only_passes_on = len(inputs) <= 1 and all(map(_has_fault, inputs))  # as a broadcast or a cast does
            if origin is None or not (origin.is_computed or only_passes_on):
                origin = _Origin(None if has_nan else event, event if has_nan else None, not only_passes_on)
            elif has_nan and not origin.nan:
                origin = origin._replace(nan=event)
            self._origins[id(array)] = array, origin
            if origin.nan and origin.is_computed:
                self.first_nan = self.first_nan or origin

    def name(self, inputs: dict[str, Any]) -> None:
        self.inputs = inputs
        for name, array in faults_in(inputs):
            event = _Event(array, f"the input {name}")
            self._origins[id(array)] = array, _Origin(event, None, True)

    def error(self, failure: str, array: jax.Array | None) -> NotFiniteError:
        origin = self.first_nan if array is None else self._origins.get(id(array), (None, None))[1]
        events = [each for each in origin[:2] if each] if origin else []
        openings = ("The first array that was not finite is", "It led to NaN in")
        error = NotFiniteError("\n".join([failure, *map(self._describe, openings, events)]))
        error.inputs = self.inputs
        return error

    def _describe(self, opening: str, event: _Event) -> str:
        values = np.asarray(event.array, np.float32)
        wrong, place = values[~np.isfinite(values)], self._places.of(event.stack)
        count = f"of shape {values.shape}, with {wrong.size:,} of {values.size:,} values" if values.ndim else "which is"
        return f"{opening} {event.source}, {count} {wrong[0]}" + (f", at\n  {place}" if place else ".")


_watcher = contextvars.ContextVar[_Watcher | None]("watcher", default=None)


@contextlib.contextmanager
def watching() -> Iterator[None]:
    """Watches the operations in the block, if the call is eager. The checks below do nothing otherwise."""
    if not is_eager() or is_probing():
        yield
        return
    token = _watcher.set(watcher := _Watcher())
    try:
        with seeing_operations(watcher.see):
            yield
    finally:
        _watcher.reset(token)


def is_watching() -> bool:
    return _active() is not None


def name_inputs(**inputs: Any) -> None:
    """Notes what an update starts from. A later error carries these, and names any that was not finite already."""
    if watcher := _active():
        watcher.name(inputs)


def check_finite(what: str, tree: Any) -> None:
    if (watcher := _active()) and (fault := next(faults_in(tree), None)):
        name, array = fault
        raise watcher.error(f"{what} is not finite" + (f", in {name}." if name else "."), array)


def check_made_no_nan(what: str) -> None:
    """An argmax or a comparison turns NaN into a number that looks sound, so results alone would not show it."""
    if (watcher := _active()) and watcher.first_nan:
        raise watcher.error(f"{what} has computed NaN.", None)


def faults_in(tree: Any) -> Iterator[tuple[str, jax.Array]]:
    return ((name, leaf) for name, leaf in named_leaves(tree).items() if _has_fault(leaf))


def named_leaves(tree: Any) -> dict[str, Any]:
    pairs = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in pairs}


def _active() -> _Watcher | None:
    return None if is_probing() else _watcher.get()


def _has_fault(array: Any) -> bool:
    is_float = isinstance(array, float) or (hasattr(array, "dtype") and jnp.issubdtype(array.dtype, jnp.floating))
    return is_float and not np.isfinite(np.asarray(array)).all()

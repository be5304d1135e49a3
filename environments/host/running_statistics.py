"""Refuses wrappers that normalise by running statistics, which no checkpoint holds."""

import contextlib
from collections.abc import Iterator
from typing import Any

from ...runtime.errors import TroupeError
from ...runtime.imports import deferred
from .wrappers import attributes_of, intercepting, layers_of, moments_in

jax = deferred("jax")  # Workers import this file, and start much sooner without JAX.


@contextlib.contextmanager
def refusing_running_statistics(env: Any, name: str) -> Iterator[bool]:
    """Watches the steps of an environment's wrappers, and yields whether any of them needs that.

    A wrapper declares whether it is frozen by `update_running_mean`, as gymnasium's do. Any other that keeps a mean
    or variance is refused once that has moved, and the wrapper has then changed an observation or a reward.
    """
    layers, is_watching = list(layers_of(env)), False
    with contextlib.ExitStack() as watches:
        for wrapper in layers[:-1]:
            is_updating = wrapper.update_running_mean if "update_running_mean" in dir(wrapper) else None
            if is_updating is True:
                raise _refusal(wrapper, name)
            if is_updating is not False and _moments_of(wrapper):
                watch, (_, inner, *_), is_watching = _Watch(wrapper, name), layers_of(wrapper), True
                watches.enter_context(intercepting(inner, "step", watch.note_input))
                watches.enter_context(intercepting(wrapper, "step", watch.check_output))
        yield is_watching


class _Watch:
    def __init__(self, wrapper: Any, name: str) -> None:
        self._wrapper, self._name, self._steps, self._have_moved = wrapper, name, 0, False

    def note_input(self, step: Any) -> Any:
        self._steps += 1
        if self._steps == 1:
            self._first = _moments_of(self._wrapper)
        elif self._steps.bit_count() == 1:  # ever more rarely, so that a frozen wrapper costs nothing
            self._have_moved |= _moments_of(self._wrapper) != self._first
        self._input = _values_in(step[:4]) if self._have_moved else None  # all but gymnasium's info
        return step

    def check_output(self, step: Any) -> Any:
        if self._have_moved and _values_in(step[:4]) != self._input:
            raise _refusal(self._wrapper, self._name)
        return step


def _moments_of(wrapper: Any) -> list[list[Any]]:
    """Returns the means and variances among the attributes of a wrapper, and of the objects that it holds."""
    own = attributes_of(wrapper)
    holders = [own, *(attributes_of(value) for value in own.values() if not hasattr(value, "step"))]
    return [_values_in(holder[name]) for holder in holders for name in moments_in(holder)]


def _values_in(tree: Any) -> list[Any]:
    return [leaf.tolist() if hasattr(leaf, "tolist") else leaf for leaf in jax.tree.leaves(tree)]


def _refusal(wrapper: Any, name: str) -> TroupeError:
    return TroupeError(
        f"{name} is wrapped in {type(wrapper).__name__}, whose running statistics no checkpoint holds. Each copy of "
        "the environment starts them afresh, so evaluation, a resumed run and a loaded policy would get other values "
        "than training did. Remove the wrapper, or freeze its statistics where it is made. Troupe normalises "
        "by itself (--normalize-observations and --normalize-rewards are the default), and stores that with the run."
    )

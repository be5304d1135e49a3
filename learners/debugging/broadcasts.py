"""Finds a broadcast that crosses the batch with itself, as [B, 1] - [B] does, in a traced loss.

Only arrays of different ranks count. So `x[:, None] - y[None, :]` is the way to ask for all pairs.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from ...networks.jax_internals import operations_in
from .places import Place, Places

Shape = tuple[int, ...]


class Crossing(NamedTuple):
    place: Place
    shapes: tuple[Shape, Shape]

    def __str__(self) -> str:
        one, other = self.shapes
        return (
            f"broadcasts {one} with {other} to {np.broadcast_shapes(one, other)}, which pairs every row of the batch "
            f"with every other, at\n  {self.place}\nGive both the same shape, as with x[:, 0]. If you do want all "
            "pairs, give both the same rank, as in x[:, None] - y[None, :]."
        )


def find_crossing(loss_on_rows: Callable[[int], Any], rows: int) -> Crossing | None:
    """`loss_on_rows(n)` computes the loss on a batch of n rows.

    Another axis may have the batch's size by chance, as a critic's atoms may. A batch of one more row tells them apart.
    """
    if not (found := list(_crossings(loss_on_rows, rows))):
        return None
    try:
        confirmed = {each.place for each in _crossings(loss_on_rows, rows + 1)}
    except (TypeError, ValueError, AssertionError):  # The loss takes only batches of its own size.
        return found[0]
    return next((each for each in found if each.place in confirmed), None)


def _crossings(loss_on_rows: Callable[[int], Any], rows: int) -> Iterator[Crossing]:
    places = Places()
    with jax.disable_jit(False):
        program = jax.make_jaxpr(lambda: loss_on_rows(rows))()
    widened: dict[int, Any] = {}  # the operations that have added axes, by their results
    for operation in operations_in(program.jaxpr):
        stack = operation.source_info.traceback
        if operation.primitive.name == "broadcast_in_dim":
            widened[id(operation.outvars[0])] = operation
            continue
        # A call of jax.numpy becomes several operations with one stack. Its own broadcasts are not the user's.
        inputs = [
            source.invars[0] if (source := widened.get(id(each))) and source.source_info.traceback is stack else each
            for each in operation.invars
        ]
        results = [getattr(each.aval, "shape", ()) for each in operation.outvars]
        for shapes in itertools.combinations((getattr(each.aval, "shape", ()) for each in inputs), 2):
            is_crossed = any(_crosses(*shapes, result, rows) for result in results[:1])
            if is_crossed and (place := places.of(stack)) and place.is_users:
                yield Crossing(place, shapes)


def _crosses(one: Shape, other: Shape, result: Shape, rows: int) -> bool:
    if len(one) == len(other) or max(len(one), len(other)) != len(result):
        return False
    pairs = list(itertools.zip_longest(one[::-1], other[::-1], fillvalue=1))
    if any({a, b} - {1} != {size} - {1} for (a, b), size in zip(pairs, result[::-1], strict=True)):
        return False  # The operation is no broadcast of these two.
    stretched = {a for a, b in pairs if b == 1} & {b for a, b in pairs if a == 1}
    return any(size > 1 and size % rows == 0 for size in stretched)

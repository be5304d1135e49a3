"""Translates the primitives that only arrange, pick or repeat values."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .graph import Graph, Operand, Rule, Tensor, Value, unsupported


def _broadcast(graph: Graph, result: Any, x: Value, *, broadcast_dimensions: Sequence[int]) -> Operand:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    aligned = tuple(sizes.get(axis, 1) for axis in range(len(result.shape)))
    reshaped = graph.reshape(x, aligned)
    return reshaped if aligned == result.shape else graph.op("Expand", reshaped, graph.sizes(result.shape))


def _iota(graph: Graph, result: Any, *, dimension: int) -> Operand:
    length = result.shape[dimension]
    counted = graph.op("Range", np.array(0, np.int64), graph.reshape(graph.sizes([length]), ()), np.array(1, np.int64))
    counts = Tensor(str(graph.cast(counted, result.dtype)), (length,), result.dtype)
    return _broadcast(graph, result, counts, broadcast_dimensions=[dimension])


def _concatenate(graph: Graph, _: Any, *parts: Value, dimension: int) -> Operand:
    filled = [part for part in parts if part.shape[dimension] != 0] or parts[:1]
    return filled[0] if len(filled) == 1 else graph.op("Concat", *filled, axis=dimension)


def _slice(graph: Graph, result: Any, x: Value, *, start_indices: Any, limit_indices: Any, strides: Any) -> Operand:
    axes = [axis for axis, size in enumerate(x.shape) if size != result.shape[axis]]
    bounds = (start_indices, limit_indices, range(len(x.shape)), strides or [1] * len(x.shape))
    return graph.op("Slice", x, *(graph.sizes([each[axis] for axis in axes]) for each in bounds)) if axes else x


def _dynamic_slice(x: jax.Array, *starts: jax.Array, slice_sizes: Sequence[Any]) -> jax.Array:
    for axis, (start, size) in enumerate(zip(starts, slice_sizes, strict=True)):
        if size != x.shape[axis]:
            x = jnp.take(x, jnp.clip(start, 0, x.shape[axis] - size) + jnp.arange(size), axis, mode="clip")
    return x


def _split(x: jax.Array, *, sizes: Sequence[int], axis: int) -> list[jax.Array]:
    return [lax.slice_in_dim(x, *ends, axis=axis) for ends in itertools.pairwise([0, *itertools.accumulate(sizes)])]


def _reverse(graph: Graph, _: Any, x: Value, *, dimensions: Sequence[int]) -> Operand:
    backwards, before_first = (graph.sizes([value] * len(dimensions)) for value in (-1, -(2**62)))
    return graph.op("Slice", x, backwards, before_first, graph.sizes(dimensions), backwards)


def _pad(graph: Graph, _: Any, x: Value, value: Value, *, padding_config: Sequence[tuple[int, int, int]]) -> Operand:
    before, after, between = zip(*padding_config, strict=True)
    if any(between):
        raise unsupported("padding between elements")
    return graph.op("Pad", x, graph.sizes([*before, *after]), value)


def _coordinates(
    indices: jax.Array, source: Sequence[Any], shape: Sequence[Any], numbers: lax.GatherDimensionNumbers
) -> tuple[jax.Array, jax.Array]:
    """Returns for each element of a gather's result its place in the source, and whether its index was in range."""
    unsliced = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    offsets = dict(zip([axis for axis in range(len(source)) if axis not in unsliced], numbers.offset_dims, strict=True))
    index_axes = [axis for axis in range(len(shape)) if axis not in numbers.offset_dims]
    batches = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    counted_along = offsets | {axis: index_axes[own] for axis, own in batches}
    places = [
        lax.broadcasted_iota(np.int32, shape, counted_along[axis]) if axis in counted_along else jnp.zeros(shape, int)
        for axis in range(len(source))
    ]
    in_range = jnp.ones(shape, bool)
    for column, axis in enumerate(numbers.start_index_map):
        start = lax.broadcast_in_dim(indices[..., column].astype(np.int32), shape, index_axes)
        kept = jnp.clip(start, 0, source[axis] - (shape[offsets[axis]] if axis in offsets else 1))
        places[axis], in_range = places[axis] + kept, in_range & (kept == start)
    return jnp.stack(places, axis=-1), in_range


def _gather(
    graph: Graph, result: Any, x: Value, indices: Value, *, dimension_numbers: Any, mode: Any, fill_value: Any
) -> Operand:
    places, in_range = graph.call(lambda at: _coordinates(at, x.shape, result.shape, dimension_numbers), indices)
    picked = Tensor(graph.op("GatherND", x, graph.cast(places, np.int64)), result.shape, result.dtype)
    if mode != lax.GatherScatterMode.FILL_OR_DROP:
        return picked
    return graph.call(jnp.where, in_range, picked, np.array(fill_value, result.dtype))[0]


def _scatter_add(
    graph: Graph, _: Any, x: Value, indices: Value, updates: Value, *, dimension_numbers: Any, mode: Any
) -> Operand:
    numbers = lax.GatherDimensionNumbers(*dimension_numbers)  # the same five, under other names
    places, in_range = graph.call(lambda at: _coordinates(at, x.shape, updates.shape, numbers), indices)
    if mode != lax.GatherScatterMode.CLIP:
        (updates,) = graph.call(jnp.where, in_range, updates, np.zeros((), updates.dtype))
    return graph.op("ScatterND", x, graph.cast(places, np.int64), updates, reduction="add")


def _choose_branch(graph: Graph, _: Any, which: Value, *operands: Value, branches: Any) -> list[Value]:
    """Under `vmap`, a choice that depends on the observation has become a `select_n`."""
    if isinstance(which, Tensor):
        raise unsupported("JAX's `cond`")
    return graph.inline(branches[int(which)], operands)


FORMULAS: dict[str, Callable[..., Any]] = {
    "stack": lambda *parts, axis: lax.concatenate([lax.expand_dims(part, [axis]) for part in parts], axis),
    "unstack": lambda x, *, axis: [lax.index_in_dim(x, index, axis, False) for index in range(x.shape[axis])],
    "dynamic_slice": _dynamic_slice,
    "split": _split,
}
RULES: dict[str, Rule] = {
    "broadcast_in_dim": _broadcast,
    "iota": _iota,
    "reshape": lambda graph, out, x, *, dimensions: graph.reshape(graph.transpose(x, dimensions or ()), out.shape),
    "squeeze": lambda graph, result, x: graph.reshape(x, result.shape),
    "transpose": lambda graph, _, x, *, permutation: graph.transpose(x, permutation),
    "tile": lambda graph, _, x, *, reps: graph.op("Tile", x, graph.sizes(reps)),
    "concatenate": _concatenate,
    "slice": _slice,
    "rev": _reverse,
    "pad": _pad,
    "gather": _gather,
    "scatter-add": _scatter_add,
    "cond": _choose_branch,
}

"""Says how each of JAX's primitives is written in ONNX: by a rule that adds nodes, or by a formula in JAX."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .graph import Graph, Operand, Rule, Tensor, Value, unsupported

_SAME_IN_ONNX = {name.lower(): name for name in ("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Sign", "Max", "Min")}
_SAME_IN_ONNX |= {name.lower(): name for name in ("Exp", "Log", "Sqrt", "Tanh", "Erf", "Floor", "Ceil", "Pow")}
_SAME_IN_ONNX |= {name.lower(): name for name in ("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Atanh")}
_SAME_IN_ONNX |= {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}
_SAME_IN_ONNX |= {"logistic": "Sigmoid", "copy": "Identity", "stop_gradient": "Identity"}
_REDUCTIONS = {f"reduce_{kind.lower()}": f"Reduce{kind}" for kind in ("Sum", "Prod", "Max", "Min")}
_REDUCTIONS |= {"reduce_or": "ReduceMax", "reduce_and": "ReduceMin", "argmax": "ArgMax", "argmin": "ArgMin"}
Sizes = Sequence[Any]


def _same(kind: str, graph: Graph, result: Any, *operands: Value) -> Operand:
    return graph.op(kind, *operands)


def _logical(kind: str, graph: Graph, result: Any, *operands: Value) -> Operand:
    return graph.op(kind if result.dtype == bool else f"Bitwise{kind}", *operands)


def _reduce(kind: str, graph: Graph, result: Any, x: Value, *, axes: Sizes) -> Operand:
    numbers = graph.cast(x, np.int32) if x.dtype == bool else x
    if kind.startswith("Arg"):
        return graph.cast(graph.op(kind, numbers, axis=axes[0], keepdims=0), result.dtype)
    reduced = graph.op(kind, numbers, graph.sizes(axes), keepdims=0, noop_with_empty_axes=1)
    return graph.cast(reduced, bool) if x.dtype == bool else reduced


def _select(graph: Graph, result: Any, which: Value, *cases: Value) -> Operand:
    if which.dtype != bool:
        return graph.call(_pick_case, which, *cases)[0]
    if result.dtype == bool:  # onnxruntime has no `Where` for these
        return graph.call(lambda which, no, yes: (which & yes) | (~which & no), which, *cases)[0]
    return graph.op("Where", which, cases[1], cases[0])


def _pick_case(which: Any, picked: Any, *others: Any) -> Any:
    for index, case in enumerate(others, start=1):
        picked = lax.select(which == index, case, picked)
    return picked


def _choose_branch(graph: Graph, _: Any, which: Value, *operands: Value, branches: Any) -> list[Value]:
    """Inlines the chosen branch. `vmap` has turned any choice that depends on the observation into a `select_n`."""
    if isinstance(which, Tensor):
        raise unsupported("JAX's `cond`")
    return graph.inline(branches[int(which)], operands)


def _round(graph: Graph, _: Any, x: Value, *, rounding_method: lax.RoundingMethod) -> Operand:
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return graph.op("Round", x)
    return graph.call(lambda x: lax.sign(x) * lax.floor(lax.abs(x) + 0.5), x)[0]


def _dot(graph: Graph, result: Any, left: Value, right: Value, *, dimension_numbers: Any) -> Operand:
    def as_matrices(x: Value, summed: Sizes, shared: Sizes, summed_last: bool) -> Operand:
        free = [axis for axis in range(len(x.shape)) if axis not in (*summed, *shared)]
        rows, columns = (free, summed) if summed_last else (summed, free)
        shape = [math.prod(x.shape[axis] for axis in axes) for axes in ([shared] if shared else []) + [rows, columns]]
        return graph.call(lambda x: x.astype(result.dtype).transpose(*shared, *rows, *columns).reshape(shape), x)[0]

    (left_summed, right_summed), (left_shared, right_shared) = dimension_numbers
    matrices = as_matrices(left, left_summed, left_shared, True), as_matrices(right, right_summed, right_shared, False)
    return graph.reshape(graph.op("MatMul", *matrices), result.shape)


def _convolve(graph: Graph, _: Any, x: Value, kernel: Value, *, dimension_numbers: Any, **options: Any) -> Operand:
    if set(options["lhs_dilation"]) != {1} or options["batch_group_count"] != 1:
        raise unsupported("a transposed convolution")
    convolved = graph.op(
        "Conv",
        graph.transpose(x, dimension_numbers.lhs_spec),
        graph.call(lambda kernel: kernel.transpose(dimension_numbers.rhs_spec), kernel)[0],
        strides=options["window_strides"],
        dilations=options["rhs_dilation"],
        pads=[int(amount) for side in zip(*options["padding"], strict=True) for amount in side],
        group=options["feature_group_count"],
    )
    return graph.transpose(convolved, np.argsort(dimension_numbers.out_spec))


def _pool(kind: str, fill: float, graph: Graph, result: Any, x: Value, *, padding: Sizes, **options: Sizes) -> Operand:
    if {*options["base_dilation"], *options["window_dilation"]} != {1}:
        raise unsupported("dilated pooling")
    sizes, strides, axes = options["window_dimensions"], options["window_strides"], range(len(x.shape))
    pooled = [axis for axis in axes if (sizes[axis], strides[axis]) != (1, 1)] or [axes[-1]]
    order = [*(axis for axis in axes if axis not in pooled), *pooled]

    def as_planes(x: Any) -> Any:
        x = lax.pad(x, np.array(fill, x.dtype), [(low, high, 0) for low, high in padding])
        return x.transpose(order).reshape(-1, 1, *(x.shape[axis] for axis in pooled))

    window, steps = [sizes[axis] for axis in pooled], [strides[axis] for axis in pooled]
    planes = graph.op(kind, graph.call(as_planes, x)[0], kernel_shape=window, strides=steps)
    if kind == "AveragePool":
        planes = graph.op("Mul", planes, np.array(math.prod(window), result.dtype))
    return graph.transpose(graph.reshape(planes, [result.shape[axis] for axis in order]), np.argsort(order))


def _broadcast(graph: Graph, result: Any, x: Value, *, broadcast_dimensions: Sizes) -> Operand:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    aligned = tuple(sizes.get(axis, 1) for axis in range(len(result.shape)))
    reshaped = graph.reshape(x, aligned)
    return reshaped if aligned == result.shape else graph.op("Expand", reshaped, graph.sizes(result.shape))


def _iota(*, shape: Sizes, dtype: Any, dimension: int) -> jax.Array:
    counts = lax.cumsum(jnp.ones(shape[dimension], np.int32)) - 1
    return lax.broadcast_in_dim(counts.astype(dtype), shape, [dimension])


def _concatenate(graph: Graph, _: Any, *parts: Value, dimension: int) -> Operand:
    filled = [part for part in parts if part.shape[dimension] != 0] or parts[:1]
    return filled[0] if len(filled) == 1 else graph.op("Concat", *filled, axis=dimension)


def _slice(graph: Graph, result: Any, x: Value, *, start_indices: Any, limit_indices: Any, strides: Any) -> Operand:
    axes = [axis for axis, size in enumerate(x.shape) if size != result.shape[axis]]
    bounds = (start_indices, limit_indices, range(len(x.shape)), strides or [1] * len(x.shape))
    return graph.op("Slice", x, *(graph.sizes([each[axis] for axis in axes]) for each in bounds)) if axes else x


def _dynamic_slice(x: jax.Array, *starts: jax.Array, slice_sizes: Sizes) -> jax.Array:
    for axis, (start, size) in enumerate(zip(starts, slice_sizes, strict=True)):
        if size != x.shape[axis]:
            x = jnp.take(x, jnp.clip(start, 0, x.shape[axis] - size) + jnp.arange(size), axis, mode="clip")
    return x


def _split(x: jax.Array, *, sizes: Sequence[int], axis: int) -> list[jax.Array]:
    return [lax.slice_in_dim(x, *ends, axis=axis) for ends in itertools.pairwise([0, *itertools.accumulate(sizes)])]


def _reverse(graph: Graph, _: Any, x: Value, *, dimensions: Sizes) -> Operand:
    backwards, before_first = (graph.sizes([value] * len(dimensions)) for value in (-1, -(2**62)))
    return graph.op("Slice", x, backwards, before_first, graph.sizes(dimensions), backwards)


def _pad(graph: Graph, _: Any, x: Value, value: Value, *, padding_config: Sequence[tuple[int, int, int]]) -> Operand:
    before, after, between = zip(*padding_config, strict=True)
    if any(between):
        raise unsupported("padding between elements")
    return graph.op("Pad", x, graph.sizes([*before, *after]), value)


def _coordinates(indices: jax.Array, source: Sizes, shape: Sizes, numbers: Any) -> tuple[jax.Array, jax.Array]:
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


def _gather(graph: Graph, result: Any, x: Value, indices: Value, *, dimension_numbers: Any, **options: Any) -> Operand:
    places, in_range = graph.call(lambda at: _coordinates(at, x.shape, result.shape, dimension_numbers), indices)
    picked = Tensor(graph.op("GatherND", x, graph.cast(places, np.int64)), result.shape, result.dtype)
    if options["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return picked
    return graph.call(jnp.where, in_range, picked, np.array(options["fill_value"], result.dtype))[0]


def _scatter_add(graph: Graph, _: Any, x: Value, indices: Value, updates: Value, **options: Any) -> Operand:
    numbers = lax.GatherDimensionNumbers(*options["dimension_numbers"])  # the same five, under other names
    places, in_range = graph.call(lambda at: _coordinates(at, x.shape, updates.shape, numbers), indices)
    if options["mode"] != lax.GatherScatterMode.CLIP:
        (updates,) = graph.call(jnp.where, in_range, updates, np.zeros((), updates.dtype))
    return graph.op("ScatterND", x, graph.cast(places, np.int64), updates, reduction="add")


FORMULAS: dict[str, Callable[..., Any]] = {
    "ne": lambda x, y: ~(x == y),
    "square": lambda x: x * x,
    "rsqrt": lambda x: 1 / lax.sqrt(x),
    "log1p": lambda x: lax.log(1 + x),
    "expm1": lambda x: lax.exp(x) - 1,
    "erfc": lambda x: 1 - lax.erf(x),
    "is_finite": lambda x: lax.abs(x) < np.inf,
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "iota": _iota,
    "stack": lambda *parts, axis: lax.concatenate([lax.expand_dims(part, [axis]) for part in parts], axis),
    "unstack": lambda x, *, axis: [lax.index_in_dim(x, index, axis, False) for index in range(x.shape[axis])],
    "dynamic_slice": _dynamic_slice,
    "split": _split,
}
RULES: dict[str, Rule] = {
    **{name: functools.partial(_same, kind) for name, kind in _SAME_IN_ONNX.items()},
    **{name: functools.partial(_reduce, kind) for name, kind in _REDUCTIONS.items()},
    **{kind.lower(): functools.partial(_logical, kind) for kind in ("And", "Or", "Xor", "Not")},
    "convert_element_type": lambda graph, result, x: graph.cast(x, result.dtype),
    "integer_pow": lambda graph, result, x, *, y: graph.op("Pow", x, np.array(y, result.dtype)),
    "rem": lambda graph, _, x, y: graph.op("Mod", x, y, fmod=1),
    "cumsum": lambda graph, _, x, *, axis, reverse: graph.op("CumSum", x, np.array(axis), reverse=int(reverse)),
    "round": _round,
    "select_n": _select,
    "cond": _choose_branch,
    "dot_general": _dot,
    "conv_general_dilated": _convolve,
    "reduce_window_max": functools.partial(_pool, "MaxPool", -np.inf),
    "reduce_window_sum": functools.partial(_pool, "AveragePool", 0.0),
    "broadcast_in_dim": _broadcast,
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
}

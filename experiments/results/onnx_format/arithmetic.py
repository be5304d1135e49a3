"""Translates the primitives that compute: element by element, along axes, and over windows."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from .graph import Graph, Operand, Rule, Value, unsupported

_SAME_IN_ONNX = {name.lower(): name for name in ("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Sign", "Max", "Min")}
_SAME_IN_ONNX |= {name.lower(): name for name in ("Exp", "Log", "Sqrt", "Tanh", "Erf", "Floor", "Ceil", "Pow")}
_SAME_IN_ONNX |= {name.lower(): name for name in ("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Atanh")}
_SAME_IN_ONNX |= {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}
_SAME_IN_ONNX |= {"logistic": "Sigmoid", "copy": "Identity", "stop_gradient": "Identity"}
FORMULAS: dict[str, Callable[..., Any]] = {
    "ne": lambda x, y: ~(x == y),
    "square": lambda x: x * x,
    "rsqrt": lambda x: 1 / lax.sqrt(x),
    "log1p": lambda x: lax.log(1 + x),
    "expm1": lambda x: lax.exp(x) - 1,
    "erfc": lambda x: 1 - lax.erf(x),
    "is_finite": lambda x: lax.abs(x) < np.inf,
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
}


def _same(kind: str) -> Rule:
    return lambda graph, _, *operands: graph.op(kind, *operands)


def _logical(kind: str) -> Rule:
    return lambda graph, result, *operands: graph.op(kind if result.dtype == bool else f"Bitwise{kind}", *operands)


def _reduction(kind: str) -> Rule:
    def rule(graph: Graph, result: Any, x: Value, *, axes: Sequence[int]) -> Operand:
        numbers = graph.cast(x, np.int32) if x.dtype == bool else x
        if kind.startswith("Arg"):
            return graph.cast(graph.op(kind, numbers, axis=axes[0], keepdims=0), result.dtype)
        reduced = graph.op(kind, numbers, graph.sizes(axes), keepdims=0, noop_with_empty_axes=1)
        return graph.cast(reduced, bool) if x.dtype == bool else reduced

    return rule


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


def _round(graph: Graph, _: Any, x: Value, *, rounding_method: lax.RoundingMethod) -> Operand:
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return graph.op("Round", x)
    return graph.call(lambda x: lax.sign(x) * lax.floor(lax.abs(x) + 0.5), x)[0]


def _dot(graph: Graph, result: Any, left: Value, right: Value, *, dimension_numbers: Any) -> Operand:
    def as_matrices(x: Value, summed: Sequence[int], shared: Sequence[int], summed_last: bool) -> Operand:
        free = [axis for axis in range(len(x.shape)) if axis not in (*summed, *shared)]
        rows, columns = (free, summed) if summed_last else (summed, free)
        shape = [math.prod(x.shape[axis] for axis in axes) for axes in ([shared] if shared else []) + [rows, columns]]
        return graph.call(lambda x: x.astype(result.dtype).transpose(*shared, *rows, *columns).reshape(shape), x)[0]

    (left_summed, right_summed), (left_shared, right_shared) = dimension_numbers
    matrices = as_matrices(left, left_summed, left_shared, True), as_matrices(right, right_summed, right_shared, False)
    return graph.reshape(graph.op("MatMul", *matrices), result.shape)


def _convolution(
    graph: Graph,
    _: Any,
    x: Value,
    kernel: Value,
    *,
    dimension_numbers: Any,
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int],
    rhs_dilation: Sequence[int],
    feature_group_count: int,
    batch_group_count: int,
) -> Operand:
    if set(lhs_dilation) != {1} or batch_group_count != 1:
        raise unsupported("a transposed convolution")
    convolved = graph.op(
        "Conv",
        graph.transpose(x, dimension_numbers.lhs_spec),
        graph.call(lambda kernel: kernel.transpose(dimension_numbers.rhs_spec), kernel)[0],
        strides=window_strides,
        dilations=rhs_dilation,
        pads=[int(amount) for side in zip(*padding, strict=True) for amount in side],
        group=feature_group_count,
    )
    return graph.transpose(convolved, np.argsort(dimension_numbers.out_spec))


def _pooling(kind: str, padding_value: float) -> Rule:
    def rule(
        graph: Graph,
        result: Any,
        x: Value,
        *,
        window_dimensions: Sequence[int],
        window_strides: Sequence[int],
        padding: Sequence[tuple[int, int]],
        base_dilation: Sequence[int],
        window_dilation: Sequence[int],
    ) -> Operand:
        if {*base_dilation, *window_dilation} != {1}:
            raise unsupported("dilated pooling")
        strides, axes = window_strides, range(len(x.shape))
        pooled = [axis for axis in axes if (window_dimensions[axis], strides[axis]) != (1, 1)] or [axes[-1]]
        order = [*(axis for axis in axes if axis not in pooled), *pooled]

        def as_planes(x: Any) -> Any:
            x = lax.pad(x, np.array(padding_value, x.dtype), [(low, high, 0) for low, high in padding])
            return x.transpose(order).reshape(-1, 1, *(x.shape[axis] for axis in pooled))

        window, steps = ([sizes[axis] for axis in pooled] for sizes in (window_dimensions, strides))
        planes = graph.op(kind, graph.call(as_planes, x)[0], kernel_shape=window, strides=steps)
        if kind == "AveragePool":
            planes = graph.op("Mul", planes, np.array(math.prod(window), result.dtype))
        return graph.transpose(graph.reshape(planes, [result.shape[axis] for axis in order]), np.argsort(order))

    return rule


RULES: dict[str, Rule] = {
    **{name: _same(kind) for name, kind in _SAME_IN_ONNX.items()},
    **{kind.lower(): _logical(kind) for kind in ("And", "Or", "Xor", "Not")},
    **{f"reduce_{kind.lower()}": _reduction(f"Reduce{kind}") for kind in ("Sum", "Prod", "Max", "Min")},
    "reduce_or": _reduction("ReduceMax"),
    "reduce_and": _reduction("ReduceMin"),
    "argmax": _reduction("ArgMax"),
    "argmin": _reduction("ArgMin"),
    "convert_element_type": lambda graph, result, x: graph.cast(x, result.dtype),
    "integer_pow": lambda graph, result, x, *, y: graph.op("Pow", x, np.array(y, result.dtype)),
    "rem": lambda graph, _, x, y: graph.op("Mod", x, y, fmod=1),
    "cumsum": lambda graph, _, x, *, axis, reverse: graph.op("CumSum", x, np.array(axis), reverse=int(reverse)),
    "round": _round,
    "select_n": _select,
    "dot_general": _dot,
    "conv_general_dilated": _convolution,
    "reduce_window_max": _pooling("MaxPool", -np.inf),
    "reduce_window_sum": _pooling("AveragePool", 0.0),
}

"""Computes a torso's products in bfloat16.

A torso only marks its products, and JAX passes the mark on to their derivatives. The finished program is then
rewritten. So one rule serves every library's layers, forward and backward.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from .jax_internals import call_rewritten
from .linear import READS_TRANSPOSED

Result = TypeVar("Result")
_MARK = (lax.Precision.DEFAULT,) * 2  # It asks for the fastest product. An unmarked one has no precision at all.
_LEAST_SIDES = (32, 128, 128)  # of a product that gains on a CPU, sorted. A smaller one is left in float32.
_CPU_INFO = Path("/proc/cpuinfo")


@functools.cache
def cpu_has_bfloat16() -> bool:
    return _CPU_INFO.exists() and "avx512_bf16" in _CPU_INFO.read_text()


def marking_products(is_wanted: bool) -> contextlib.AbstractContextManager[Any]:
    """Marks the products and convolutions inside the block, unless the user has chosen a precision for JAX."""
    if is_wanted and not _user_has_chosen():
        return jax.default_matmul_precision("bfloat16")
    return contextlib.nullcontext()


def call_with_bfloat16_products(function: Callable[[], Result], on_cpu: bool) -> Result:
    """Returns `function()`, with the factors of its marked products rounded. Results stay float32.

    On a CPU that holds only for large products, and only if it has the instructions.
    """
    if _user_has_chosen() or (on_cpu and not cpu_has_bfloat16()):
        return function()
    return call_rewritten(function, _on_cpu if on_cpu else _on_accelerator)


def _user_has_chosen() -> bool:
    return jax.config.values["jax_default_matmul_precision"] is not None


def _is_marked(inputs: list[Any], params: dict[str, Any]) -> bool:
    types = (*(each.dtype for each in inputs), params["preferred_element_type"] or jnp.float32)
    return params["precision"] == _MARK and all(each == jnp.float32 for each in types)


def _on_accelerator(primitive: Any, inputs: list[Any], params: dict[str, Any]) -> Callable[..., jax.Array] | None:
    if primitive not in (lax.dot_general_p, lax.conv_general_dilated_p) or not _is_marked(inputs, params):
        return None
    params = params | {"preferred_element_type": None, "precision": None}
    return lambda *factors: primitive.bind(*(each.astype(jnp.bfloat16) for each in factors), **params).astype("float32")


def _on_cpu(primitive: Any, inputs: list[Any], params: dict[str, Any]) -> Callable[..., jax.Array] | None:
    if primitive is not lax.dot_general_p or not _is_marked(inputs, params):
        return None
    left, right = (_Factor.of(*each) for each in zip(inputs, *params["dimension_numbers"], strict=True))
    sides = sorted(map(math.prod, (left.sizes(left.free), right.sizes(right.free), left.sizes(left.summed))))
    if any(side < least for side, least in zip(sides, _LEAST_SIDES, strict=True)):
        return None

    def product(one: jax.Array, other: jax.Array) -> jax.Array:
        # The second form is a gradient of weights, which JAX is about to transpose. The two transposes cancel.
        result = _multiply(left, one, right, other) if left.is_summed_last else _multiply(right, other, left, one).mT
        return result.reshape(*left.sizes(left.batch), *left.sizes(left.free), *right.sizes(right.free))

    return product


class _Factor(NamedTuple):
    """Says what a product does with each axis of one of its factors."""

    shape: tuple[int, ...]
    batch: Sequence[int]
    free: Sequence[int]
    summed: Sequence[int]

    @classmethod
    def of(cls, array: Any, summed: Sequence[int], batch: Sequence[int]) -> "_Factor":
        return cls(array.shape, batch, [axis for axis in range(array.ndim) if axis not in (*summed, *batch)], summed)

    @property
    def is_summed_last(self) -> bool:
        return len(self.shape) - 1 in self.summed

    def sizes(self, axes: Sequence[int]) -> list[int]:
        return [self.shape[axis] for axis in axes]

    def as_matrices(self, array: jax.Array, is_summed_last: bool) -> jax.Array:
        """Returns it rounded, as [*batch, free, summed] or [*batch, summed, free]."""
        rows, columns = (self.free, self.summed) if is_summed_last else (self.summed, self.free)
        shape, order = (*self.sizes(self.batch), math.prod(self.sizes(rows)), -1), [*self.batch, *rows, *columns]
        array = _rounded(array)
        if order != sorted(order):  # Flat, it has to be moved in memory, and cannot just be given another layout.
            array = lax.optimization_barrier(array.transpose(order).ravel())
        return lax.optimization_barrier(array.reshape(shape))


def _multiply(left: _Factor, one: jax.Array, right: _Factor, other: jax.Array) -> jax.Array:
    """The barriers keep XLA from folding other layouts into the product, for which it may have no bfloat16 kernel."""
    are_summed_last = (left.is_summed_last or not READS_TRANSPOSED, right.is_summed_last)
    one, other = map(_Factor.as_matrices, (left, right), (one, other), are_summed_last)
    batch, rows = list(range(len(left.batch))), math.prod(left.sizes(left.free))
    if not READS_TRANSPOSED and rows == math.prod(right.sizes(right.free)):
        # For a square result, those versions choose a kernel that takes half as long again.
        one = lax.optimization_barrier(jnp.concatenate([one, one[..., :1, :]], axis=-2))
    of_one, of_other = ([len(batch) + is_last] for is_last in are_summed_last)
    result = lax.dot_general(one, other, ((of_one, of_other), (batch, batch)), preferred_element_type=jnp.float32)
    return lax.optimization_barrier(result)[..., :rows, :]


def _rounded(value: jax.Array) -> jax.Array:
    """Rounds to the nearest bfloat16, and to an even one at a tie. In JAX 0.10, `astype` takes five times as long."""
    bits = lax.bitcast_convert_type(value, jnp.uint32)
    return lax.bitcast_convert_type(((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(jnp.uint16), jnp.bfloat16)

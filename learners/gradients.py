"""Gradient helpers that work the same on one device and across a named axis."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

_MOST_GATHERED = 2**18  # numbers, from all devices together


class PartUpdate(NamedTuple):
    """What `update_part` returns."""

    params: dict[str, Any]  # the whole state, with the part updated
    optimizer_state: optax.OptState
    loss: jax.Array
    aux: Any
    gradients: dict[str, Any]
    updates: dict[str, Any]


def key_per_device(key: jax.Array, axis_name: str | None) -> jax.Array:
    """A different key on each device of the axis."""
    return key if axis_name is None else jax.random.fold_in(key, jax.lax.axis_index(axis_name))


def sum_over_devices(array: jax.Array, axis_name: str) -> jax.Array:
    """Does `psum`. Between hosts, gathering takes half as many trips, and between two it sends no more bytes."""
    count = jax.lax.axis_size(axis_name)
    if count == 2 or count * array.size <= _MOST_GATHERED:
        return jax.lax.all_gather(array, axis_name).sum(axis=0)
    return jax.lax.psum(array, axis_name)


def value_and_grad(
    loss: Callable[..., Any], axis_name: str | None = None, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """`jax.value_and_grad`, with value and gradient averaged over the axis. Auxiliary outputs stay per device."""

    def averaged(*arguments: Any) -> tuple[Any, Any]:
        output, gradients = jax.value_and_grad(loss, has_aux=has_aux)(*arguments)
        value, aux = output if has_aux else (output, None)
        if axis_name is not None:
            value, gradients = jax.lax.pmean((value, gradients), axis_name)
        return ((value, aux) if has_aux else value), gradients

    return averaged


def update_part(
    loss: Callable[[dict[str, Any], Any], Any],
    params: Mapping[str, Any],
    part: Sequence[str],
    optimizer: optax.GradientTransformation,
    optimizer_state: optax.OptState,
    batch: Any,
    *,
    axis_name: str | None = None,
    has_aux: bool = False,
    accumulate: bool = False,
) -> PartUpdate:
    """One optimiser step on `loss(params, batch)` that changes only the entries of `params` named in `part`.

    The optimiser sees `{name: params[name] for name in part}`. With `accumulate`, the leading axis of `batch`
    counts batches: their gradients are averaged, one batch in memory at a time, and `aux` is stacked.
    """
    chosen = {name: params[name] for name in part}

    def loss_of_part(chosen: dict[str, Any], batch: Any) -> tuple[Any, Any]:
        output = loss({**params, **chosen}, batch)
        return output if has_aux else (output, None)

    value, aux, gradients = mean_gradient(loss_of_part, chosen, batch, axis_name, accumulate)
    updates, optimizer_state = optimizer.update(gradients, optimizer_state, chosen)
    return PartUpdate(
        {**params, **optax.apply_updates(chosen, updates)}, optimizer_state, value, aux, gradients, updates
    )


def mean_gradient(
    loss: Callable[[Any, Any], tuple[Any, Any]], params: Any, batch: Any, axis_name: str | None, accumulate: bool
) -> tuple[jax.Array, Any, Any]:
    """The value, auxiliary output and gradient of `loss(params, batch)`, as `update_part` describes them."""
    differentiate = value_and_grad(loss, axis_name, has_aux=True)
    if not accumulate:
        (value, aux), gradients = differentiate(params, batch)
        return value, aux, gradients

    def add(total: Any, batch: Any) -> tuple[Any, Any]:
        output, gradients = differentiate(params, batch)
        return jax.tree.map(jnp.add, total, gradients), output

    total, (values, aux) = jax.lax.scan(add, jax.tree.map(jnp.zeros_like, params), batch)
    return values.mean(), aux, jax.tree.map(lambda leaf: leaf / len(values), total)

"""Runs loops in compiled code that may end early.

An accelerator waits for the host at every iteration of a loop whose length depends on data. So there a loop runs all
its iterations, and the needless ones are masked. On a CPU, ending early is free, and each iteration has a cost.
"""

from collections.abc import Callable
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp

Carry = TypeVar("Carry")
Flag = jax.Array | Literal[True]  # True where it is known while tracing


def can_end_early() -> bool:
    """Whether loops may end early here. `lax.platform_dependent` would trace both forms of every nested loop."""
    return jax.default_backend() == "cpu" or jax.config.values["jax_disable_jit"]


def repeat(
    turn: Callable[[jax.Array, Carry, Flag], Carry],
    carry: Carry,
    most: int,
    is_due: Callable[[jax.Array, Carry], Any],
    vmap_axis: str | None = None,
) -> Carry:
    """Calls `turn(index, carry, due)` up to `most` times, while `is_due(index, carry)` holds.

    `turn` must change nothing unless `due`, and `is_due` must stay false once it is. Under `vmap`, name the axis, or
    JAX copies the whole carry at every iteration to keep the rows that are done.
    """

    def masked(index: jax.Array, carry: Carry) -> Carry:
        return turn(index, carry, is_due(index, carry))

    if not can_end_early():
        return masked(jnp.int32(0), carry) if most == 1 else jax.lax.fori_loop(0, most, masked, carry)

    def goes_on(pair: tuple[jax.Array, Carry]) -> jax.Array:
        due = jnp.asarray(is_due(*pair))
        return (pair[0] < most) & (jax.lax.pmax(due.astype(jnp.int32), vmap_axis) > 0 if vmap_axis else due)

    def next_turn(pair: tuple[jax.Array, Carry]) -> tuple[jax.Array, Carry]:
        return pair[0] + 1, masked(*pair) if vmap_axis else turn(*pair, True)

    return jax.lax.while_loop(goes_on, next_turn, (jnp.int32(0), carry))[1]


def change_if(condition: jax.Array, change: Callable[[Carry], Carry], value: Carry) -> Carry:
    """Applies `change` if `condition` holds. On a CPU this works in place, whereas `lax.cond` would copy `value`."""
    return repeat(lambda _, old, due: keep_if(due, change(old), old), value, 1, lambda *_: condition)


def keep_if(condition: Flag, new: Carry, old: Carry) -> Carry:
    if condition is True:
        return new
    return jax.tree.map(lambda one, other: one if one is other else jnp.where(condition, one, other), new, old)

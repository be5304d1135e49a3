"""Loops in compiled code that may end early.

An accelerator waits for the host at every turn of a loop whose length depends on data. So there a loop takes all its
turns, and the needless ones change nothing. A CPU pays for each turn, and not for ending early.
"""

from collections.abc import Callable
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp

Carry = TypeVar("Carry")
Flag = jax.Array | Literal[True]  # True where it is known while tracing


def can_end_early() -> bool:
    """Asked while tracing: `lax.platform_dependent` would trace both forms, at every level of nested loops."""
    return jax.default_backend() == "cpu"


def repeat(
    turn: Callable[[jax.Array, Carry, Flag], Carry],
    carry: Carry,
    most: int,
    is_due: Callable[[jax.Array, Carry], Any],
    vmap_axis: str | None = None,
) -> Carry:
    """`turn(index, carry, due)`, which must change nothing unless `due`. Once `is_due` is false, it must stay so.

    Under `vmap`, name the axis. JAX would otherwise copy the whole carry at every turn, to keep the rows that are done.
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
    """On a CPU it works in place, where `lax.cond` would copy `value`."""
    return repeat(lambda _, old, due: keep_if(due, change(old), old), value, 1, lambda *_: condition)


def keep_if(condition: Flag, new: Carry, old: Carry) -> Carry:
    if condition is True:
        return new
    return jax.tree.map(lambda one, other: one if one is other else jnp.where(condition, one, other), new, old)

"""A sum tree on the device, which samples in proportion to weights that keep changing.

The tree is wide, so a million weights are four levels deep, and each level is one operation on a whole batch.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_WIDTH = 32

Levels = tuple[Any, ...]  # each [nodes / width, width], from the weights themselves up to the root's children


def empty(count: int) -> Levels:
    """Returns a tree of zeros, which takes no memory."""
    rows = -(-count // _WIDTH)
    return (np.broadcast_to(np.float32(0), (rows, _WIDTH)), *(empty(rows) if rows > 1 else ()))


def build(weights: np.ndarray) -> Levels:
    levels: list[np.ndarray] = []
    while not levels or len(weights) > 1:
        levels.append(np.pad(weights.astype(np.float32), (0, -len(weights) % _WIDTH)).reshape(-1, _WIDTH))
        weights = _sums(levels[-1])
    return tuple(levels)


def assign(levels: Levels, slots: jax.Array, weights: jax.Array, where: jax.Array) -> Levels:
    """Sets weights. A slot that comes twice gets the larger of its weights, on any device."""
    rows, columns = jnp.divmod(slots, _WIDTH)
    place = (jnp.where(where, rows, len(levels[0])), columns)
    changed = [levels[0].at[place].set(0.0, mode="drop").at[place].max(weights, mode="drop")]
    for level in levels[1:]:
        sums = _sums(changed[-1][rows])
        rows, columns = jnp.divmod(rows, _WIDTH)
        changed.append(level.at[rows, columns].set(sums))
    return tuple(changed)


def draw(levels: Levels, key: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """Returns slots, and the probability that each had."""
    slots = jnp.zeros(count, jnp.int32)
    # Each level has a draw of its own, since one float32 cannot tell millions of slots apart.
    for level, fractions in zip(reversed(levels), jax.random.uniform(key, (len(levels), count, 1)), strict=True):
        children = level[slots]
        edges = jnp.where(children > 0, children.cumsum(axis=1), 0.0)  # rounding must not lead into an empty branch
        slots = slots * _WIDTH + (edges > fractions * edges.max(axis=1, keepdims=True)).argmax(axis=1).astype(jnp.int32)
    return slots, levels[0].reshape(-1)[slots] / _sums(levels[-1])


def _sums(rows: Any) -> Any:
    """Sums rows in a fixed order, so that a tree rebuilt from a checkpoint equals the one that was saved."""
    while (half := rows.shape[1] // 2) > 0:
        rows = rows[:, :half] + rows[:, half:]
    return rows[:, 0]

"""A ring of steps, [time, environment], from which items are cut when they are drawn.

Observations lie in a ring of frames, and a step holds the numbers of its two observations. So a next observation is
stored once for two steps, and a stack of frames adds only its newest frame. An episode's first stack is stored whole.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...environments.specs.spaces import Nest
from ...runtime.fixed_loops import Flag, keep_if
from ..adders import cut_items
from ..items import FIRST_STEP, Item, Sequences, Trajectory, Transitions, select

_NOTHING: Any = ()  # for a field that is not stored


@dataclasses.dataclass(frozen=True)
class RingShape:
    width: int  # environments
    rows: int  # of steps; a multiple of the items' period
    frame_rows: int
    stack_axes: tuple[int | None, ...]  # for each array of an observation: the axis along which it stacks frames
    depth: int  # frames in the deepest stack

    @property
    def most_frame_rows(self) -> int:
        """The rows that episodes of one step would fill. With fewer, steps may have to leave early."""
        return 2 * self.depth * self.rows


class Steps(NamedTuple):
    trajectory: Trajectory  # with frames' numbers for observations, and `state` only where an item starts
    frames: list[Any]  # for each array of an observation: [frame_rows * width, numbers in a frame]
    heads: Any  # for each environment: the number of its next frame
    ended: Any  # for each: whether its next step has an observation that is not held yet
    row: Any  # of the next step
    until_item: Any  # the steps that will complete the next item


def items_completed(steps: Any, until_item: Any, period: int) -> tuple[Any, Any]:
    """Returns how many items of each environment further steps complete, and the new `until_item`."""
    items = (steps >= until_item) * ((steps - until_item) // period + 1)
    return items, until_item + items * period - steps


def zeros(*shape: int, like: Any) -> np.ndarray:
    """Returns zeros that take no memory, so that a store's size can be read from an empty one."""
    return np.broadcast_to(np.zeros((), like.dtype), (*shape, *np.shape(like)))


def put_row(held: Any, new: Any, row: jax.Array, due: Any) -> Any:
    """Writes a row. What is not due goes into each array's spare last row, which costs less than a branch."""

    def put(rows: jax.Array, value: jax.Array) -> jax.Array:
        place = keep_if(due, row, jnp.int32(len(rows) - 1))
        return jax.lax.dynamic_update_index_in_dim(rows, value, place, 0, allow_negative_indices=False)

    return jax.tree.map(put, held, new)


class StepRing:
    """Pure functions on `Steps`. Those that only read also take NumPy's arrays."""

    def __init__(self, shape: RingShape, spec: Transitions | Sequences, blank: Item) -> None:
        self.shape, self.spec, self._blank = shape, spec, _blank_step(blank)
        self._observation: list[np.ndarray] = jax.tree.leaves(self._blank.observation)
        self._numbers = 2**30 // shape.frame_rows * shape.frame_rows  # frames' numbers start again after this many

    def empty(self) -> Steps:
        shape, number = self.shape, np.int32(0)
        step = self._blank._replace(observation=number, next_observation=number)
        trajectory = jax.tree.map(lambda leaf: zeros(shape.rows + 1, shape.width, like=leaf), step)
        state = jax.tree.map(lambda leaf: zeros(shape.rows // self.spec.period + 1, shape.width, like=leaf), step.state)
        pairs = zip(self._observation, shape.stack_axes, strict=True)
        frames = [
            zeros(shape.frame_rows * shape.width, like=_as_frames(each[None], axis)[0, 0]) for each, axis in pairs
        ]
        heads, ended = np.zeros(shape.width, np.int32), np.ones(shape.width, bool)
        return Steps(trajectory._replace(state=state), frames, heads, ended, number, np.int32(self.spec.length))

    def write(self, steps: Steps, index: jax.Array, step: Trajectory, due: Flag) -> Steps:
        """Writes the step that comes `index` after the committed ones. No item has it until it is committed too."""
        depth, period, row = self.shape.depth, self.spec.period, self.row_of(steps, index)
        before, after = self._split(step.observation), self._split(step.next_observation)
        is_shifted = jnp.ones(self.shape.width, bool)
        for old, new in zip(before, after, strict=True):
            is_shifted &= (old[:, 1:] == new[:, :-1]).all(axis=(1, 2)) if old.shape[1] > 1 else True
        observed = (steps.heads + depth * steps.ended) % self._numbers
        heads = (observed + jnp.where(is_shifted, 1, depth)) % self._numbers
        frames = self._put_frames(steps.frames, before, observed, steps.ended & due)
        frames = self._put_frames(frames, after, heads, due)

        held, is_sequence = steps.trajectory, isinstance(self.spec, Sequences)
        first = step.first if is_sequence else _NOTHING
        small = step._replace(observation=observed, next_observation=heads, first=first)
        trajectory = put_row(held._replace(state=()), small._replace(state=()), row, due)
        if is_sequence:
            trajectory = trajectory._replace(
                state=put_row(held.state, step.state, row // period, (row % period == 0) & due)
            )
        heads, ended = keep_if(due, (heads, step.last), (steps.heads, steps.ended))
        return steps._replace(trajectory=trajectory, frames=frames, heads=heads, ended=ended)

    def commit(self, steps: Steps, count: jax.Array) -> tuple[Steps, jax.Array]:
        """Commits the first `count` of the written steps, and also returns the number of new items."""
        items, until_item = items_completed(count, steps.until_item, self.spec.period)
        return steps._replace(row=self.row_of(steps, count), until_item=until_item), items * self.shape.width

    def row_of(self, steps: Steps, index: Any) -> Any:
        return (steps.row + index) % self.shape.rows

    def locate(self, steps: Steps, ages: Any) -> tuple[Any, Any]:
        """Returns the first row and the environment of the items of these ages."""
        width, period = self.shape.width, self.spec.period
        start = steps.until_item - self.spec.length - (ages // width + 1) * period
        return self.row_of(steps, start), width - 1 - ages % width

    def items_at(self, steps: Steps, ages: Any) -> Item:
        return self.with_observations(steps, cut_items(self.windows(steps, *self.locate(steps, ages)), self.spec))

    def windows(self, steps: Steps, start: Any, column: Any) -> Trajectory:
        """Returns the steps [length, N] of these items. Their observations are places, which `observe` looks up."""
        held = steps.trajectory
        window = select(held._replace(state=()), (self.rows_from(start), column))
        return window._replace(
            observation=self.place_of(window.observation, column),
            next_observation=self.place_of(window.next_observation, column),
            state=select(held.state, ((start // self.spec.period)[None], column)),
        )

    def rows_from(self, start: Any) -> Any:
        return (start + np.arange(self.spec.length, dtype=np.int32)[:, None]) % self.shape.rows

    def place_of(self, number: Any, column: Any) -> Any:
        return number % self.shape.frame_rows * self.shape.width + column

    def observe(self, steps: Steps, places: Any) -> Nest:
        arrays = []
        for frames, like, axis in zip(steps.frames, self._observation, self.shape.stack_axes, strict=True):
            stacked = like[None] if axis is None else np.moveaxis(like, axis, 0)
            back = np.arange(len(stacked), 0, -1, dtype=np.int32) * self.shape.width
            stacks = frames[(places[..., None] - back) % len(frames)].reshape(*places.shape, *stacked.shape)
            stacks = stacks.__array_namespace__().moveaxis(stacks, places.ndim, places.ndim + (axis or 0))
            arrays.append(stacks.reshape(*places.shape, *like.shape))
        return jax.tree.unflatten(jax.tree.structure(self._blank.observation), arrays)

    def with_observations(self, steps: Steps, items: Item) -> Item:
        return items._replace(
            observation=self.observe(steps, items.observation),
            next_observation=self.observe(steps, items.next_observation),
        )

    def has_lost_frames(self, steps: Steps, ages: jax.Array) -> jax.Array:
        start, column = self.locate(steps, ages)
        since = (steps.heads[column] - steps.trajectory.observation[start, column]) % self._numbers
        return since > self.shape.frame_rows - self.shape.depth

    def end_episodes(self, steps: Steps, rows: np.ndarray | bool = True) -> Steps:
        """Treats the latest step as a time limit where `rows` is true. It runs on the host, for any leading axes."""
        last: Any = np.array(steps.trajectory.last)
        last[..., np.ravel(self.row_of(steps, -1))[0], :] |= rows
        return steps._replace(trajectory=steps.trajectory._replace(last=last), ended=np.array(steps.ended) | rows)

    def _split(self, observation: Nest) -> list[jax.Array]:
        return list(map(_as_frames, jax.tree.leaves(observation), self.shape.stack_axes))

    def _put_frames(self, held: list[Any], stacks: list[Any], heads: jax.Array, wanted: Any) -> list[Any]:
        """Writes each wanted stack so that it ends just before its head."""
        width, written = self.shape.width, []
        for frames, stack in zip(held, stacks, strict=True):
            numbers = heads[:, None] - np.arange(stack.shape[1], 0, -1, dtype=np.int32)
            places = self.place_of(numbers, np.arange(width, dtype=np.int32)[:, None])
            places = places if wanted is True else jnp.where(jnp.reshape(wanted, (-1, 1)), places, len(frames))
            written.append(frames.at[places].set(stack, mode="drop", wrap_negative_indices=False))
        return written


def _as_frames(batch: Any, axis: int | None) -> Any:
    """Reshapes to [B, frames, numbers]. A CPU copies a flat row whole, but an image a few numbers at a time."""
    stacks = batch[:, None] if axis is None else batch.__array_namespace__().moveaxis(batch, axis + 1, 1)
    return stacks.reshape(*stacks.shape[:2], int(np.prod(stacks.shape[2:])))


def _blank_step(blank: Item) -> Trajectory:
    """Returns one step of zeros, with only the fields that this kind of item is cut from."""
    if isinstance(blank, Trajectory):
        return select(blank._replace(state=(), version=()), 0)._replace(state=blank.state, version=blank.version)
    observation, action, reward, discount, _, extras, version = blank
    extras = {key: extras[key] for key in extras if key != FIRST_STEP} if isinstance(extras, dict) else extras
    last: Any = np.False_
    return Trajectory(observation, action, reward, discount, _NOTHING, last, observation, extras, (), version)

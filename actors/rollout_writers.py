"""Store the rollouts of a round's actors, as if one actor had taken them: in a host's table, or in the device's."""

import functools
from collections.abc import Sequence
from concurrent.futures import Executor, Future
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..environments.host.batched import BatchedEnvironment
from ..environments.specs.spaces import Nest
from ..learners.device_feed import DeviceFeed
from ..replay.device.steps import items_completed
from ..replay.items import Trajectory, concatenate, select
from ..runtime.stopwatch import Stopwatch
from .collector import Rollout, side_by_side
from .writer import StepWriter


class HostWriter:
    """Adders cut the steps into items. `take` may run beside the learner, and `flush` only while that rests."""

    is_on_device = False

    def __init__(self, writer: StepWriter, width: int) -> None:
        self._writer, self._width = writer, width

    def steps_until(self, items: int) -> int:
        return self._writer.steps_until(items)

    def take(self, rollouts: Sequence[Rollout], environment: BatchedEnvironment) -> None:
        """`environment` is any one actor's."""
        self._writer.follow(environment.calls, environment.closing)
        if (cut := _cut_before(rollouts)).any():
            self._writer.end_episodes(cut)
        self._writer.extend(side_by_side([_whole(each) for each in rollouts]))

    def flush(self) -> None:
        self._writer.flush()

    def settle(self) -> None:
        pass

    def end_episodes(self) -> None:
        self._writer.end_episodes(np.ones(self._width, bool))

    def state(self) -> dict[str, Any]:
        return self._writer.state()

    def restore(self, state: dict[str, Any]) -> None:
        self._writer.restore(state)


class DeviceWriter:
    """The same for a ring of steps, which takes up to `most_steps` in a call.

    The `learner`'s thread makes those calls, so the actors can go on meanwhile.
    """

    is_on_device = True

    def __init__(
        self, feed: DeviceFeed, blank_step: Trajectory, most_steps: int, learner: Executor, stopwatch: Stopwatch
    ) -> None:
        self._feed, self._table, self._devices = feed, feed.table, feed.devices
        self._most_steps, self._learner, self._stopwatch = most_steps, learner, stopwatch
        self._types = jax.tree.map(lambda leaf: leaf.dtype, blank_step._replace(observation=(), next_observation=()))
        self._period, self._until_item = feed.table.spec.items.period, int(feed.table.contents().steps.until_item[0])
        self._rollouts: Sequence[Rollout] = ()
        self._writing: Future[None] | None = None

    def steps_until(self, items: int) -> int:
        return self._until_item + (items - 1) * self._period

    def take(self, rollouts: Sequence[Rollout], environment: BatchedEnvironment) -> None:
        self._rollouts = rollouts

    def flush(self) -> None:
        rollouts, self._rollouts = self._rollouts, ()
        if rollouts:
            self._wait()
            count, width = len(rollouts[0].steps.last), sum(each.steps.last.shape[1] for each in rollouts)
            items, self._until_item = items_completed(count, self._until_item, self._period)
            self._table.inserted += items * width
            self._table.env_steps += count * width
            self._writing = self._learner.submit(self._write, rollouts, count)

    def settle(self) -> None:
        """After this, the table knows its size and can be saved."""
        self._wait()
        self._feed.note_sizes()

    def end_episodes(self) -> None:
        self._wait()
        self._feed.end_episodes()

    def state(self) -> dict[str, Any]:
        """The ring has all the steps."""
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        pass

    def _wait(self) -> None:
        if writing := self._writing:
            writing.exception()  # which waits. A failure is raised only once, and a signal leaves it to wait again
            self._writing = None
            writing.result()

    def _write(self, rollouts: Sequence[Rollout], count: int) -> None:
        with self._stopwatch.timing("replay"):
            if (cut := _cut_before(rollouts)).any():
                self._feed.end_episodes(cut.reshape(self._devices.count, -1))
            for start in range(0, count, self._most_steps):
                stop = min(start + self._most_steps, count)
                self._feed.write(self._on_devices(rollouts, start, stop), stop - start)

    def _on_devices(self, rollouts: Sequence[Rollout], start: int, stop: int) -> Trajectory:
        """Steps [devices, most_steps, B]. Repeats of the last one fill them up, so that one program serves all."""
        times = np.minimum(np.arange(start, start + self._most_steps + 1), stop)
        observations = [[each.observations[time] for time in times] for each in rollouts]
        is_on_host = isinstance(jax.tree.leaves(observations[0][0])[0], np.ndarray)
        stacked = self._put(_stack(observations, np)) if is_on_host else _stack_on_device(observations)

        steps = side_by_side([select(each.steps, np.minimum(times[:-1], stop - 1)) for each in rollouts])
        steps = jax.tree.map(lambda leaf, dtype: leaf.astype(dtype, copy=False), steps, self._types)
        endings = [
            rows for time in range(start, stop) for each in rollouts if _has(rows := each.last_observations[time])
        ]
        places = np.where(steps.last, np.cumsum(steps.last, dtype=np.int32).reshape(steps.last.shape) - 1, -1)
        last = self._put(_padded(concatenate(endings))) if endings else None
        before, after = _pair_up(stacked, last, places, self._devices.count)
        steps = _shared_out(steps, self._devices.count)
        return self._devices.place(steps._replace(observation=before, next_observation=after))

    def _put(self, arrays: Nest) -> Nest:
        return jax.device_put(arrays, self._devices.first)


def _has(rows: Nest) -> bool:
    return rows is not None


def _cut_before(rollouts: Sequence[Rollout]) -> np.ndarray:
    return np.concatenate([each.cut_before for each in rollouts])


def _whole(rollout: Rollout) -> Trajectory:
    def following(observations: np.ndarray, *endings: np.ndarray) -> np.ndarray:
        if not endings:
            return observations[1:]
        result = observations[1:].copy()
        result[rollout.steps.last] = np.concatenate(endings)
        return result

    stacked = _stack([rollout.observations], np)
    after = jax.tree.map(following, stacked, *filter(_has, rollout.last_observations))
    return rollout.steps._replace(observation=select(stacked, slice(-1)), next_observation=after)


def _stack(observations: Sequence[Sequence[Nest]], xp: Any = jnp) -> Nest:
    """From each actor's list."""
    return side_by_side([jax.tree.map(lambda *rows: xp.array(rows), *each) for each in observations], xp)


_stack_on_device = jax.jit(_stack)


def _padded(rows: Nest) -> Nest:
    """To a power of two, so that few sizes are compiled for."""

    def pad(leaf: np.ndarray) -> np.ndarray:
        spare = (1 << (len(leaf) - 1).bit_length()) - len(leaf)
        return np.pad(leaf, [(0, spare)] + [(0, 0)] * (leaf.ndim - 1))

    return jax.tree.map(pad, rows)


@functools.partial(jax.jit, static_argnums=3)
def _pair_up(observations: Nest, last: Nest, places: jax.Array, devices: int) -> tuple[Nest, Nest]:
    """Each step's observation and its next. Where `places` is not -1, that is a row of `last`."""
    before, after = select(observations, slice(-1)), select(observations, slice(1, None))
    if last is not None:
        after = jax.tree.map(lambda rows, next: jnp.where(_like(places >= 0, next), rows[places], next), last, after)
    return _shared_out((before, after), devices)


def _like(flags: jax.Array, leaf: jax.Array) -> jax.Array:
    return jnp.expand_dims(flags, range(flags.ndim, leaf.ndim))


def _shared_out(steps: Any, devices: int) -> Any:
    """[T, B] as [devices, T, B / devices]."""

    def share(leaf: Any) -> Any:
        return leaf.reshape(len(leaf), devices, leaf.shape[1] // devices, *leaf.shape[2:]).swapaxes(0, 1)

    return jax.tree.map(share, steps)

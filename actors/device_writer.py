"""Writes the actors' rollouts to replay on the device, so that each observation is transferred only once."""

import functools
from collections.abc import Sequence
from concurrent.futures import Executor, Future, wait
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..environments.host.batched import BatchedEnvironment
from ..environments.specs.spaces import Nest
from ..learners.device_feed import DeviceFeed
from ..replay.device.steps import items_completed
from ..replay.items import Trajectory, concatenate, select
from ..runtime.clocks import Stopwatch
from .writer import Rollout, side_by_side, stack


class DeviceWriter:
    """Takes the place of a `StepWriter`. The `learner`'s thread writes, `most_steps` in a call, while actors go on."""

    is_on_device = True

    def __init__(
        self, feed: DeviceFeed, blank_step: Trajectory, most_steps: int, learner: Executor, stopwatch: Stopwatch
    ) -> None:
        self._feed, self._table, self._devices = feed, feed.table, feed.devices
        self._most_steps, self._learner, self._stopwatch = most_steps, learner, stopwatch
        self._blank = blank_step._replace(observation=(), next_observation=())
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
            count, cut = len(rollouts[0].steps.last), np.concatenate([each.cut_before for each in rollouts])
            items, self._until_item = items_completed(count, self._until_item, self._period)
            self._table.inserted += items * len(cut)
            self._table.env_steps += count * len(cut)
            self._writing = self._learner.submit(self._write, rollouts, count, cut)

    def settle(self) -> None:
        """Waits for the writes, after which the table knows its size and can be saved."""
        self._wait()
        self._feed.note_sizes()

    def end_episodes(self, rows: np.ndarray) -> None:
        self._wait()
        self._feed.end_episodes(rows.reshape(self._devices.count, -1))

    def state(self) -> dict[str, Any]:
        """Returns nothing to save, since the table has all the steps."""
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        pass

    def _wait(self) -> None:
        if writing := self._writing:
            wait([writing])  # If a signal interrupts this, the next call waits again. A failure is raised only once.
            self._writing = None
            writing.result()

    def _write(self, rollouts: Sequence[Rollout], count: int, cut: np.ndarray) -> None:
        with self._stopwatch.timing("replay"):
            if cut.any():
                self._feed.end_episodes(cut.reshape(self._devices.count, -1))
            for start in range(0, count, self._most_steps):
                stop = min(start + self._most_steps, count)
                self._feed.write(self._on_devices(rollouts, start, stop), stop - start)

    def _on_devices(self, rollouts: Sequence[Rollout], start: int, stop: int) -> Trajectory:
        """Returns steps [devices, most_steps, B], padded with repeats of the last so that one program serves all."""
        put = functools.partial(jax.device_put, device=self._devices.first)
        times = np.minimum(np.arange(start, start + self._most_steps + 1), stop)
        seen = [[each.observations[time] for time in times] for each in rollouts]
        is_on_host = isinstance(jax.tree.leaves(seen[0][0])[0], np.ndarray)
        observations = put(_join(seen, np)) if is_on_host else _join_on_device(seen)

        steps = side_by_side([select(each.steps, np.minimum(times[:-1], stop - 1)) for each in rollouts])
        steps = jax.tree.map(lambda leaf, blank: leaf.astype(blank.dtype, copy=False), steps, self._blank)
        ends = ((each.next_observations[t], each.steps.last[t]) for t in range(start, stop) for each in rollouts)
        endings = [select(following, last) for following, last in ends if last.any()]
        final = put(jax.tree.map(_pad_to_power_of_two, concatenate(endings))) if endings else None
        before, after = _pair_up(observations, final, steps.last, self._devices.count)
        steps = _split_among(steps, self._devices.count)
        return self._devices.place(steps._replace(observation=before, next_observation=after))


def _join(observations: Sequence[Sequence[Nest]], xp: Any = jnp) -> Nest:
    return side_by_side([stack(each, xp) for each in observations], xp)


_join_on_device = jax.jit(_join)


def _pad_to_power_of_two(rows: np.ndarray) -> np.ndarray:
    """Each number of rows needs a compilation of its own."""
    spare = (1 << (len(rows) - 1).bit_length()) - len(rows)
    return np.pad(rows, [(0, spare)] + [(0, 0)] * (rows.ndim - 1))


@functools.partial(jax.jit, static_argnums=3)
def _pair_up(observations: Nest, final: Nest, last: jax.Array, devices: int) -> tuple[Nest, Nest]:
    """Returns each step's observation and next observation. Where `last` is true, that is the next row of `final`."""

    def with_endings(following: jax.Array, rows: jax.Array) -> jax.Array:
        places = jnp.cumsum(last).reshape(last.shape) - 1
        return jnp.where(jnp.expand_dims(last, range(2, following.ndim)), rows[places], following)

    before, after = select(observations, slice(-1)), select(observations, slice(1, None))
    return _split_among((before, after if final is None else jax.tree.map(with_endings, after, final)), devices)


def _split_among(steps: Any, devices: int) -> Any:
    """Reshapes [T, B] to [devices, T, B / devices]."""
    return jax.tree.map(
        lambda leaf: leaf.reshape(len(leaf), devices, leaf.shape[1] // devices, *leaf.shape[2:]).swapaxes(0, 1), steps
    )

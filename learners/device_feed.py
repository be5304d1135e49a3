"""Feeds a learner from replay that stays on its devices, while the host steps the environments."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ..replay.device.store import Contents, Sampler, Store, Stores
from ..replay.device.table import DeviceTable
from ..replay.items import Trajectory, select
from ..replay.table_specs import MAIN
from ..replay.tables import Draw
from ..runtime.clocks import Stopwatch
from ..runtime.errors import TroupeError
from ..runtime.fixed_loops import repeat
from ..runtime.xla.compiling import FOR_COMPILED_RUNS, compile_for_cpu
from .devices import Devices


class DeviceFeed:
    """Draws batches and updates priorities on the devices. Only one thread at a time may use it.

    `rows` says how many rows of one device's batch each table gives.
    """

    def __init__(
        self,
        table: DeviceTable,
        devices: Devices,
        rows: Mapping[str, int],
        batches: int,
        seed: Sequence[int],
        stopwatch: Stopwatch,
    ) -> None:
        self.table, self.devices, self.dropped, self._stopwatch = table, devices, 0, stopwatch
        self._items_per_call = rows[MAIN] * batches * devices.count
        self._streams = np.random.SeedSequence(list(seed)).generate_state(devices.count)
        stores = {
            name: Store(each.store.shape, each.spec, each.packer.blank, devices.axis_name)
            for name, each in table.tables.items()
        }
        self._main, self._sampler = stores[MAIN], Sampler(stores, rows, batches)
        self._stores: Stores | None = None  # placed on first use
        self._failure: BaseException | None = None
        self._programs: dict[str, Any] = {}

    def inserts_missing(self, calls: int) -> int:
        return self.table.inserts_missing(calls * self._items_per_call)

    def is_ready(self, version: int, wait: float = 0.0) -> bool:
        return self.table.can_sample(self._items_per_call)

    def draw(self, version: int, progress: float) -> Draw:
        count = self.devices.count
        draw = self._run(self._draw, self._streams, np.full(count, version, np.int32), np.full(count, progress, "f"))
        self.table.sampled += self._items_per_call
        return draw

    def update_priorities(self, draw: Draw, priorities: jax.Array) -> None:
        self._run(self._update_priorities, draw.slots, priorities)

    def write(self, steps: Trajectory, count: int) -> None:
        """Stores the first `count` of steps [devices, T, B], whose shape must be the same in every call."""
        self._run(self._write, steps, np.full(self.devices.count, count, np.int32))

    def end_episodes(self, rows: np.ndarray | bool = True) -> None:
        """Treats the latest step as a time limit in the environments where `rows`, [devices, B], is true."""
        stores = self._placed()
        steps = stores[MAIN].steps
        ended = self._main.ring.end_episodes(steps, rows)
        last, ended = self.devices.place((ended.trajectory.last, ended.ended))
        steps = steps._replace(trajectory=steps.trajectory._replace(last=last), ended=ended)
        stores[MAIN] = stores[MAIN]._replace(steps=steps)

    def note_sizes(self) -> None:
        """Waits for the devices, and tells the tables their sizes."""
        for name, contents in self._stores.items() if self._stores else ():
            self.table.tables[name].note(np.asarray(contents.size), float(np.asarray(contents.max_priority)[0]))

    def state(self) -> list[np.ndarray]:
        return []

    def restore(self, state: list[np.ndarray]) -> None:
        """Drops the items that were waiting in a host's feed, which have no place here."""
        self.dropped += len(state[-1]) if state else 0

    def _placed(self) -> Stores:
        if self._failure:
            raise TroupeError(f"replay was lost with a call to the device that failed: {self._failure}")
        if self._stores is None:
            self._stores = self.devices.place({name: each.contents() for name, each in self.table.tables.items()})
            for name, each in self.table.tables.items():
                each.follow(functools.partial(self._fetch, name))
        return self._stores

    def _fetch(self, name: str) -> Contents:
        return jax.device_get(self._placed()[name])

    def _run(self, program: Callable[..., tuple[Any, Stores]], *inputs: Any) -> Any:
        """Calls a program that changes the stores in place, and compiles it the first time."""
        stores, name = self._placed(), program.__name__
        if name not in self._programs:
            with self._stopwatch.timing("compiling"):
                lowered = self.devices.pmap(program, donate_first=True).lower(stores, *inputs)
                self._programs[name] = compile_for_cpu(lowered, FOR_COMPILED_RUNS)
        try:
            result, self._stores = self._programs[name](stores, *inputs)
        except BaseException as error:
            self._stores, self._failure = None, error
            raise
        return result

    def _draw(self, stores: Stores, stream: jax.Array, updates: jax.Array, progress: jax.Array) -> tuple[Draw, Stores]:
        return self._sampler.draw(stores, stream, updates, progress, True)

    def _update_priorities(self, stores: Stores, slots: Any, priorities: jax.Array) -> tuple[None, Stores]:
        return None, self._sampler.update_priorities(stores, slots, priorities, True)

    def _write(self, stores: Stores, steps: Trajectory, count: jax.Array) -> tuple[None, Stores]:
        contents, ring, most = stores[MAIN], self._main.ring, len(steps.reward)
        held = repeat(
            lambda index, held, due: ring.write(held, index, select(steps, index), due),
            contents.steps,
            most,
            lambda index, _: index < count,
        )
        return None, stores | {MAIN: self._main.commit(contents._replace(steps=held), count, most)}

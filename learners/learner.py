"""The learner holds the state that `sgd_step` changes, and feeds it batches from a table."""

import functools
import hashlib
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..replay.items import Item
from ..replay.tables import Draw
from ..runtime.archives import open_saved, write_tree, writing
from ..runtime.clocks import Stopwatch
from ..runtime.errors import TroupeError, suggestion, warn
from ..runtime.files import PathLike
from ..runtime.forks import refuse_if_forked
from .compiled_step import COPIES, CompiledStep
from .device_feed import DeviceFeed
from .feed import Feed
from .layout import Trees, Variables, Vectors, flatten_leaves, join_all
from .metrics import Metrics, MetricTotals
from .sgd_step import Batches, Counts, LearnerState
from .snapshots import Snapshot

Copy = Literal["params", "targets", "averages"]


@dataclass(frozen=True)
class LearnerSettings:
    """What a learner needs to know about its run."""

    seed: Sequence[int]
    total_steps: int  # environment steps, or updates if the run is offline
    is_offline: bool
    acting_groups: Sequence[str]
    acting_copy: Copy
    publishes: bool  # whether parameters go to the table's server, for actors in other processes


class _PendingCall(NamedTuple):
    """A call of `sgd_step` that has started, and whose results the host has not read yet."""

    state: LearnerState
    draw: Draw
    batches: Batches
    priorities: jax.Array


class Learner:
    """Updates an agent's parameters at the agent's pace, and gives them to actors. `Parts.learner` makes one.

    `steps` counts its updates, `skipped` those that it refused, as when they were not finite, and `dropped_items` the
    items that were too old to learn from.
    """

    _on_devices: LearnerState | None
    _pending: _PendingCall | None
    _snapshot: Snapshot | None
    _message: bytes | None  # the snapshot, as it is published

    def __init__(
        self, step: CompiledStep, feed: Feed | DeviceFeed, settings: LearnerSettings, stopwatch: Stopwatch
    ) -> None:
        self.compiled, self.feed, self._settings, self._stopwatch = step, feed, settings, stopwatch
        self._totals = MetricTotals()
        self._lock = threading.RLock()  # An update donates the state, which another thread may be saving.
        self._runs_ahead = step.devices.are_accelerators and step.devices.peers.count == 1
        self._runs_ahead &= not feed.table.spec.on_policy
        self._has_warned = False
        self.take_over(lambda: step.initial_state(settings.seed), Counts(0, 0, 0), scheduled_steps=0)

    @property
    def dropped_items(self) -> int:
        return self.feed.dropped

    def can_step(self, wait: float = 0.0) -> bool:
        """Returns whether the table has enough for `step`. It waits up to `wait` seconds for remote actors."""
        self.publish()
        if self._settings.is_offline and self.steps >= self._settings.total_steps:
            return False
        return self.feed.is_ready(self.steps, wait)

    def inserts_missing(self, calls: int = 1) -> int:
        """Returns how many more items the table needs before `step` can be called this often."""
        return self.feed.inserts_missing(calls)

    def step(self) -> dict[str, float]:
        """Makes the updates of one device call, and returns their mean metrics."""
        self.update()
        return self.take_metrics()

    def update(self, env_steps: int | None = None) -> None:
        """Does what `step` does, but reads no metrics. Schedules follow `env_steps`, by default the table's count."""
        refuse_if_forked()
        if not self.feed.is_ready(self.steps):
            raise TroupeError(
                f"the learner needs {self.inserts_missing():,} more items in its table before it can step. "
                "Let an actor observe more, and step only while learner.can_step() is true."
            )
        progress = self._progress
        with self._stopwatch.timing("replay"):
            draw = self.feed.draw(self.steps, progress)
        sgd_step = self.warm_up()
        with self._stopwatch.timing("updates"), self._lock:
            batches = self.compiled.batches(draw.items, draw.weights, progress, [*self._settings.seed, self.steps])
            state, metrics, priorities = sgd_step(self._state, batches)
            self._on_devices, self._snapshot = state, None
            self.steps += self.compiled.updates_per_call  # `_read` corrects this if the call ends its epochs early.
            self._advance_schedule(env_steps)
            previous, self._pending = self._pending, _PendingCall(state, draw, batches, priorities)
        self._totals.add(metrics)
        # An accelerator stays one call ahead: while it computes, the host reads the last call and draws the next.
        if previous:
            self._read(previous)
        if not self._runs_ahead:
            self.settle()
        self.publish()

    def warm_up(self) -> Callable[..., Any]:
        # Returns the compiled `sgd_step`. A loop may call this early, so that the first update need not wait.
        with self._stopwatch.timing("compiling"):
            return self.compiled.compile()

    def settle(self) -> None:
        # Waits for the call that is under way, and reads its results.
        with self._lock:
            call, self._pending = self._pending, None
        if call:
            self._read(call)

    def take_metrics(self) -> dict[str, float]:
        """Returns the mean metrics of the updates since metrics were last taken."""
        self.settle()
        return self._totals.take()

    def metrics_so_far(self) -> dict[str, float]:
        self.settle()
        return self._totals.means()

    def measure(self, items: Item) -> dict[str, float]:
        """Returns the losses and their metrics on a batch of items, and makes no update."""
        with self._lock:
            return self.compiled.measure(self._state, items, self._progress)

    def params(self, copy: Copy = "params") -> Trees:
        """Returns every group's parameters as trees of NumPy arrays, or its `targets` or `averages` if it has them."""
        if copy not in COPIES:
            raise TroupeError(f"a learner has no copy '{copy}'.{suggestion(copy, COPIES)}")
        return join_all(self.compiled.layouts, self.on_host(lambda state: state.groups(state.params, copy)))

    def set_params(self, params: Mapping[str, Any]) -> None:
        """Replaces these groups, with their targets and averages. Optimisers keep their state."""
        state = self.state()
        for name, tree in params.items():
            if (layout := self.compiled.layouts.get(name)) is None:
                raise TroupeError(f"this agent has no group '{name}'.{suggestion(name, self.compiled.layouts)}")
            if difference := layout.difference(tree):
                raise TroupeError(f"these parameters do not fit the group '{name}': {difference}.")
            for copy in COPIES:
                if name in state[copy]:
                    state[copy][name] = flatten_leaves(tree, np, np.float64)
        self.load_state(state)

    def save(self, folder: PathLike) -> None:
        """Writes parameters, targets, optimiser state and counts, in place of an earlier save."""
        with writing(folder, "learner") as partial:
            write_tree(partial, "learner", self.state() | {"network": self.compiled.network_settings})

    def restore(self, folder: PathLike) -> None:
        """Continues from what `save` wrote."""
        saved, own = open_saved(folder, "learner").read("learner"), self.compiled.network_settings
        # Under other network settings, the same weights might fit and mean something else.
        for name in own.keys() & saved["network"].keys() - {"products", "network"}:
            if saved["network"][name] != own[name]:
                raise TroupeError(f"{folder} was saved with {name} {saved['network'][name]}, not {own[name]}.")
        self.load_state(saved)

    def state(self) -> dict[str, Any]:
        """Returns what `save` writes, as dicts and lists of arrays, for a checkpoint of your own."""
        stored = self.compiled.stored_form(self.on_host())
        return stored | {"waiting": self.feed.state(), "scheduled_steps": self.scheduled_steps}

    def load_state(self, saved: Mapping[str, Any]) -> None:
        """Continues from what `state` returned."""
        state = self.compiled.from_stored_form(saved, self._settings.seed)
        self.feed.restore(saved["waiting"])
        self.take_over(lambda: state, state.counts, saved["scheduled_steps"])
        self.publish()

    def on_host(self, part: Callable[[LearnerState], Any] = lambda state: state) -> Any:
        # Returns a copy of the state, or of a part of it, which outlives the next update.
        with self._lock:
            if self._on_devices is not None:
                return self.compiled.devices.first_replica(part(self._on_devices))
            with self._stopwatch.timing(None if self.steps else "compiling"):
                return jax.tree.map(np.array, part(self._fetch()))

    def take_over(
        self, fetch: Callable[[], LearnerState], counts: Counts, scheduled_steps: int, metrics: Metrics | None = None
    ) -> None:
        # Adopts a state from the seed, a checkpoint or the compiled loop. It is fetched only if it is needed.
        with self._lock:
            self._fetch, self.scheduled_steps = functools.cache(fetch), scheduled_steps
            self.steps, self.skipped = int(counts.updates), int(counts.skipped)
            self._on_devices = self._pending = self._snapshot = self._message = None
        if metrics:
            self._totals.add(metrics)

    def vectors(self, groups: Iterable[str], copy: Copy = "params") -> Vectors:
        return _flatten(self.on_host(lambda state: state.groups(groups, copy)), np)

    def evaluation_vectors(self) -> Vectors:
        return self.vectors(self.compiled.layouts, "averages")

    def params_sha256(self) -> str:
        """Returns a hash of all parameters, as a run's summary has it."""
        vectors = self.vectors(self.compiled.layouts)
        return hashlib.sha256(b"".join(vectors[name].tobytes() for name in sorted(vectors))).hexdigest()

    def snapshot(self) -> Snapshot:
        if self._snapshot is None:
            self.settle()
            with self._lock:
                self._snapshot = self._snapshot_of(self._state, self.steps)
        return self._snapshot

    def publish(self) -> None:
        if self._settings.publishes:
            if self._pending and self._pending.state.counts.updates.is_ready():
                self.settle()
            self._message = self._message or self._as_message(self.snapshot())
            self.feed.table.publish(self._message)

    def _read(self, call: _PendingCall) -> None:
        with self._stopwatch.timing("updates"):  # Reading the counts waits for the devices.
            steps, self.skipped, streak = map(int, self.compiled.devices.first_replica(call.state.counts))
        self.steps = steps + (self.compiled.updates_per_call if self._pending else 0)
        self.compiled.refuse_streak(streak, lambda: (self.compiled.devices.first_replica(call.state), call.batches))
        try:
            if call.draw.weights is not None:
                with self._stopwatch.timing("replay"):
                    self.feed.update_priorities(call.draw, call.priorities)
        finally:
            if self._settings.publishes:
                self._message = self._as_message(self._snapshot_of(call.state, steps))

    def _snapshot_of(self, state: LearnerState, steps: int) -> Snapshot:
        """Returns the actors' parameters. They stay on an accelerator if the actors are in this process."""
        groups, devices = state.groups(self._settings.acting_groups, self._settings.acting_copy), self.compiled.devices
        if devices.are_accelerators and not self._settings.publishes:
            return Snapshot(steps, _flatten_on_device(jax.tree.map(lambda leaf: leaf.addressable_data(0), groups)))
        return Snapshot(steps, _flatten(devices.first_replica(groups), np))

    def _as_message(self, snapshot: Snapshot) -> bytes:
        priorities = {name: table.max_priority for name, table in self.feed.table.by_name.items()}
        return snapshot._replace(max_priorities=priorities).to_bytes()

    @property
    def _state(self) -> LearnerState:
        """The state on the devices. It is placed on first use, so a restored learner never initialises one."""
        if self._on_devices is None:
            self._on_devices = self.compiled.devices.replicate(self.on_host())
        return self._on_devices

    @property
    def _progress(self) -> float:
        done = self.steps if self._settings.is_offline else self.scheduled_steps
        return min(done / self._settings.total_steps, 1.0)

    def _advance_schedule(self, env_steps: int | None) -> None:
        """Schedules the next call. They lag one call behind, so the first has the full rate and none has zero."""
        total, is_own_loop = self._settings.total_steps, env_steps is None and not self._settings.is_offline
        env_steps = self.feed.table.env_steps if env_steps is None else env_steps
        if env_steps < total:
            self.scheduled_steps = env_steps
        elif env_steps > 1.1 * total and is_own_loop and not self._has_warned:
            self._has_warned = True
            warn(f"the loop is past steps={total:,}, where schedules end. Build with the steps that you take.")


def _flatten(groups: dict[str, Variables], xp: Any = jnp) -> Vectors:
    return Vectors({name: flatten_leaves(each, xp) for name, each in groups.items()})


_flatten_on_device = jax.jit(_flatten)

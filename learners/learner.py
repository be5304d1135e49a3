"""The learner: it holds the state that `sgd_step` changes, and feeds it from a table."""

import hashlib
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..replay.items import Item
from ..runtime.archives import open_saved, write_tree, writing
from ..runtime.errors import TroupeError, suggestion, warn
from ..runtime.files import PathLike
from ..runtime.forks import refuse_if_forked
from ..runtime.stopwatch import Stopwatch
from .compiled_step import COPIES, CompiledStep
from .device_feed import DeviceFeed
from .feed import Feed
from .layout import Trees, Variables, Vectors, flatten_leaves, join_all
from .metrics import Metrics, MetricTotals
from .sgd_step import Counts, LearnerState
from .snapshots import Snapshot

Copy = Literal["params", "targets", "averages"]


@dataclass(frozen=True)
class LearnerSettings:
    """What a learner needs to know of its run."""

    seed: Sequence[int]
    total_steps: int  # of environments, or of updates if offline
    is_offline: bool
    acting_groups: Sequence[str]
    acting_copy: Copy
    publishes: bool  # to the table's server, for actors in other processes


class _Call(NamedTuple):
    """One that has been started, and whose results the host has not read."""

    state: LearnerState
    drawn: Any  # as the feed gave it
    priorities: jax.Array | None


class Learner:
    """From `Parts.learner`, ready to use. It keeps the agent's pace, and is where actors get their parameters.

    `steps` counts its updates, `skipped` those that it refused, as when they were not finite, and `dropped_items` the
    items that were too old to learn from.
    """

    def __init__(
        self, step: CompiledStep, feed: Feed | DeviceFeed, settings: LearnerSettings, stopwatch: Stopwatch
    ) -> None:
        self._stopwatch = stopwatch
        self.compiled, self.feed, self._settings = step, feed, settings
        self.steps = self.skipped = 0
        self._scheduled_steps = 0
        self._totals = MetricTotals()
        self._held: LearnerState | None = None  # on the devices
        self._fetch: Callable[[], LearnerState] = lambda: step.initial_state(settings.seed)  # where that is None
        self._lock = threading.RLock()  # an update donates the state, and another thread may want to save it
        self._snapshot: Snapshot | None = None
        self._message: bytes | None = None
        self._unread: _Call | None = None
        self._runs_ahead = step.devices.are_accelerators and not feed.table.spec.on_policy
        self._runs_ahead &= step.devices.peers.count == 1
        self._warned: set[str] = set()

    @property
    def dropped_items(self) -> int:
        return self.feed.dropped

    def can_step(self, wait: float = 0.0) -> bool:
        """Whether the table has enough for `step`. It waits only if told to, for actors in other processes."""
        self.publish()
        if self._settings.is_offline and self.steps >= self._settings.total_steps:
            return False
        return self.feed.is_ready(self.steps, wait)

    def inserts_missing(self, calls: int = 1) -> int:
        """The items that the table still needs before `step` can be called this often."""
        return self.feed.inserts_missing(calls)

    def step(self) -> dict[str, float]:
        """Make the updates of one device call, and return their mean metrics."""
        self.update()
        return self.take_metrics()

    def update(self, env_steps: int | None = None) -> None:
        """`step` without reading the metrics. Schedules follow `env_steps`, which by default the table counts."""
        refuse_if_forked()
        if not self.feed.is_ready(self.steps):
            raise TroupeError(
                f"the learner needs {self.inserts_missing():,} more items in its table before it can step. "
                "Let an actor observe more, and step only while learner.can_step() is true."
            )
        progress = self._progress
        with self._stopwatch.timing("replay"):
            drawn = self.feed.draw(self.steps, progress)
        self.warm_up()
        with self._stopwatch.timing("updates"), self._lock:
            seed = [*self._settings.seed, self.steps]
            self._held, metrics, priorities = self.compiled(self._state, drawn.items, drawn.weights, progress, seed)
            self.steps += self.compiled.updates_per_call  # until the call is read: it may end its epochs early
            self._snapshot = None
            self._advance_schedule(env_steps)
            before, self._unread = self._unread, _Call(self._held, drawn, priorities)
        self._totals.add(metrics)
        # An accelerator is kept one call ahead: the host reads the last call, and draws the next, while it computes.
        if before:
            self._read(before)
        if not self._runs_ahead:
            self.settle()
        self.publish()

    def warm_up(self) -> None:
        # What the first update would otherwise have to wait for.
        with self._stopwatch.timing("compiling"):
            self.compiled.compile()

    def settle(self) -> None:
        with self._lock:
            call, self._unread = self._unread, None
        if call:
            self._read(call)

    def take_metrics(self) -> dict[str, float]:
        """The means over the updates since metrics were last read."""
        self.settle()
        return self._totals.take()

    def metrics_so_far(self) -> dict[str, float]:
        # `take_metrics`, but they stay for it.
        self.settle()
        return self._totals.means()

    def measure(self, items: Item) -> dict[str, float]:
        """The losses and their metrics on a batch of items, with no update."""
        with self._lock:
            return self.compiled.measure(self._state, items, self._progress)

    def params(self, copy: Copy = "params") -> Trees:
        """Every group's parameters by name, as trees of NumPy arrays; or its `targets` or `averages`, where kept."""
        if copy not in COPIES:
            raise TroupeError(f"a learner has no copy '{copy}'.{suggestion(copy, COPIES)}")
        return join_all(self.compiled.layouts, self._groups(self.compiled.layouts, copy))

    def set_params(self, params: Mapping[str, Any]) -> None:
        """Replace these groups, with their targets and averages. Optimisers keep their state."""
        vectors = {}
        for name, tree in params.items():
            if (layout := self.compiled.layouts.get(name)) is None:
                raise TroupeError(f"this agent has no group '{name}'.{suggestion(name, self.compiled.layouts)}")
            if difference := layout.difference(tree):
                raise TroupeError(f"these parameters do not fit the group '{name}': {difference}.")
            vectors[name] = layout.flatten(tree, np, np.float64)
        state = self.state()
        for copy in COPIES:
            state[copy] = {name: vectors.get(name, old) for name, old in state[copy].items()}
        self.load_state(state)

    def save(self, folder: PathLike) -> None:
        """Write parameters, targets, optimiser state and counts, in place of an earlier save."""
        with writing(folder, "learner") as partial:
            write_tree(partial, "learner", self.state() | {"network": self.compiled.network_settings()})

    def restore(self, folder: PathLike) -> None:
        """Go on from what `save` wrote."""
        saved, own = open_saved(folder, "learner").read("learner"), self.compiled.network_settings()
        for name in own.keys() & saved["network"].keys() - {"products", "network"}:
            if saved["network"][name] != own[name]:
                raise TroupeError(f"{folder} was saved with {name} {saved['network'][name]}, not {own[name]}.")
        self.load_state(saved)

    def state(self) -> dict[str, Any]:
        """What `save` writes, as dicts and lists of arrays, for a checkpoint of your own."""
        stored = self.compiled.stored_form(self.on_host())
        return stored | {"waiting": self.feed.state(), "scheduled_steps": self._scheduled_steps}

    def load_state(self, saved: Mapping[str, Any]) -> None:
        """The inverse of `state`."""
        steps, skipped, _ = saved["counts"].tolist()
        stored = {**saved, "counts": [steps, skipped, 0]}
        if lacking := self.compiled.optional_groups - stored["params"].keys():
            fresh = self.compiled.stored_form(self.compiled.initial_state(self._settings.seed))
            for copy in ("params", "targets"):
                stored[copy] = stored[copy] | {name: each for name, each in fresh[copy].items() if name in lacking}
        state = self.compiled.from_stored_form(stored)
        self.feed.restore(saved["waiting"])
        self.take_over(lambda: state, state.counts, saved["scheduled_steps"])
        self.publish()

    @property
    def scheduled_steps(self) -> int:
        return self._scheduled_steps

    def on_host(self, part: Callable[[LearnerState], Any] = lambda state: state) -> Any:
        # A copy of the state, or of a part of it, which outlives the next update.
        with self._lock:
            if self._held is not None:
                return self.compiled.devices.first_replica(part(self._held))
            with self._stopwatch.timing(None if self.steps else "compiling"):
                state = self._fetch()
            self._fetch = lambda: state
            return jax.tree.map(np.array, part(state))

    def take_over(
        self, fetch: Callable[[], LearnerState], counts: Counts, scheduled_steps: int, metrics: Metrics | None = None
    ) -> None:
        # A state from a save, or from the compiled loop, which calls `sgd_step` itself. It is fetched when needed.
        with self._lock:
            self._held, self._fetch, self._scheduled_steps = None, fetch, scheduled_steps
            self.steps, self.skipped = int(counts.updates), int(counts.skipped)
            self._snapshot = self._message = self._unread = None
        if metrics:
            self._totals.add(metrics)

    def vectors(self, groups: Iterable[str], copy: Copy = "params") -> Vectors:
        return _flattened(self._groups(groups, copy), np)

    def evaluation_vectors(self) -> Vectors:
        return self.vectors(self.compiled.layouts, "averages")

    def params_sha256(self) -> str:
        """A hash of all parameters, as in a run's summary."""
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
            if self._unread and self._unread.state.counts.updates.is_ready():
                self.settle()
            if self._message is None:
                self._message = self._as_message(self.snapshot())
            self.feed.table.publish(self._message)

    def _read(self, call: _Call) -> None:
        devices = self.compiled.devices
        with self._stopwatch.timing("updates"):  # unless JAX computes on the calling thread, this waits for them
            steps, self.skipped, streak = map(int, devices.first_replica(call.state.counts))
        self.steps = steps + (self.compiled.updates_per_call if self._unread else 0)
        self.compiled.refuse_streak(streak)
        try:
            if call.priorities is not None:
                with self._stopwatch.timing("replay"):
                    self.feed.update_priorities(call.drawn, call.priorities)
        finally:
            if self._settings.publishes:
                self._message = self._as_message(self._snapshot_of(call.state, steps))

    def _groups(self, names: Iterable[str], copy: Copy) -> dict[str, Variables]:
        return self.on_host(lambda state: state.groups(names, copy))

    def _snapshot_of(self, state: LearnerState, steps: int) -> Snapshot:
        """On an accelerator, for an actor in this process, the parameters stay where they are."""
        groups = state.groups(self._settings.acting_groups, self._settings.acting_copy)
        devices = self.compiled.devices
        if devices.are_accelerators and not self._settings.publishes:
            return Snapshot(steps, _flattened_on_device(devices.on_first(groups)))
        return Snapshot(steps, _flattened(devices.first_replica(groups), np))

    def _as_message(self, snapshot: Snapshot) -> bytes:
        priorities = {name: table.max_priority for name, table in self.feed.table.by_name.items()}
        return snapshot._replace(max_priorities=priorities).to_bytes()

    @property
    def _state(self) -> LearnerState:
        """Placed on first use, so a learner that is restored first never pays for initialising."""
        if self._held is None:
            self._held = self.compiled.devices.replicate(self.on_host())
        return self._held

    @property
    def _progress(self) -> float:
        done = self.steps if self._settings.is_offline else self._scheduled_steps
        return min(done / self._settings.total_steps, 1.0)

    def _advance_schedule(self, env_steps: int | None) -> None:
        """A call is scheduled by the steps before its batch: the first is at a rate's peak, and none at its end."""
        total, is_own_count = self._settings.total_steps, env_steps is None and not self._settings.is_offline
        env_steps = self.feed.table.env_steps if env_steps is None else env_steps
        if env_steps < total:
            self._scheduled_steps = env_steps
        elif env_steps > 1.1 * total and is_own_count:
            self._warn_once(
                f"the loop is past steps={total:,}, where schedules end. Build with the steps that you take."
            )

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)


def _flattened(groups: dict[str, Variables], xp: Any = jnp) -> Vectors:
    return Vectors({name: flatten_leaves(each, xp) for name, each in groups.items()})


_flattened_on_device = jax.jit(_flattened)

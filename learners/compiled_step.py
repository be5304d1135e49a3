"""`sgd_step`, pmapped and compiled for one shape of batch. It holds no state, so learners can share it."""

import functools
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ..configs.agent import NetworkConfig, check_batch_divides
from ..configs.settings import settings_of
from ..replay.footprint import check_room
from ..replay.items import Item, select
from ..runtime.errors import TroupeError
from ..runtime.xla.compiling import FOR_UPDATES, RUN_ONCE, compile_for_cpu
from .devices import Devices
from .layout import Variables, flatten_leaves, is_whole, unflatten_leaves
from .metrics import Metrics, MetricTotals
from .peers import ALONE, Peers
from .recipe import Recipe
from .sgd_step import Batches, Counts, LearnerState, SGDStep

COPIES = ("params", "targets", "averages")
_ROWS_PER_MEASUREMENT = 1024


class CompiledStep:
    """Making one traces the step, which checks the losses. The first call compiles it, unless `compile` has.

    `items_per_batch` and `items_per_call` are this process's share.
    """

    def __init__(
        self,
        recipe: Recipe,
        blank: Item,
        devices: int,
        weighted: bool,
        traces: bool = True,
        peers: Peers = ALONE,
        own_cpu: Any = None,
    ) -> None:
        self._config, self.schedule = recipe.config, recipe.schedule
        self.devices = Devices(devices, peers, own_cpu)
        self.sgd_step = SGDStep(recipe, self.devices.axis_name)
        self.layouts = self.sgd_step.layouts
        self.optional_groups = {name for name, group in recipe.groups.items() if group.optional}
        # Accumulation draws several batches for an update, or, within an epoch, several minibatches.
        schedule, accumulate = self.schedule, self._config.accumulate
        self.items_per_batch = schedule.batch_size // peers.count * (1 if schedule.shuffles else accumulate)
        self.items_per_call = self.items_per_batch * schedule.batches_per_call
        self.updates_per_batch = schedule.epochs * schedule.minibatches // accumulate if schedule.shuffles else 1
        self.updates_per_call = schedule.batches_per_call * self.updates_per_batch
        check_batch_divides(schedule.batch_size, peers.count, devices)
        if schedule.shuffles and weighted:
            raise TroupeError("prioritised replay cannot be combined with epochs or minibatches.")
        self.shapes: LearnerState = jax.eval_shape(self.sgd_step.init, np.zeros(2, np.uint32))
        self._check_fits(blank)
        self.examples = self._check_losses(blank)
        # A call that fails in another process must leave this one a state to save.
        self._uses_up_state = not self.devices.are_accelerators and peers.count == 1
        self._pmapped = self.devices.pmap(
            self._step_everywhere if peers.count > 1 else self.sgd_step, self._uses_up_state
        )
        self._lower = functools.cache(functools.partial(self._trace, blank, weighted))
        if traces:  # the compiled loop traces it as part of its own program
            self._lower()
        self._init = jax.jit(self.sgd_step.init, compiler_options=RUN_ONCE)
        self._measure = self.devices.pmap(self.sgd_step.measure)
        self._compiled: Any = None
        self._compiling = threading.Lock()

    def network_settings(self) -> dict[str, Any]:
        """Under others, the same weights might fit, and mean something else."""
        return {name: getattr(self._config, name) for name in settings_of(NetworkConfig)}

    def initial_state(self, seed: Sequence[int]) -> LearnerState:
        """On the host."""
        return jax.device_get(self._init(np.random.SeedSequence(list(seed)).generate_state(2)))

    def stored_form(self, state: LearnerState) -> dict[str, Any]:
        """A state on the host, as dicts and lists of arrays. Each group is a vector, of a type that rounds nothing."""

        def vectors(groups: dict[str, Variables]) -> dict[str, np.ndarray]:
            wide = {name for name in groups if any(map(is_whole, jax.tree.leaves(groups[name])))}
            return {n: flatten_leaves(groups[n], np, np.float64 if n in wide else np.float32) for n in groups}

        return {copy: vectors(getattr(state, copy)) for copy in COPIES} | {
            "optimizers": {name: jax.tree.leaves(each) for name, each in state.optimizers.items()},
            "key": state.key,
            "counts": np.array(state.counts, np.int32),
        }

    def from_stored_form(self, stored: Mapping[str, Any]) -> LearnerState:
        """On the host."""
        shapes = self.shapes
        found = [jax.tree.map(np.shape, {copy: stored[copy] for copy in COPIES})]
        needed = [{copy: {name: (self.layouts[name].size,) for name in getattr(shapes, copy)} for copy in COPIES}]
        found += map(np.shape, optimizers := jax.tree.leaves(stored["optimizers"]))
        if found != [*needed, *(leaf.shape for leaf in jax.tree.leaves(shapes.optimizers))]:
            raise TroupeError("the checkpoint does not fit the networks or optimiser that the config now describes.")
        params, targets, averages = (
            jax.tree.map(unflatten_leaves, dict(stored[copy]), getattr(shapes, copy)) for copy in COPIES
        )
        optimizers = jax.tree.unflatten(jax.tree.structure(shapes.optimizers), optimizers)
        counts = Counts(*np.asarray(stored["counts"], np.int32))
        return LearnerState(params, targets, averages, optimizers, stored["key"], counts)

    def compile(self) -> None:
        with self._compiling:
            if self._compiled is None and self.devices.peers.count > 1:
                self._lower().compile()
                self._compiled = self._pmapped  # which finds that, and unlike it takes each process's own arrays
            self._compiled = self._compiled or compile_for_cpu(self._lower(), FOR_UPDATES)

    def __call__(
        self, state: LearnerState, items: Item, weights: Any, progress: float, seed: Sequence[int]
    ) -> tuple[LearnerState, Metrics, jax.Array | None]:
        """Start to learn from `items_per_call` items. There are priorities only if `weights` came.

        Alone on a CPU, this uses up `state`. An accelerator keeps it, to be read while the next call runs.
        """
        self.compile()
        call = functools.partial(self._compiled, state, self._batches(items, weights, progress, seed))
        state, metrics, priorities = self.devices.peers.compute(call)
        return state, metrics, None if weights is None else priorities

    def refuse_streak(self, streak: int) -> None:
        if streak >= self._config.max_skipped_updates:
            limit = self._config.skip_gradient_norm
            cause = "not finite" + (f", or above skip_gradient_norm ({limit:g})" if limit else "")
            raise TroupeError(
                f"{streak} updates in a row were skipped, because their loss or gradient was {cause}. "
                "Check the loss and the scale of rewards and observations, or start anew with a lower learning rate."
            )

    def measure(self, state: LearnerState, items: Item, progress: float) -> dict[str, float]:
        """The losses on `items`, with no update. Every device takes the same rows."""
        totals, size = MetricTotals(), items.size // -(-items.size // _ROWS_PER_MEASUREMENT)
        for start in range(0, items.size - size + 1, size):
            inputs = (select(items, slice(start, start + size)), np.float32(progress))
            totals.add(self._measure(state, *self.devices.replicate(inputs)))
        return totals.take()

    def _trace(self, blank: Item, weighted: bool) -> Any:
        zeros = jax.tree.map(lambda leaf: np.zeros((self.items_per_call, *leaf.shape), leaf.dtype), blank)
        batches = self._batches(zeros, np.ones(self.items_per_call, np.float32) if weighted else None, 0.0, [0])
        state = self.devices.replicate(jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), self.shapes))
        return self._pmapped.lower(state, batches)

    def _step_everywhere(self, state: LearnerState, batches: Batches) -> tuple[LearnerState, Metrics, Any]:
        """With metrics of the whole batch, since the host reads only its own devices'."""
        state, metrics, priorities = self.sgd_step(state, batches)
        return state, jax.lax.pmean(metrics, self.devices.axis_name), priorities

    def _check_fits(self, blank: Item) -> None:
        """Before anything is allocated. Both sizes are the least that an update needs."""
        free = self.devices.free_bytes()
        state = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self.shapes))
        # Gradients and updates take about as much again.
        check_room("training these networks", 2 * state, free, "Lower hidden_sizes, or use a smaller network.")
        item = sum(leaf.nbytes for leaf in jax.tree.leaves(blank))
        widths = 0 if self._config.network else sum(self._config.hidden_sizes)
        activations = self.schedule.batch_size // self.schedule.minibatches * np.size(blank.reward) * widths * 4
        self.bytes_for_batches = needed = (self.items_per_call * item + activations) // self.devices.total
        cure = "Lower batch_size or updates_per_call, or for an on-policy agent num_envs or sequence_length."
        check_room(f"learning from {self.items_per_call:,} items at once", needed, free, cure)

    def _check_losses(self, blank: Item) -> int:
        """Return the number of examples on one device after `prepare`."""
        devices, schedule, accumulate = self.devices.total, self.schedule, self._config.accumulate
        examples = 0

        def check(state: LearnerState, items: Any) -> None:
            nonlocal examples
            _, items, _ = self.sgd_step.prepare(state, items, jax.numpy.zeros(()))
            examples = len(jax.tree.leaves(items)[0])
            if examples % schedule.minibatches:
                among = f"{schedule.minibatches} minibatches" + (f" on {devices} devices" if devices > 1 else "")
                raise TroupeError(f"a batch of {examples * devices} does not divide among {among}.")
            self.sgd_step.check(state, select(items, slice(examples // schedule.minibatches)))

        if schedule.shuffles and schedule.minibatches % accumulate:
            raise TroupeError(f"minibatches ({schedule.minibatches}) must be a multiple of accumulate ({accumulate}).")
        items = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct((schedule.batch_size // devices, *leaf.shape), leaf.dtype), blank
        )
        axes = [(self.devices.axis_name, devices)] if self.devices.axis_name else None
        jax.make_jaxpr(check, axis_env=axes)(self.shapes, items)
        return examples

    def _batches(self, items: Item, weights: np.ndarray | None, progress: float, seed: Sequence[int]) -> Batches:
        schedule, devices, order = self.schedule, self.devices.count, None
        if schedule.shuffles:
            # On the host, because a shuffle takes longer to compile than everything else in the step.
            shape = (self.devices.total, schedule.batches_per_call, schedule.epochs, self.examples)
            rows = np.broadcast_to(np.arange(self.examples, dtype=np.int32), shape)
            order = np.random.default_rng(list(seed)).permuted(rows, axis=-1)
            own = order[self.devices.peers.index * devices :][:devices]
            order = own.reshape(devices, schedule.batches_per_call, self.updates_per_batch, -1)
        items, weights = self.devices.split((items, weights), schedule.batches_per_call)
        return Batches(items, weights, order, np.full(devices, progress, np.float32))

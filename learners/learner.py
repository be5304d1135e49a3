"""Hold the learner's state on its devices, and feed the pmapped `sgd_step`."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from ..replay.items import Item, select
from ..runtime.errors import TroupeError
from ..runtime.xla import compile_for_cpu
from .devices import Devices
from .layout import Vectors
from .metrics import MetricTotals
from .recipe import Recipe
from .sgd_step import Batches, LearnerState, SGDStep

_ROWS_PER_MEASUREMENT = 1024
# Each takes about a tenth off an update or its compilation.
_CPU_OPTIONS = {
    "xla_cpu_copy_insertion_use_region_analysis": True,  # fewer copies of the state inside the scan
    "xla_cpu_prefer_vector_width": 512,
    "xla_disable_hlo_passes": "tree_reduction_rewriter",  # it makes three kernels of every small sum
}


class Learner:
    """Making one traces the step, which checks the losses. `compile` and `initialize` then make it ready."""

    def __init__(self, recipe: Recipe, blank: Item, devices: int, seed: Sequence[int], weighted: bool) -> None:
        self._config, self._schedule, self._seed = recipe.config, recipe.schedule, list(seed)
        self._devices = Devices(devices)
        self._sgd_step = SGDStep(recipe, self._devices.axis_name)
        self.layouts = self._sgd_step.layouts
        self.steps = self.skipped = 0
        self.metrics = MetricTotals()
        # Accumulation draws several batches for an update, or, within an epoch, several minibatches.
        schedule, accumulate = self._schedule, self._config.accumulate
        self.items_per_batch = schedule.batch_size * (1 if schedule.shuffles else accumulate)
        self.items_per_call = self.items_per_batch * schedule.batches_per_call
        if schedule.batch_size % devices:
            raise TroupeError(
                f"a batch of {schedule.batch_size} does not divide among {devices} devices. "
                f"Make batch_size, or for PPO num_envs, a multiple of {devices}."
            )
        if schedule.shuffles and weighted:
            raise TroupeError("prioritised replay cannot be combined with epochs or minibatches.")
        self._shapes = jax.eval_shape(self._sgd_step.init, np.zeros(2, np.uint32))
        self._examples = self._check_losses(blank)
        zeros = jax.tree.map(lambda leaf: np.zeros((self.items_per_call, *leaf.shape), leaf.dtype), blank)
        batches = self._batches(zeros, np.ones(self.items_per_call, np.float32) if weighted else None, 0.0)
        state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), self._shapes)
        self._state: LearnerState = self._devices.replicate(state)
        self._lowered = self._devices.pmap(self._sgd_step, donate_first=True).lower(self._state, batches)
        self._measure = self._devices.pmap(self._sgd_step.measure)
        self._compiled: Any = None

    def initialize(self) -> None:
        key_data = np.random.SeedSequence(self._seed).generate_state(2)
        # It runs once, so optimising it would cost more than it saves.
        init = jax.jit(self._sgd_step.init, compiler_options={"xla_backend_optimization_level": 0})
        self._state = self._devices.replicate(jax.device_get(init(key_data)))

    def compile(self) -> None:
        self._compiled = self._compiled or compile_for_cpu(self._lowered, _CPU_OPTIONS)

    @property
    def updates_per_call(self) -> int:
        schedule = self._schedule
        per_batch = schedule.epochs * schedule.minibatches // self._config.accumulate if schedule.shuffles else 1
        return schedule.batches_per_call * per_batch

    def step(self, items: Item, weights: np.ndarray | None, progress: float) -> np.ndarray | None:
        """Learn from `items_per_call` items. Return their priorities if `weights` came with them."""
        self.compile()
        self._state, metrics, priorities = self._compiled(self._state, self._batches(items, weights, progress))
        self.metrics.add(metrics)
        self.steps, self.skipped, streak = self._devices.first_replica(self._state.counts).tolist()
        if streak >= self._config.max_skipped_updates:
            limit = self._config.skip_gradient_norm
            cause = "not finite" + (f", or above skip_gradient_norm ({limit:g})" if limit else "")
            raise TroupeError(
                f"{streak} updates in a row were skipped, because their loss or gradient was {cause}. "
                "Check the loss and the scale of rewards and observations, or start anew with a lower learning rate."
            )
        return None if priorities is None or weights is None else self._devices.join(priorities)

    def measure(self, items: Item, progress: float) -> dict[str, float]:
        """The losses on `items`, with no update. Every device takes the same rows."""
        totals, size = MetricTotals(), items.size // -(-items.size // _ROWS_PER_MEASUREMENT)
        for start in range(0, items.size - size + 1, size):
            inputs = (select(items, slice(start, start + size)), np.float32(progress))
            totals.add(self._measure(self._state, *self._devices.replicate(inputs)))
        return totals.take()

    def params(self, groups: Iterable[str], prefer: str = "params") -> Vectors:
        """Flat copies of these groups: their `targets` or `averages` if preferred and kept."""
        vectors = self._state.params | getattr(self._state, prefer)
        return self._devices.first_replica({name: vectors[name] for name in groups})

    def params_sha256(self) -> str:
        vectors = self.params(self.layouts)
        return hashlib.sha256(b"".join(vectors[name].tobytes() for name in sorted(vectors))).hexdigest()

    def state(self) -> dict[str, Any]:
        state = self._devices.first_replica(self._state)
        optimizers = {name: jax.tree.leaves(optimizer) for name, optimizer in state.optimizers.items()}
        return state._asdict() | {"optimizers": optimizers}

    def restore(self, saved: dict[str, Any]) -> None:
        state = LearnerState(**saved)
        leaves, structure = jax.tree.flatten(self._shapes)
        if [leaf.shape for leaf in jax.tree.leaves(state)] != [leaf.shape for leaf in leaves]:
            raise TroupeError("the checkpoint does not fit the networks or optimiser that the config now describes.")
        self.steps, self.skipped, _ = state.counts.tolist()
        state = state._replace(counts=np.array([self.steps, self.skipped, 0], np.int32))  # type: ignore[arg-type]
        self._state = self._devices.replicate(jax.tree.unflatten(structure, jax.tree.leaves(state)))

    def _check_losses(self, blank: Item) -> int:
        """Return the number of examples on one device after `prepare`."""
        devices, schedule, accumulate = self._devices.count, self._schedule, self._config.accumulate
        examples = 0

        def check(state: LearnerState, items: Any) -> None:
            nonlocal examples
            _, items, _ = self._sgd_step.prepare(state, items, jax.numpy.zeros(()))
            examples = len(jax.tree.leaves(items)[0])
            if examples % schedule.minibatches:
                among = f"{schedule.minibatches} minibatches" + (f" on {devices} devices" if devices > 1 else "")
                raise TroupeError(f"a batch of {examples * devices} does not divide among {among}.")
            self._sgd_step.check(state, select(items, slice(examples // schedule.minibatches)))

        if schedule.shuffles and schedule.minibatches % accumulate:
            raise TroupeError(f"minibatches ({schedule.minibatches}) must be a multiple of accumulate ({accumulate}).")
        items = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct((schedule.batch_size // devices, *leaf.shape), leaf.dtype), blank
        )
        axes = [(self._devices.axis_name, devices)] if self._devices.axis_name else None
        jax.make_jaxpr(check, axis_env=axes)(self._shapes, items)
        return examples

    def _batches(self, items: Item, weights: np.ndarray | None, progress: float) -> Batches:
        schedule, devices, order = self._schedule, self._devices.count, None
        if schedule.shuffles:
            # On the host, because a shuffle takes longer to compile than everything else in the step.
            shape = (devices, schedule.batches_per_call, schedule.epochs, self._examples)
            rows = np.broadcast_to(np.arange(self._examples, dtype=np.int32), shape)
            order = np.random.default_rng([*self._seed, self.steps]).permuted(rows, axis=-1)
            order = order.reshape(*shape[:2], self.updates_per_call // schedule.batches_per_call, -1)
        items, weights = self._devices.split((items, weights), schedule.batches_per_call)
        return Batches(items, weights, order, np.full(devices, progress, np.float32))

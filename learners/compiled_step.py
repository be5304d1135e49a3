"""Checks `sgd_step`, and compiles it for the devices and for one shape of batch."""

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from ..configs.agent import NetworkConfig, check_batch_divides
from ..configs.settings import settings_of
from ..replay.footprint import check_room
from ..replay.items import Item, select
from ..runtime.errors import TroupeError
from ..runtime.xla.compiling import FOR_UPDATES, RUN_ONCE, compile_for_cpu, start_compiling
from ..runtime.xla.threefry import lower_unrolled
from .debugging.eager import eagerly, probing, silenced, zeros_like
from .debugging.watching import NotFiniteError
from .devices import Devices, on_one_device
from .layout import Variables, flatten_leaves, is_whole, unflatten_leaves
from .metrics import Metrics, MetricTotals
from .peers import ALONE, Peers
from .recipe import Recipe
from .sgd_step import Batches, Counts, LearnerState, SGDStep

COPIES = ("params", "targets", "averages")
_ROWS_PER_MEASUREMENT = 1024


class CompiledStep:
    """The compiled `sgd_step`, with the shapes of its state and batches. It holds no state, so learners can share it.

    Making one checks the losses. `items_per_batch` and `items_per_call` count this process's share.
    """

    def __init__(
        self,
        recipe: Recipe,
        blank: Item,
        devices: int,
        weighted: bool,
        peers: Peers = ALONE,
        own_cpu: Any = None,
        debug: bool = False,
    ) -> None:
        self._recipe, self._config, self.schedule, self._debug = recipe, recipe.config, recipe.schedule, debug
        self.devices = Devices(devices, peers, own_cpu)
        self.sgd_step = SGDStep(recipe, self.devices.axis_name)
        self.layouts = self.sgd_step.layouts
        self.network_settings = {name: getattr(recipe.config, name) for name in settings_of(NetworkConfig)}
        self._optional_groups = {name for name, group in recipe.groups.items() if group.optional}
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
        self._init: Future[Any] | None = None
        self.examples = self._check_losses(blank)
        # The state is donated only on a lone CPU. An accelerator's is read while the next call runs, and a call
        # that fails in another process must leave this one a state to save.
        donates = not self.devices.are_accelerators and peers.count == 1
        self._pmapped = self.devices.pmap(self.sgd_step, donates)
        # `trace()` shows the faults that only the whole step has. The compiled loop traces it in its own program.
        self.trace = functools.cache(functools.partial(self._trace, blank, weighted))
        measure = self.sgd_step.measure
        self._measure = eagerly(on_one_device(measure)) if debug else self.devices.pmap(measure)
        self._compiled: Callable[..., Any] | None = eagerly(on_one_device(self.sgd_step)) if debug else None
        self._compiling = threading.Lock()

    def start_compiling_init(self) -> Future[Any]:
        """Compiles the program that makes the first state. Called before `trace`, it is ready when that is done."""
        if self._init is None:
            self._init = start_compiling(lower_unrolled(jax.jit(self.sgd_step.init), np.zeros(2, np.uint32)), RUN_ONCE)
        return self._init

    def initial_state(self, seed: Sequence[int]) -> LearnerState:
        return jax.device_get(
            self.start_compiling_init().result()(np.random.SeedSequence(list(seed)).generate_state(2))
        )

    def stored_form(self, state: LearnerState) -> dict[str, Any]:
        """Returns a state as dicts and lists of arrays. Each group is one vector, of a type that rounds nothing."""

        def vector(group: Variables) -> np.ndarray:
            return flatten_leaves(group, np, np.float64 if any(map(is_whole, jax.tree.leaves(group))) else np.float32)

        return {copy: {name: vector(each) for name, each in getattr(state, copy).items()} for copy in COPIES} | {
            "optimizers": {name: jax.tree.leaves(each) for name, each in state.optimizers.items()},
            "key": state.key,
            "counts": np.array(state.counts, np.int32),
        }

    def from_stored_form(self, stored: Mapping[str, Any], seed: Sequence[int]) -> LearnerState:
        """Returns the state that was stored. Optional groups that it lacks are initialised from `seed`."""
        shapes, copies = self.shapes, {copy: dict(stored[copy]) for copy in COPIES}
        if lacking := self._optional_groups - stored["params"].keys():
            fresh = self.stored_form(self.initial_state(seed))
            for copy in ("params", "targets"):
                copies[copy] |= {name: each for name, each in fresh[copy].items() if name in lacking}
        if missing := sorted(shapes.params.keys() - copies["params"].keys()):
            cure = " It was saved with normalize_rewards=False." if missing[0] in ("reward_size", "returns") else ""
            raise TroupeError(f"the checkpoint does not fit this agent: it has no group '{missing[0]}'.{cure}")
        optimizers = jax.tree.leaves(stored["optimizers"])
        sizes = {copy: {name: (self.layouts[name].size,) for name in getattr(shapes, copy)} for copy in COPIES}
        needed = (sizes, [leaf.shape for leaf in jax.tree.leaves(shapes.optimizers)])
        if jax.tree.map(np.shape, (copies, optimizers)) != needed:
            raise TroupeError("the checkpoint does not fit the networks or optimiser that the config now describes.")
        return LearnerState(
            **{copy: jax.tree.map(unflatten_leaves, copies[copy], getattr(shapes, copy)) for copy in COPIES},
            optimizers=jax.tree.unflatten(jax.tree.structure(shapes.optimizers), optimizers),
            key=stored["key"],
            counts=Counts(*np.array([*stored["counts"][:2], 0], np.int32)),  # A streak of skipped updates starts anew.
        )

    def compile(self) -> Callable[[LearnerState, Batches], tuple[LearnerState, Metrics, Any]]:
        """Returns `sgd_step` for all devices. Only the first call compiles it."""
        peers = self.devices.peers
        with self._compiling:
            if self._compiled is None and peers.count > 1:
                self.trace().compile()  # `pmap` finds this in its cache, and also joins the processes' arrays.
                self._compiled = lambda *inputs: peers.compute(functools.partial(self._pmapped, *inputs))
            self._compiled = self._compiled or compile_for_cpu(self.trace(), FOR_UPDATES)
        return self._compiled

    def batches(self, items: Item, weights: Any, progress: float, seed: Sequence[int]) -> Batches:
        """Returns the input of one call, from items [batches, B] and their importance weights, if any."""
        schedule, devices, order = self.schedule, self.devices.count, None
        if schedule.shuffles:
            # The host shuffles, because a shuffle takes longer to compile than everything else in the step.
            shape = (self.devices.total, schedule.batches_per_call, schedule.epochs, self.examples)
            rows = np.broadcast_to(np.arange(self.examples, dtype=np.int32), shape)
            order = np.random.default_rng(list(seed)).permuted(rows, axis=-1)
            own = order[self.devices.peers.index * devices :][:devices]
            order = own.reshape(devices, schedule.batches_per_call, self.updates_per_batch, -1)
        if isinstance(items.reward, np.ndarray):  # Batches that were drawn on the devices are split already.
            items, weights = self.devices.split((items, weights))
        return Batches(items, weights, order, np.full(devices, progress, np.float32))

    def refuse_streak(self, streak: int, last_call: Callable[[], tuple[LearnerState, Batches]]) -> None:
        """Stops a run that skips its updates. `last_call()` gives the state on the host, and the latest batches.

        A skipped update leaves the parameters as they were, so making that call again shows what has failed.
        """
        if streak < self._config.max_skipped_updates:
            return
        skipped, (state, batches) = f"{streak} updates in a row were skipped", jax.device_get(last_call())
        updates = max(state.counts.updates - self.updates_per_call, 0)
        state = state._replace(counts=Counts(*np.array([updates, 0, 0], np.int32)))
        try:
            with silenced():
                for device in range(self.devices.count):
                    eagerly(SGDStep(self._recipe, None))(state, select(batches, device))
        except NotFiniteError as error:
            error.args = (f"{skipped}, because {error}",)
            raise error from None
        limit = self._config.skip_gradient_norm
        cause = f"gradient was above skip_gradient_norm ({limit:g})" if limit else "loss or gradient was not finite"
        raise TroupeError(
            f"{skipped}, because their {cause}. When they were made again without compiling, every value was finite. "
            "Check the scale of the loss, or start anew with a lower learning rate or --products float32."
        )

    def measure(self, state: LearnerState, items: Item, progress: float) -> dict[str, float]:
        """Returns the losses on `items`, and makes no update. Every device takes the same rows."""
        totals, size = MetricTotals(), items.size // -(-items.size // _ROWS_PER_MEASUREMENT)
        for start in range(0, items.size - size + 1, size):
            inputs = (select(items, slice(start, start + size)), np.float32(progress))
            totals.add(self._measure(state, *self.devices.replicate(inputs)))
        return totals.take()

    def _trace(self, blank: Item, weighted: bool) -> Any:
        shape = (self.schedule.batches_per_call, self.items_per_batch)
        zeros = jax.tree.map(lambda leaf: np.zeros((*shape, *leaf.shape), leaf.dtype), blank)
        batches = self.batches(zeros, np.ones(shape, np.float32) if weighted else None, 0.0, [0])
        state = self.devices.replicate(zeros_like(self.shapes))
        return self._pmapped.lower(state, batches)

    def _check_fits(self, blank: Item) -> None:
        """Refuses networks or batches for which even the least memory that an update needs is lacking."""
        free = self.devices.free_bytes()
        state = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self.shapes))
        cure = "Lower hidden_sizes, or use a smaller network."
        # Gradients and updates take about as much again as the state.
        check_room("training these networks needs over", 2 * state, free, cure)
        item = sum(leaf.nbytes for leaf in jax.tree.leaves(blank))
        widths = 0 if self._config.network else sum(self._config.hidden_sizes)
        activations = self.schedule.batch_size // self.schedule.minibatches * np.size(blank.reward) * widths * 4
        self.bytes_for_batches = needed = (self.items_per_call * item + activations) // self.devices.total
        cure = "Lower batch_size or updates_per_call, or for an on-policy agent num_envs or sequence_length."
        check_room(f"learning from {self.items_per_call:,} items at once needs over", needed, free, cure)

    def _check_losses(self, blank: Item) -> int:
        """Traces each loss to check it, and returns the number of examples on one device after `prepare`."""
        devices, schedule, accumulate = self.devices.total, self.schedule, self._config.accumulate
        if schedule.shuffles and schedule.minibatches % accumulate:
            raise TroupeError(f"minibatches ({schedule.minibatches}) must be a multiple of accumulate ({accumulate}).")
        items = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct((schedule.batch_size // devices, *leaf.shape), leaf.dtype), blank
        )
        if self._debug:
            with probing():
                return eagerly(self.sgd_step.check_losses)(self.initial_state([0]), zeros_like(items))
        axes = [(self.devices.axis_name, devices)] if self.devices.axis_name else None
        examples: list[int] = []
        check = jax.make_jaxpr(lambda *inputs: examples.append(self.sgd_step.check_losses(*inputs)), axis_env=axes)
        check(self.shapes, items)
        return examples[0]

"""Traces and compiles the rounds of a batch of runs, on all devices."""

from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import numpy as np

from ....actors.scanned import Acting, StepCount, Streams
from ....agents.building.plan import Plan
from ....learners.debugging.eager import eagerly
from ....learners.devices import on_one_device
from ....learners.sgd_step import Counts, LearnerState
from ....replay.device.table import DeviceTable
from ....runtime.errors import TroupeError
from ....runtime.xla.compiling import FOR_COMPILED_RUNS, FOR_UPDATES, RUN_ONCE, start_compiling
from ....runtime.xla.threads import has_several_threads
from ....runtime.xla.threefry import lower_unrolled
from .round import Round, RoundsDone, RunState, RunStreams
from .schedule import RoundSchedule, RoundShape

_RUNS = "runs"  # the name of `vmap`'s axis


class NeedsValuesError(Exception):
    """The agent's Python needs the value of a hyperparameter, as in `if config.scale > 0`, and got an array."""


class Outcome(NamedTuple):
    """Holds all that the host reads of a call. These are copies, since the state is donated to the next call."""

    done: RoundsDone
    counts: Counts
    sizes: dict[str, Any]  # these two are by table
    max_priorities: dict[str, Any]
    faults: Any  # for `PureBatch.check`


class Program:
    """Advances `size` runs like the planned one, which may differ in their state and in their `hyperparameters`."""

    def __init__(
        self,
        plan: Plan,
        shape: RoundShape,
        table: DeviceTable,
        hyperparameters: Mapping[str, np.float32],
        size: int,
    ) -> None:
        self._plan, self._shape, self._size, env = plan, shape, size, plan.traced_environment
        self._stores = {name: each.store.shape for name, each in table.tables.items()}
        plain = Round(plan, shape, self._stores)
        every_device = RunStreams.of([0], count := plan.step.devices.count).acting, StepCount.of(0, count)
        self._start = env and start_compiling(
            lower_unrolled(jax.jit(jax.vmap(plain.actor.start)), *every_device), RUN_ONCE
        )
        streams = jax.tree.map(np.squeeze, RunStreams.of([0], 1))
        acting = jax.eval_shape(plain.actor.start, streams.acting, StepCount.of(0)) if env else None
        stores = {name: each.store.empty() for name, each in table.tables.items()}
        rounds = np.zeros(shape.rounds, np.int32)
        schedule = RoundSchedule(
            np.int32(0), rounds, rounds, np.zeros((shape.rounds, shape.calls), np.float32), np.float32(0)
        )
        inputs = ((streams, acting, stores), plan.step.shapes, schedule, dict(hyperparameters))
        self.input_shapes = plan.step.devices.shapes_of(inputs, *([size] if size > 1 else []))

    def start_compiling(self) -> "Program":
        """Traces the program, which checks the losses, and then compiles it on a thread of its own."""
        if self._plan.debug:
            self._compiling: Future[Any] = Future()
            self._compiling.set_result(eagerly(on_one_device(self.play)))
            return self
        # The learner's state is not donated, so that it can be saved whatever becomes of a call.
        try:
            lowered = lower_unrolled(self._plan.step.devices.pmap(self.play, donate_first=True), *self.input_shapes)
        except (TypeError, ValueError, AssertionError, TroupeError) as error:  # as JAX, NumPy and chex refuse arrays
            if self.input_shapes[-1]:
                raise NeedsValuesError from error
            raise
        self._compiling = start_compiling(lowered, _compiler_options(self._plan))
        return self

    def start(self, streams: Streams, count: StepCount) -> Acting:
        """Starts new episodes for one run, and returns them on the host."""
        assert self._start
        return jax.device_get(self._start.result()(streams, count))

    def wait_until_compiled(self) -> None:
        self._compiling.result()

    def __call__(self, state: RunState, schedule: RoundSchedule, hyperparameters: Any) -> tuple[RunState, Outcome]:
        """All of `state` but the learner's is donated."""
        return self._compiling.result()(tuple(state[1:]), state.learner, schedule, hyperparameters)

    def play(self, *inputs: Any) -> tuple[RunState, Outcome]:
        """Plays the scheduled rounds of every run, on one device."""
        return (jax.vmap(self._play, axis_name=_RUNS) if self._size > 1 else self._play)(*inputs)

    def _play(
        self, rest: Any, learner: LearnerState, schedule: RoundSchedule, hyperparameters: dict[str, Any]
    ) -> tuple[RunState, Outcome]:
        axis = _RUNS if self._size > 1 else None
        round = Round(self._plan, self._shape, self._stores, hyperparameters, axis)
        state, done = round.play(RunState(learner, *rest), schedule)
        sizes = {name: each.size for name, each in state.stores.items()}
        max_priorities = {name: each.max_priority for name, each in state.stores.items()}
        faults = state.acting and (state.acting.environments.fault, state.acting.environments.steps)
        return state, Outcome(done, state.learner.counts, sizes, max_priorities, faults)


def _compiler_options(plan: Plan) -> Mapping[str, Any]:
    """Chooses the library for a compiled run's products on a CPU.

    YNNPACK is faster on one thread, and alone has bfloat16. Eigen is faster for a large run on several threads.
    """
    is_threaded = has_several_threads() and not plan.has_small_updates
    return FOR_COMPILED_RUNS if is_threaded and plan.config.products == "float32" and not plan.data else FOR_UPDATES

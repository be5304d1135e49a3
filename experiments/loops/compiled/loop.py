"""The host's side of a compiled run: plan a call, wait for it, and count what it did."""

import contextlib
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from ....agents.blueprint import Blueprint
from ....learners import Learner
from ....learners.sgd_step import LearnerState
from ....replay.device.ring import Contents
from ....replay.device.table import DeviceTable
from ....runtime.errors import TroupeError, warn
from ....runtime.interrupts import Interrupts
from ....runtime.seeds import Stream
from ....runtime.xla import FOR_COMPILED_RUNS, RUN_ONCE, compile_for_cpu
from ...sharing import Shared
from ..loop import Loop, Report
from .episodes import report_of
from .plan import Budget, Plan, Planner, Position
from .program import Acting, Outcome, Program, RunState, Streams


class Called(NamedTuple):
    state: RunState
    outcome: Outcome
    numbers: Any  # the learner's counts, the environments' faults, and the largest priority
    scheduled: list[int]  # of the plan that was carried out


class Compiled(Loop):
    _program_name = "program"

    def __init__(
        self,
        blueprint: Blueprint,
        program: Program,
        learner: Learner,
        table: DeviceTable,
        interrupts: Interrupts,
        closing: contextlib.ExitStack,
        shared: Shared,
        env_steps: int = 0,
        saved: dict[str, Any] | None = None,
    ) -> None:
        self._run, self._step, self._program = blueprint.run, blueprint.step, program
        self._learner, self._table, self._interrupts = learner, table, interrupts
        self._devices, self._stopwatch = blueprint.step.devices, blueprint.stopwatch
        self._planner = Planner(program.window, program.width, self._step.items_per_call, self._run.steps)
        self._budget, self._most_skipped = Budget(), blueprint.config.max_skipped_updates
        self._fault: TroupeError | None = None
        self._threads = ThreadPoolExecutor(2, "compiled")  # the main one stays free to take signals
        closing.callback(self._threads.shutdown, wait=False, cancel_futures=True)
        # After a fault or a stretch in another loop there is nothing to restore, and numbers must not repeat.
        self._streams = Streams.of((self._run.seed, env_steps, Stream.ENVIRONMENT), self._devices.count)
        self._acting = self._restore(saved)
        self._filled = saved["filled"] if saved and self._acting else 0
        self._compiling = shared.once(self._program_name, lambda: _start_compiling(self._trace(env_steps)))
        # Only now, since these would share Python's lock with the tracing, whereas compiling leaves it free.
        initialising = self._threads.submit(learner.on_devices)
        start = shared.once("start", lambda: jax.jit(jax.vmap(program.start_environments), compiler_options=RUN_ONCE))
        starting = None if self._acting else self._threads.submit(self._start_episodes, start)
        with self._stopwatch.timing(None):  # that thread counts it
            initialising.result()
        if starting:
            self._acting = starting.result()
            if env_steps:
                warn("this checkpoint holds no unfinished episodes for this loop and these devices, so new ones begin.")

    def round(self, env_steps: int) -> Report:
        if self._fault:
            raise self._fault
        plan, scheduled = self._plan(env_steps)
        with self._stopwatch.timing("compiling"):
            call = self._compiling.result()
        if self._interrupts.received:
            return Report()
        assert self._acting
        learner, table, started = self._learner, self._table, time.monotonic()
        state = RunState(learner.on_devices(), self._acting, table.contents)
        self._acting, self.saves_replay = None, False  # the call uses them up
        with self._interrupts.patient(), self._stopwatch.timing("program"):
            state, outcome, (counts, faults, max_priority), scheduled = self._threads.submit(
                self._carry_out, call, state, plan, scheduled
            ).result()
            rounds, steps, calls = (int(each[0]) for each in outcome[:3])
            items, self._filled = self._program.window.after(steps, self._filled)
            width, sampled = self._program.width, calls * self._step.items_per_call
            table.advance(state.replay, items * width, sampled, steps * width, float(max_priority[0]))
            self._acting, self.saves_replay = state.acting, True
            learner.take_over(state.learner, counts[0], outcome.metrics, scheduled[rounds])
        self._budget.adapt(steps, calls, time.monotonic() - started)
        try:
            if faults.any():
                self._program.environments.check(jax.device_get(state.acting.playing.environments))
            self._step.refuse_streak(counts[0, 2])
        except TroupeError as fault:  # raised once the steps before it have been counted
            self._fault, self._acting = fault, None
            return Report(steps * width)
        return report_of(outcome.episodes, steps * width)

    def has_work_left(self) -> bool:
        return bool(self._fault) or not self._learner.inserts_missing()

    def metrics(self) -> dict[str, float]:
        return {"replay/size": self._table.size()}

    def stop(self) -> Report:
        if self._fault:
            raise self._fault
        return Report()

    def state(self) -> dict[str, Any] | None:
        if self._acting is None:
            return None
        return {"compiled": jax.device_get(jax.tree.leaves(self._acting)), "filled": self._filled}

    def _restore(self, saved: dict[str, Any] | None) -> Acting | None:
        if not saved or "compiled" not in saved:
            return None
        leaves, structure = jax.tree.flatten(self._blank_acting())
        if [(each.shape, each.dtype) for each in saved["compiled"]] != [(each.shape, each.dtype) for each in leaves]:
            return None
        return self._devices.place(jax.tree.unflatten(structure, saved["compiled"]))

    def _blank_acting(self) -> Acting:
        shapes = jax.eval_shape(jax.vmap(self._program.start_environments), self._streams)
        return self._program.blank_acting(self._streams, jax.tree.map(lambda s: np.zeros(s.shape, s.dtype), shapes))

    def _plan(self, env_steps: int) -> tuple[Plan, list[int]]:
        """A plan ends where a row or an evaluation is due, so those come at the same steps however fast it runs."""
        run = self._run
        due = [(env_steps // period + 1) * period for period in (run.log_period, run.eval_period) if period]
        stop_at = min((step for step in due if step < run.steps), default=sys.maxsize)
        start = Position.after(env_steps // self._program.width, self._filled, self._table.cursor)
        scheduled = self._learner.scheduled_steps
        return self._planner.plan(self._table, start, env_steps, scheduled, stop_at, self._budget)

    def _trace(self, env_steps: int) -> Any:
        """This checks the losses too."""
        devices, program = self._devices, self._program
        learner = devices.replicate(jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), self._step.shapes))
        used_up = (self._acting or devices.place(self._blank_acting()), self._table.contents)

        def call(used_up: tuple[Acting, Contents], learner: LearnerState, plan: Plan) -> tuple[RunState, Outcome]:
            return program(RunState(learner, *used_up), plan)

        plan = devices.replicate(self._plan(env_steps)[0])
        return self._lower(call, used_up, learner, plan)

    def _lower(self, call: Callable[..., Any], used_up: Any, learner: Any, plan: Plan) -> Any:
        # The learner's state is not donated, so that it can be saved whatever becomes of a call.
        return self._devices.pmap(call, donate_first=True).lower(used_up, learner, plan)

    def _start_episodes(self, start: Callable[[Streams], Any]) -> Acting:
        environments = jax.device_get(start(self._streams))
        self._program.environments.check(environments)
        return self._devices.place(self._program.blank_acting(self._streams, environments))

    def _carry_out(self, call: Any, state: RunState, plan: Plan, scheduled: list[int]) -> Called:
        """A plan goes to the devices, and a few numbers come back. Nothing else travels."""
        state, outcome = call(state[1:], state.learner, self._devices.replicate(plan))
        return self._fetch(state, outcome, scheduled)

    def _fetch(self, state: RunState, outcome: Outcome, scheduled: list[int]) -> Called:
        numbers = (state.learner.counts, state.acting.playing.environments.fault, state.replay.max_priority)
        outcome, numbers = jax.device_get((outcome, numbers))
        return Called(state, outcome, numbers, scheduled)


def _start_compiling(lowered: Any) -> Future[Any]:
    """On a thread of its own, since other runs may wait for it after this one has ended."""
    thread = ThreadPoolExecutor(1, "compiling")
    compiling = thread.submit(compile_for_cpu, lowered, FOR_COMPILED_RUNS)
    thread.shutdown(wait=False)
    return compiling

"""A batch of runs has one state on the device, and one call advances them all. A single run is a batch of one."""

import collections
import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from ....actors.scanned import StepCount
from ....agents.building.plan import Plan
from ....learners import Learner
from ....learners.sgd_step import LearnerState
from ....replay.device.store import Contents
from ....replay.device.table import DeviceTable
from ....replay.items import select
from ....runtime.fixed_loops import can_end_early
from .program import NeedsValuesError, Outcome, Program
from .program_cache import ProgramCache
from .round import RunState, RunStreams
from .schedule import RoundSchedule, Scheduler

_SECONDS_PER_CALL = 0.25
_MOST_GROWTH = 8


class Called(NamedTuple):
    """Holds one run's part of a device call that has ended."""

    outcome: Outcome
    learner: Callable[[], LearnerState]  # fetches it as the call left it
    scheduled_steps: list[int]


@dataclasses.dataclass(eq=False)
class BatchedRun:
    """Holds the host's state for one of the runs that share a compiled program."""

    plan: Plan
    learner: Learner
    table: DeviceTable
    scheduler: Scheduler
    streams: RunStreams
    acting: Any  # to start from, on the host; None for new episodes
    pause_periods: Sequence[int]  # at which the host may change the run's course, so that no call may go past them
    batch: "RunBatch | None" = None
    unread: collections.deque[Called] = dataclasses.field(default_factory=collections.deque)
    is_present: bool = True
    env_params: dict[str, Any] = dataclasses.field(default_factory=dict)  # all that callbacks have changed


class _Sent(NamedTuple):
    result: Future[tuple[LearnerState, Outcome]]
    scheduled_steps: list[list[int]]  # these two are by member
    rounds: list[int]
    ends_at_a_pause: bool


class RunBatch:
    """The batch sends its next call before it reads the last, so the device never waits for the host between pauses."""

    def __init__(
        self, members: Sequence[BatchedRun], program: Program, hyperparameters: Sequence[dict[str, np.float32]]
    ) -> None:
        self.members, self.program = members, program
        self._devices = devices = members[0].plan.step.devices
        self._hyperparameters = devices.replicate(self._stacked(hyperparameters, axis=0))
        self._state: RunState = devices.place(self._stacked([self._first_state(each) for each in members], axis=1))
        self._thread = ThreadPoolExecutor(1, "compiled")  # a CPU computes on it, and the main one takes signals
        self._sent: collections.deque[_Sent] = collections.deque()
        self._most_rounds, self._read_at = 1 if can_end_early() else members[0].scheduler.shape.rounds, 0.0
        self.error: Exception | None = None  # of a call, which has used up the state
        for member in members:
            member.batch, member.acting = self, None
            for name, table in member.table.tables.items():
                table.follow(functools.partial(self._fetch_store, member, name))

    def is_working_for(self, member: BatchedRun) -> bool:
        return any(sent.rounds[self.members.index(member)] for sent in self._sent)

    def advance(self) -> None:
        """Gives every run one more call to read, unless some have yet to read the last."""
        if self.error:
            raise self.error
        if any(each.unread for each in self.members if each.is_present):
            return
        if not self._sent:
            self._read_at = time.monotonic()
            self._send()
        if not self._sent[-1].ends_at_a_pause:
            self._send()
        self._read()

    def settle(self) -> None:
        while self._sent:
            self._read()

    def fetch(self, member: BatchedRun, part: Callable[[RunState], Any]) -> Any:
        """Copies a part of one run's state to the host, with devices first. No call may be under way."""
        arrays = part(self._state)
        return jax.device_get(_take(arrays, self.members.index(member)) if len(self.members) > 1 else arrays)

    def change_env_params(self, member: BatchedRun) -> None:
        """Sends a run's new environment parameters to the device, and leaves the rest of the state there."""
        env = member.plan.traced_environment
        assert env
        self.settle()
        rows, acting = np.s_[:, self.members.index(member)] if len(self.members) > 1 else ..., self._state.acting
        inner = env.with_changes(acting.environments.inner, member.env_params, rows)
        self._state = self._state._replace(acting=acting.with_inner(self._devices.place(inner)))

    def release_if_empty(self) -> None:
        if not any(each.is_present for each in self.members):
            self._thread.shutdown(wait=False, cancel_futures=True)
            for each in self.members:  # or the state would stay on the device until Python collects reference cycles
                each.batch = None

    def _fetch_store(self, member: BatchedRun, name: str) -> Contents:
        return self.fetch(member, lambda state: state.stores[name])

    def _first_state(self, member: BatchedRun) -> RunState:
        acting, env, count = member.acting, member.plan.traced_environment, self._devices.count
        if env and not acting:
            steps = StepCount.of(member.scheduler.steps // member.scheduler.shape.width, count)
            acting = self.program.start(member.streams.acting, steps)
        if env and member.env_params:
            acting = acting.with_inner(env.with_changes(acting.environments.inner, member.env_params))
        learner = jax.tree.map(lambda leaf: np.stack([leaf] * count), member.learner.on_host())
        stores = {name: table.contents() for name, table in member.table.tables.items()}
        return RunState(learner, member.streams, acting, stores)

    def _stacked(self, trees: Sequence[Any], axis: int) -> Any:
        return trees[0] if len(trees) == 1 else jax.tree.map(lambda *leaves: np.stack(leaves, axis), *trees)

    def _send(self) -> None:
        schedules, scheduled, pauses = [], [], False
        planned: dict[tuple[Any, ...], tuple[Scheduler, RoundSchedule, list[int]]] = {}
        for member in self.members:
            before = member.scheduler
            if (key := (member.is_present, before.position)) not in planned:
                scheduler = dataclasses.replace(before)
                planned[key] = scheduler, *scheduler.next_rounds(self._most_rounds if member.is_present else 0)
            member.scheduler, schedule, own = planned[key]
            schedules.append(schedule)
            scheduled.append(own)
            crossed = (member.scheduler.steps // period > before.steps // period for period in member.pause_periods)
            pauses |= member.is_present and (any(crossed) or not member.scheduler.has_work_left)
        result = self._thread.submit(self._call, self._stacked(schedules, axis=0))
        self._sent.append(_Sent(result, scheduled, [int(schedule.rounds) for schedule in schedules], pauses))

    def _call(self, schedule: RoundSchedule) -> tuple[LearnerState, Outcome]:
        """Only the schedule goes to the devices, and only a few counts and sums come back."""
        self._state, outcome = self.program(self._state, self._devices.replicate(schedule), self._hyperparameters)
        return self._state.learner, outcome

    def _read(self) -> None:
        sent = self._sent[0]
        try:
            learner, outcome = sent.result.result()
            outcome = jax.device_get(outcome)
        except Exception as error:
            self.error = error
            self._sent.clear()
            raise
        self._sent.popleft()
        self._adapt(max(sent.rounds))
        on_host = functools.cache(lambda: self._devices.first_replica(learner))

        def learner_of(index: int) -> LearnerState:
            return select(on_host(), index) if len(self.members) > 1 else on_host()

        for index, member in enumerate(self.members):
            if member.is_present:
                own = select(outcome, np.s_[:, index]) if len(self.members) > 1 else outcome
                member.unread.append(Called(own, functools.partial(learner_of, index), sent.scheduled_steps[index]))

    def _adapt(self, rounds: int) -> None:
        """Sizes a CPU's calls by the clock, so that Ctrl-C is answered soon. Their length changes no result."""
        before, self._read_at = self._read_at, time.monotonic()
        if can_end_early() and rounds:
            in_time = rounds * _SECONDS_PER_CALL / max(self._read_at - before, 1e-9)
            self._most_rounds = max(int(min(in_time, _MOST_GROWTH * self._most_rounds)), 1)


def start_batch(runs: Sequence[BatchedRun], programs: ProgramCache) -> RunBatch:
    """Makes a batch of the first of these runs, and of every other that the same program can run."""
    first = runs[0]

    def key_of(run: BatchedRun) -> tuple[Any, ...]:
        plan, stores = run.plan, [each.store.shape for each in run.table.tables.values()]
        return programs.key_of(plan.run, plan.config), plan.spec.to_json(), run.scheduler.shape, stores

    members = [each for each in runs if key_of(each) == key_of(first)]
    trees = [jax.tree.map(np.float32, programs.hyperparameters_of(each.plan.config)) for each in members]
    arguments = (first.plan, first.scheduler.shape, first.table, trees[0], len(members))
    try:
        program = programs.get("program", (key_of(first), len(members)), lambda: Program(*arguments).start_compiling())
    except NeedsValuesError:
        programs.can_vary = False
        return start_batch(runs, programs)
    return RunBatch(members, program, trees)


_take = jax.jit(lambda tree, member: jax.tree.map(lambda leaf: leaf[:, member], tree))

"""The host's side of a compiled run reads that run's part of each device call, and keeps the counts."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from ....actors.scanned import StepCount
from ....agents import Parts
from ....environments.episodes.tally import EpisodeLog
from ....environments.host.calls import Call
from ....environments.pure.batch import PureBatch
from ....learners import Learner
from ....learners.sgd_step import Batches, LearnerState
from ....replay.device.steps import items_completed
from ....replay.device.table import DeviceTable
from ....replay.hindsight import RewardCheck
from ....replay.items import select
from ....runtime.clocks import Work
from ....runtime.errors import TroupeError, warn
from ....runtime.interrupts import Interrupts
from ....runtime.seeds import Stream
from ..loop import Loop, Report
from ..offline import validation_metrics
from . import format_2
from .design import items_per_call, round_shape
from .program_cache import ProgramCache
from .round import Round, RunStreams, Seen
from .run_batch import BatchedRun, Called, start_batch
from .schedule import Scheduler


class Compiled(Loop):
    def __init__(
        self,
        parts: Parts,
        learner: Learner,
        table: DeviceTable,
        interrupts: Interrupts,
        programs: ProgramCache,
        env_steps: int,
        saved: dict[str, Any] | None,
    ) -> None:
        plan, env = parts.plan, parts.plan.traced_environment
        self._plan, self._env, self._learner, self._table = plan, env, learner, table
        self._interrupts, self._programs, self.stopwatch = interrupts, programs, parts.stopwatch
        self.companions: list[Compiled] = []  # the loops of the runs that train beside this one
        self._fault: TroupeError | None = None
        run, self._shape = plan.run, round_shape(plan)
        self._rewards = RewardCheck(str(run.env))
        # After a fault or a stretch in another loop there is nothing to restore, and numbers must not repeat.
        streams, acting = RunStreams.of((run.seed, env_steps, Stream.ENVIRONMENT), run.devices), None
        if env:
            streams, acting = self._restore(saved, streams, env_steps)
        self._until_item = int(table.contents().steps.until_item[0]) if env else 0
        scheduler = Scheduler(
            run,
            self._shape,
            table.pace,
            table.spec.items.period,
            items_per_call(plan),
            plan.step.updates_per_call,
            steps=env_steps if env else learner.steps,
            inserted=table.inserted,
            sampled=table.sampled,
            until_item=self._until_item,
            scheduled_steps=learner.scheduled_steps,
        )
        pauses = [run.period_of_scores] if run.period_of_scores else []
        if run.callbacks or (plan.data and plan.data.validation):
            pauses.append(run.log_period)
        self.member = BatchedRun(plan, learner, table, scheduler, streams, acting, pauses)

    @property
    def saves_replay(self) -> bool:
        return not (self.member.batch and self.member.batch.error)

    def round(self, env_steps: int) -> Report:
        if self._fault:
            raise self._fault
        member = self.member
        if not member.unread:
            with self._timing("compiling"):
                batch = member.batch or start_batch([each.member for each in self._not_started()], self._programs)
                batch.program.wait_until_compiled()
            if self._interrupts.received:
                return Report()
            with self._interrupts.patient(), self._timing("program"):
                batch.advance()
        return self._take(member.unread.popleft()) if member.unread else Report()

    def settle(self) -> Iterator[Report]:
        member = self.member
        if member.batch:
            with self._interrupts.patient(), self._timing("program"):
                member.batch.settle()
        while member.unread:
            yield self._take(member.unread.popleft())

    def has_work_left(self) -> bool:
        member = self.member
        is_waiting = member.unread or (member.batch and member.batch.is_working_for(member))
        return bool(self._fault or is_waiting or member.scheduler.has_work_left)

    def call_environments(self, call: Call) -> None:
        if not self._env:
            return super().call_environments(call)
        self.member.env_params |= self._env.changes_in(call)
        if self.member.batch:
            self.member.batch.change_env_params(self.member)

    def metrics(self) -> dict[str, float]:
        if data := self._plan.data:
            return validation_metrics(self._learner, data.validation)
        return {"replay/size": self._table.size()}

    def stop(self) -> Report:
        if self._fault:
            raise self._fault
        return Report()

    def state(self) -> dict[str, Any] | None:
        member, acting = self.member, self.member.acting
        if self._env and member.batch and self.saves_replay and not self._fault:
            acting = member.batch.fetch(member, lambda state: state.acting)
        return acting and {"scanned": jax.tree.leaves((member.streams, acting))}

    def close(self) -> None:
        self.member.is_present, self.companions = False, []
        if self.member.batch:
            self.member.batch.release_if_empty()

    def _not_started(self) -> list["Compiled"]:
        others = [each for each in self.companions if each is not self and each.member.is_present]
        return [self, *(each for each in others if not each.member.batch)]

    @contextlib.contextmanager
    def _timing(self, work: Work) -> Iterator[None]:
        """Counts the time for every run that waits for the same device."""
        with contextlib.ExitStack() as timings:
            for loop in {self, *self.companions}:
                timings.enter_context(loop.stopwatch.timing(work))
            yield

    def _restore(self, saved: dict[str, Any] | None, streams: RunStreams, env_steps: int) -> tuple[RunStreams, Any]:
        """Returns the saved episodes if they fit. Stored episodes that do not lead up to them are ended."""
        if not env_steps:
            return streams, None
        table, leaves = self._table, (saved or {}).get("scanned", [])
        actor = Round(self._plan, self._shape, {}).actor
        count = StepCount.of(env_steps // self._shape.width, len(streams.start))
        shapes = streams, jax.eval_shape(jax.vmap(actor.start), streams.acting, count)
        if saved and format_2.holds_episodes(saved):
            leaves = format_2.migrate(saved, shapes, count, self._plan, table, env_steps)
        fits = [(each.shape, each.dtype) for each in leaves] == [(e.shape, e.dtype) for e in jax.tree.leaves(shapes)]
        if not fits or table.env_steps != env_steps:
            contents = table.contents()
            table.hold(contents._replace(steps=table.store.ring.end_episodes(contents.steps)))
            table.env_steps = env_steps
        if not fits:
            cause = "its episodes are of another loop or other devices" if saved else "it holds no unfinished episodes"
            warn(f"seed {self._plan.run.seed} goes on from a checkpoint, but {cause}, so new ones begin.")
        return jax.tree.unflatten(jax.tree.structure(shapes), leaves) if fits else (streams, None)

    def _take(self, called: Called) -> Report:
        if self._fault:  # a call that was already on its way has done nothing
            return Report()
        (done, counts, sizes, max_priorities, faults), table, width = called.outcome, self._table, self._shape.width
        steps, calls, counts = int(done.steps[0]), int(done.calls[0]), select(counts, 0)
        if steps:
            items, self._until_item = items_completed(steps, self._until_item, table.spec.items.period)
            table.inserted, table.env_steps = table.inserted + items * width, table.env_steps + steps * width
        table.sampled += calls * self.member.scheduler.items_per_call
        for name, each in table.tables.items():
            each.note(sizes[name], float(max_priorities[name][0]))
        self._learner.take_over(called.learner, counts, called.scheduled_steps[calls], done.metrics)
        try:
            if self._env:
                PureBatch(self._env, width).check(*faults)
                wrong = done.seen.unexplained.argmax()
                example = (each.flat[wrong] for each in done.seen.example)
                self._rewards.add(steps * width, int(done.seen.unexplained.sum()), *example)
            self._plan.step.refuse_streak(counts.skipped_in_a_row, lambda: self._last_call(called.learner()))
        except TroupeError as fault:  # raised once the steps before it have been counted
            self._fault = fault
            return Report(steps * width)
        return self._report(done.seen, steps * width) if self._env else Report()

    def _last_call(self, learner: LearnerState) -> tuple[LearnerState, Batches]:
        member, devices = self.member, self._plan.step.devices
        assert member.batch
        member.batch.settle()
        state = member.batch.fetch(member, lambda state: state._replace(acting=None))
        round = Round(self._plan, self._shape, {name: each.store.shape for name, each in self._table.tables.items()})
        progress = (self._table.env_steps if self._env else self._learner.steps) / self._plan.run.steps
        return learner, devices.pmap(round.last_batches)(state, devices.replicate(np.float32(min(progress, 1))))

    def _report(self, seen: Seen, env_steps: int) -> Report:
        if not (count := int(seen.episodes.sum())):
            return Report(env_steps)
        log = EpisodeLog(self._plan.run.info, self._plan.spec.game)
        log.add(jax.tree.map(lambda sums: sums.sum(axis=(0, 1), dtype=np.float64)[None] / count, seen.tally), 0)
        return Report(env_steps, [(mean.score, mean.length, mean.info) for mean in log.take()], episodes_each=count)


def share_device_calls(loops: Sequence[Loop]) -> None:
    """Lets these loops form one batch at their first round, as far as the same program can run them."""
    compiled = [each for each in loops if isinstance(each, Compiled)]
    for loop in compiled:
        loop.companions = compiled

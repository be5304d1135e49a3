"""Drive any loop to its end, and between its rounds log, evaluate and save."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...actors.evaluator import Evaluation, Evaluator
from ...agents.building.plan import Plan
from ...learners import Learner
from ...learners.layout import Vectors
from ...learners.snapshots import Snapshot
from ...replay import Table
from ...replay.reverb.client import ServerUnreachableError
from ...runtime.errors import DiskFullError, SaveError, TroupeError, warn
from ...runtime.interrupts import Interrupted, Interrupts
from ...runtime.seeds import Stream
from ..loops.loop import Loop, Report
from ..storage.folder_handle import FolderLostError
from ..storage.logs import Logs
from ..storage.run_folder import RunFolder
from ..storage.saver import Saver
from .callbacks import Callbacks
from .expected_metric import ExpectedMetric
from .progress import Progress
from .scoreboard import Scoreboard, checkpoint_trees
from .turns import Turns

_SECONDS_UNTIL_A_FIRST_ROW = 20.0  # which leaves room for a slow round to end within the minute


class _HeldRow(NamedTuple):
    """The row at which a callback has stopped the run. It waits for the last evaluation."""

    own: dict[str, float]
    with_callbacks: dict[str, float]


@dataclasses.dataclass
class Training:
    plan: Plan
    learner: Learner
    table: Table
    loop: Loop
    board: Scoreboard
    folder: RunFolder
    logs: Logs
    display: Progress
    interrupts: Interrupts
    callbacks: Callbacks
    evaluator: Evaluator
    pause_at: float = math.inf
    expected: ExpectedMetric | None = None
    is_in_a_sweep: bool = False

    def __post_init__(self) -> None:
        self._run = run = self.plan.run
        self._log_every, self._eval_every = run.log_period, run.eval_period
        self._saver = Saver(self.folder, run.keep_checkpoints)
        self._evaluated_when: tuple[int, int] | None = None  # steps and updates
        self._held_row: _HeldRow | None = None
        self._last_step = min(run.steps, self.pause_at)

    def drive(self, starting_seconds: float) -> Turns[None]:
        """`starting_seconds`, spent earlier, counts as training."""
        counters, interrupts = self.board.counters, self.interrupts
        self._saver.reserve(self._trees())
        saved_at = time.monotonic()
        self._started = saved_at - counters.train_seconds - starting_seconds
        with contextlib.closing(self._saver), interrupts.deferred(self._rescue), self._saving_whatever_fails():
            self._catch_up()
            if not self.is_in_a_sweep:  # whose scores are read from rows, and must not depend on the clock
                self.loop.report_by = time.monotonic() + _SECONDS_UNTIL_A_FIRST_ROW
            while not self._should_end():
                if self.callbacks.asked:
                    return self._save_for_a_change()
                yield
                self._take(self.loop.round(counters.env_steps))
                if time.monotonic() - saved_at >= self._run.checkpoint_seconds and not interrupts.received:
                    self._settle()
                    self._save_and_go_on()
                    saved_at = time.monotonic()
            self._settle()
            self._finish()

    def _take(self, report: Report) -> None:
        board = self.board
        board.take(report)
        board.counters.train_seconds = time.monotonic() - self._started
        if board.steps < self._last_step:  # the last row waits for the last evaluation
            self._evaluate_and_log_if_due()
            self._log_early_if_due()
        self.display.show(board.steps)

    def _settle(self) -> None:
        for report in self.loop.settle():
            self._take(report)

    def _catch_up(self) -> None:
        """Evaluate and log what is due before the first round."""
        board, run = self.board, self._run
        if run.init_from and run.env and self._eval_every and not board.steps and board.best is None:
            if self._evaluate():  # what was taken sets the first score, and is the best policy until it is beaten
                self._write_next_row()
        elif board.has_new_scoring and board.best and (evaluation := self._play(board.best)):
            board.rescore_best(evaluation)
        if (
            board.counters.logged_at < board.steps < self._last_step
        ):  # a signal may have come between a step and its row
            self._evaluate_and_log_if_due()

    def _should_end(self) -> bool:
        if self._is_cut_short or self._is_pausing or self.interrupts.received:
            return True
        if self.board.steps < self._run.steps or self.loop.has_work_left():
            return False
        # Actors can take all the steps of a short run before the learner has looked.
        return not (self._run.actor_processes and not self.learner.steps and self.learner.can_step())

    @property
    def _is_cut_short(self) -> bool:
        return self.board.counters.reached_target or self.callbacks.has_stopped_the_run

    @property
    def _is_pausing(self) -> bool:
        return self.pause_at <= self.board.steps < self._run.steps

    def _save_for_a_change(self) -> None:
        self._settle()
        self.board.take(self.loop.stop())
        with self.interrupts.patient():
            self.learner.settle()
        self._save()

    def _evaluate_and_log_if_due(self) -> None:
        steps, counters = self.board.steps, self.board.counters
        is_evaluation_due = _has_crossed(self._eval_every, counters.evaluated_at, steps)
        if is_evaluation_due and (self._run.eval_every or not self.loop.would_lose_by_evaluation()):
            if self.loop.evaluate_elsewhere(Snapshot(steps, self.learner.evaluation_vectors())):
                counters.evaluated_at = steps
            elif not self._evaluate():
                return  # a resume makes up for it
        is_due = self.board.unlogged_evaluation or _has_crossed(self._log_every, counters.logged_at, steps)
        if is_due and not counters.reached_target:
            self._log()

    def _log_early_if_due(self) -> None:
        """Callbacks do not see this row, so that the run's result does not depend on the machine's speed."""
        has_news = self.board.steps > self.board.counters.logged_at
        if time.monotonic() > self.loop.report_by and has_news and not (self._is_cut_short or self.interrupts.received):
            self._read_stopwatches()
            self._write(self.board.row_so_far())

    def _finish(self) -> None:
        counters, interrupts = self.board.counters, self.interrupts
        self.board.take(self.loop.stop())
        with interrupts.patient():
            self.learner.settle()
        ends_early = self._is_cut_short or self._is_pausing or interrupts.received
        if not (self.learner.steps or self._run.init_from or ends_early):
            self._refuse_untrained()
        is_evaluated = counters.reached_target and not self._run.actor_processes
        is_evaluated |= self._evaluated_when == (self.board.steps, self.learner.steps)
        if not self._run.evaluates:
            self.board.forget_last_score()
        elif not interrupts.received and not is_evaluated:
            self._evaluate()
        if interrupts.received:
            raise Interrupted(interrupts.received)
        self._complete_held_row()
        self._log()
        self._write_held_row()
        counters.finished = self._is_cut_short or not self._is_pausing
        if counters.finished:
            self.display.show(self.board.steps, is_final=True)
            spent = ", ".join(f"{work} {each:,.1f}" for work, each in counters.spent.items())
            self.display.say(f"Seconds spent: {spent}")
        self._save()

    def _refuse_untrained(self) -> None:
        """Its score would be that of random weights."""
        self._log()
        self._save()
        raise TroupeError(
            f"the run ended at step {self.board.steps:,}, before its first update, so it has learned nothing. "
            f"Go on with `{self.folder.resume_command} --steps N` for a larger N, or start anew with a smaller "
            "min_replay_size or batch."
        )

    def _evaluate(self) -> bool:
        """Whether it got to its end before any signal."""
        steps, vectors = self.board.steps, self.learner.evaluation_vectors()
        if evaluation := self._play(vectors):
            self.board.take_evaluation(evaluation, vectors, steps)
            self.board.counters.evaluated_at, self._evaluated_when = steps, (steps, self.learner.steps)
        return evaluation is not None

    def _play(self, vectors: Vectors) -> Evaluation | None:
        def give_way(*_: Any) -> None:
            if self.interrupts.received:
                raise InterruptedError

        seed = (self._run.seed, Stream.EVALUATION, self.board.steps)
        try:
            with self.plan.stopwatch.timing("evaluation"):
                evaluation = self.evaluator(self.plan.for_policy(vectors), seed, give_way)
        except InterruptedError:
            if not self.interrupts.received:  # the environment's own
                raise
            evaluation = None
        self.loop.after_evaluation()
        return evaluation

    def _log(self) -> None:
        self._read_stopwatches()
        if self.board.steps > self.board.counters.logged_at:
            self._write_next_row()

    def _write_next_row(self) -> None:
        evaluation, own = self.board.unlogged_evaluation, self.board.next_row(self.loop.metrics())
        self._held_row = held = _HeldRow(own, dict(own))
        self.callbacks.see(held.with_callbacks, evaluation)
        if evaluation or not (self.callbacks.has_stopped_the_run and self._run.evaluates):
            self._write_held_row()

    def _complete_held_row(self) -> None:
        """No step has two rows, so callbacks see this one again, now with its evaluation."""
        held, evaluation = self._held_row, self.board.unlogged_evaluation
        if held and evaluation and held.own["steps"] == self.board.steps:
            row = held.own | self.board.take_scores()
            try:
                self.callbacks.see(row, evaluation)
            finally:
                held.with_callbacks.update(row)
        self._write_held_row()

    def _write_held_row(self) -> None:
        held, self._held_row = self._held_row, None
        if held:
            self._write(held.with_callbacks)

    def _write(self, row: dict[str, float]) -> None:
        self.loop.report_by = math.inf
        self.logs.write(row)
        self.display.note(row)
        if self.expected:
            self.expected.see(row)

    def _read_stopwatches(self) -> None:
        self.board.take_seconds([self.plan.stopwatch.read(), *self.loop.seconds_elsewhere()])

    def _save_and_go_on(self) -> None:
        try:
            self._save()
        except SaveError as error:  # what was learned is still in memory, and the next save may work
            self.folder.check()
            cause = self.folder.readable(error)
            warn(f"{cause} The run goes on, but would lose all since its last checkpoint if it ended now.")
            return
        if self._saver.has_used_reserve:
            raise DiskFullError(f"the disk under {self.folder.path} is full. The run is {self._where_saved()}")

    @contextlib.contextmanager
    def _saving_whatever_fails(self) -> Iterator[None]:
        """A signal, or a fault in an environment, actor, server or logger, leaves the learner's state sound."""
        try:
            try:
                yield
            finally:
                self._write_held_row()
        except (SaveError, FolderLostError):
            self.folder.check()
            raise
        except Interrupted as interrupt:
            if interrupt.is_urgent or not (self.learner.steps or self.board.steps):
                raise
            self._save()
            raise Interrupted(interrupt.number, self._where_saved()) from None
        except BaseException as error:
            if self.learner.steps:
                self._save_after(error)
            raise

    def _save_after(self, error: BaseException) -> None:
        try:
            self._save(with_replay=not isinstance(error, ServerUnreachableError))
            note = f"The last good state is {self._where_saved()}"
        except TroupeError as failure:
            note = f"Saving failed too: {failure}"
        if isinstance(error, TroupeError):
            error.args = (f"{error}\n{note}",)
        else:
            error.add_note(note)

    def _rescue(self) -> None:
        """Called on another thread while the main one is stuck, so only the learner can be trusted."""
        if self.learner.steps:
            self._saver.save(self._trees(), table=None)
            warn(f"the run does not answer the signal. What it has learned is {self._where_saved()}")

    def _save(self, with_replay: bool = True) -> None:
        for report in self.loop.settle():  # after an error, which may have been a logger's
            self.board.take(report)
        self._read_stopwatches()
        with self.interrupts.patient():
            try:
                self.logs.sync()
            except OSError as error:
                warn(f"the latest rows of {self.folder.metrics_file} may be lost: {error.strerror}.")
            table = self.table if with_replay and self.loop.saves_replay else None
            self._saver.save(self._trees(self.loop.state()), table)

    def _trees(self, loop: dict[str, Any] | None = None) -> dict[str, Any]:
        return checkpoint_trees(self.plan, self.learner, self.board, self.callbacks.state(), loop)

    def _where_saved(self) -> str:
        advice = "" if self.is_in_a_sweep else f" Go on with `{self.folder.resume_command}`."
        return f"saved at step {self.board.steps:,}.{advice}"


def _has_crossed(period: int, before: int, now: int) -> bool:
    return period > 0 and now // period > before // period

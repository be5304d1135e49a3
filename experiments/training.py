"""Drive any loop to its end, and between its rounds log, evaluate and save."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Iterator
from typing import Any

from ..actors.evaluator import Evaluator
from ..agents.blueprint import Blueprint
from ..learners import Learner
from ..learners.snapshots import Snapshot
from ..replay import Table
from ..replay.reverb.client import ServerUnreachableError
from ..runtime.errors import DiskFullError, SaveError, TroupeError, warn
from ..runtime.interrupts import Interrupted, Interrupts
from ..runtime.seeds import Stream
from .callbacks import Callbacks
from .loops.loop import Loop
from .progress import Progress
from .scoreboard import Scoreboard
from .storage.logs import Logs
from .storage.run_folder import RunFolder
from .storage.saver import Saver

_SECONDS_UNTIL_A_FIRST_ROW = 20.0  # which leaves room for a slow round to end within the minute


@dataclasses.dataclass
class Training:
    blueprint: Blueprint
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

    def __post_init__(self) -> None:
        self._run = run = self.blueprint.run
        self._log_every, self._eval_every = run.log_period, run.eval_period
        self._saver = Saver(self.folder.checkpoints, run.keep_checkpoints)

    def drive(self, starting_seconds: float) -> None:
        """`starting_seconds`, spent earlier, counts as training."""
        board, counters, interrupts = self.board, self.board.counters, self.interrupts
        self._saver.reserve(self._trees())
        saved_at = time.monotonic()
        started = saved_at - counters.train_seconds - starting_seconds
        with contextlib.closing(self._saver), interrupts.deferred(self._rescue), self._saving_whatever_fails():
            if self._run.init_from and self._run.env and self._eval_every and not board.steps:
                self._evaluate()  # what was taken sets the first score, and is the best policy until it is beaten
            self.loop.report_by = time.monotonic() + _SECONDS_UNTIL_A_FIRST_ROW
            while not self._should_end():
                board.take(report := self.loop.round(counters.env_steps))
                counters.train_seconds = time.monotonic() - started
                if board.steps < self._run.steps:  # the last row waits for the last evaluation
                    if not report.is_partial:
                        self._evaluate_and_log_if_due()
                    self._log_early_if_due()
                self.display.show(board.steps)
                if time.monotonic() - saved_at >= self._run.checkpoint_seconds and not interrupts.received:
                    self._save_and_go_on()
                    saved_at = time.monotonic()
            self._finish()
        if not self.learner.steps:
            warn("the run ended before its first update. Raise steps, or lower the sizes of replay and batches.")

    def _should_end(self) -> bool:
        has_all_steps = self.board.steps >= self._run.steps and not self.loop.has_work_left()
        return has_all_steps or self._is_cut_short or bool(self.interrupts.received)

    @property
    def _is_cut_short(self) -> bool:
        return self.board.counters.reached_target or self.callbacks.has_stopped_the_run

    def _evaluate_and_log_if_due(self) -> None:
        steps, counters = self.board.steps, self.board.counters
        if _has_crossed(self._eval_every, counters.evaluated_at, steps):
            counters.evaluated_at = steps
            if not self.loop.evaluate_elsewhere(Snapshot(steps, self.learner.evaluation_vectors())):
                self._evaluate()
        is_due = self.board.unlogged_evaluation or _has_crossed(self._log_every, counters.logged_at, steps)
        if is_due and not counters.reached_target:
            self._log()

    def _log_early_if_due(self) -> None:
        """Callbacks do not see this row, so that the run's result does not depend on the machine's speed."""
        has_news = self.board.steps > self.board.counters.logged_at
        if time.monotonic() > self.loop.report_by and has_news and not self._is_cut_short:
            self._read_stopwatches()
            self._write(self.board.row_so_far())

    def _finish(self) -> None:
        counters, interrupts = self.board.counters, self.interrupts
        self.board.take(self.loop.stop())
        with interrupts.patient():
            self.learner.settle()
        is_evaluated = counters.reached_target and not self._run.actors
        if self._run.evaluates and not interrupts.received and not is_evaluated:
            self._evaluate()
        if interrupts.received:
            raise Interrupted(interrupts.received)
        self._log()
        self.display.show(self.board.steps, is_final=True)
        self.display.say("Seconds spent: " + ", ".join(f"{work} {each:,.1f}" for work, each in counters.spent.items()))
        counters.finished = True
        self._save()

    def _evaluate(self) -> None:
        def give_way(*_: Any) -> None:
            if self.interrupts.received:
                raise InterruptedError

        vectors, seed = self.learner.evaluation_vectors(), (self._run.seed, Stream.EVALUATION, self.board.steps)
        with contextlib.suppress(InterruptedError), self.blueprint.stopwatch.timing("evaluation"):
            self.board.take_evaluation(self.evaluator(self.blueprint.for_policy(vectors), seed, give_way), vectors)

    def _log(self) -> None:
        self._read_stopwatches()
        if self.board.steps > self.board.counters.logged_at:
            evaluation, row = self.board.unlogged_evaluation, self.board.next_row(self.loop.metrics())
            try:
                self.callbacks.see(row, evaluation)
            finally:
                self._write(row)

    def _write(self, row: dict[str, float]) -> None:
        self.loop.report_by = math.inf
        self.logs.write(row)
        self.display.note(row)

    def _read_stopwatches(self) -> None:
        self.board.take_seconds([self.blueprint.stopwatch.read(), *self.loop.seconds_elsewhere()])

    def _save_and_go_on(self) -> None:
        try:
            self._save()
        except SaveError as error:  # what was learned is still in memory, and the next save may work
            warn(f"{error} The run goes on, but would lose all since its last checkpoint if it ended now.")
            return
        if self._saver.has_used_reserve:
            raise DiskFullError(f"the disk under {self.folder.path} is full. The run is {self._where_saved()}")

    @contextlib.contextmanager
    def _saving_whatever_fails(self) -> Iterator[None]:
        """A signal, or a fault in an environment, actor, server or logger, leaves the learner's state sound."""
        try:
            yield
        except SaveError:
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
        self._read_stopwatches()
        with self.interrupts.patient():
            try:
                self.logs.sync()
            except OSError as error:
                warn(f"the latest rows of {self.folder.metrics_file} may be lost: {error.strerror}.")
            table = self.table if with_replay and self.loop.saves_replay else None
            self._saver.save(self._trees(self.loop.state()), table)

    def _trees(self, loop: dict[str, Any] | None = None) -> dict[str, Any]:
        policy = {
            "spec": self.blueprint.spec.to_json(),
            "layout": self.blueprint.describe_policy(),
            "last": self.learner.evaluation_vectors(),
            "best": self.board.best,
        }
        training = {"counters": dataclasses.asdict(self.board.counters), "learner": self.learner.state(), "loop": loop}
        return {"policy": policy, "training": training | {"callbacks": self.callbacks.state()}}

    def _where_saved(self) -> str:
        return f"saved at step {self.board.steps:,}. Go on with `{self.folder.resume_command}`."


def _has_crossed(period: int, before: int, now: int) -> bool:
    return period > 0 and now // period > before // period

"""A run holds all the state of training. It makes its loop's rounds, and logs, evaluates and saves between them."""

import contextlib
import math
import time
from collections.abc import Iterator
from typing import Any

from ...agents import Parts
from ...agents.building.plan import Plan
from ...configs.budgets import budgets_of
from ...configs.hyperparameters import describe_hyperparameters
from ...learners.debugging.saved_update import FAILED_UPDATE, write_update
from ...learners.debugging.watching import NotFiniteError
from ...replay.reverb.client import ServerUnreachableError
from ...runtime.clocks import Stopwatch
from ...runtime.errors import DiskFullError, SaveError, TroupeError, warn
from ...runtime.interrupts import Interrupted
from ..loops.compiled.sharing import shared_evaluator
from ..loops.loop import Report
from ..storage.checkpoints import set_aside_newer
from ..storage.folder_handle import FolderLostError
from ..storage.logs import check_loggers
from ..storage.run_folder import CHECKPOINTS, Result, RunFolder
from ..storage.saver import Saver
from ..warm_start.other_runs import take_fixed_teams, take_teacher
from ..warm_start.starting import start_warm
from .callbacks import LiveRun
from .changing import check_change
from .invocation import Invocation
from .observers import Observers, announcement
from .opening import Resources
from .reporter import Reporter
from .scoreboard import Scoreboard, checkpoint_trees

_SECONDS_UNTIL_A_FIRST_ROW = 20.0  # which leaves room for a slow round to end within the minute


class Run:
    """Builds replay and the learner, and loads the checkpoint. The first `advance` starts the loop."""

    def __init__(
        self, plan: Plan, folder: RunFolder, resources: Resources, observers: Observers, invocation: Invocation
    ) -> None:
        self._folder, self._resources, self._observers, self._invocation = folder, resources, observers, invocation
        self._settings, self._interrupts, self._callbacks = plan.run, resources.interrupts, observers.callbacks
        self.plan, began, stopwatch = plan, time.monotonic(), Stopwatch()
        with stopwatch.timing("compiling"):
            self._devices = plan.step.devices.describe()  # this traces the step
            if resources.checkpoint and (change := resources.changes.new) and change.by == "resume":
                check_change(plan, change.before)  # a sweep and a callback have checked theirs already
        self._starting_seconds = time.monotonic() - began  # which count as training
        self._parts = Parts(plan, stopwatch)

        self._table = resources.open_table(self._parts)
        self._learner = self._parts.learner(self._table, shared=plan.run.actor_processes > 0)
        self._warm_start = None
        if resources.saved:
            self._learner.load_state(resources.saved["learner"])
        else:
            self._warm_start = plan.run.init_from and start_warm(self._learner, plan, folder)
            take_fixed_teams(self._learner, plan)
            take_teacher(self._learner, plan)
        self._board = Scoreboard(plan.run, self._learner, resources.checkpoint, budgets_of(plan.config))
        self._saver = Saver(folder, plan.run.keep_checkpoints)
        self._training = contextlib.ExitStack()  # what holds only while rounds are being made
        self.has_started = self.has_stopped_for_a_change = self._has_ended = False

    def advance(self, until: float = math.inf, one_round: bool = False) -> Result | None:
        """Trains to the end, or pauses after the evaluation at `until` steps. It then saves, and returns the result.

        It returns None if a callback has asked for a change. With `one_round`, it only starts the loop or makes one
        round, and returns None if there is more to do.
        """
        board, self._until = self._board, until
        if not self.has_started:
            if board.is_over():
                self._resources.changes.refuse_if_finished()
                return self._result()
            if board.has_paused(until):
                return self._result()
            self._start()
            if one_round:
                return None
        while not self._should_end():
            if self._callbacks.asked:
                self._stop_for_a_change()
                return None
            self._take(self.loop.round(board.counters.env_steps))
            if time.monotonic() - self._saved_at >= self._settings.checkpoint_seconds and not self._interrupts.received:
                self._settle()
                self._save_and_go_on()
            if one_round:
                return None
        self._finish()
        return self._result()

    def _start(self) -> None:
        run, folder, board, resources = self._settings, self._folder, self._board, self._resources
        observers, invocation, checkpoint = self._observers, self._invocation, resources.checkpoint
        check_loggers(run.loggers)
        if checkpoint:
            set_aside_newer(folder.handle / CHECKPOINTS, checkpoint)
        if not observers.have_started:
            logged_at = board.counters.logged_at if checkpoint else -1
            observers.open_logs(self._devices, logged_at, will_pause=self._until < run.steps)
        began = time.monotonic()
        self.loop = resources.start_loop(self._parts, self._learner, self._table, board.counters.env_steps)
        self._starting_seconds += 0.0 if run.actor_processes else time.monotonic() - began
        resources.changes.record()
        if not observers.have_started:
            resumed_at = board.steps if checkpoint else None
            lines = announcement(self.plan, folder, self._table, resumed_at, self._warm_start, invocation.starts_actors)
            observers.open_display(board.steps, lines)
        if checkpoint and (change := resources.changes.new):
            observers.display.say(f"From step {change.steps:,}: {describe_hyperparameters(change.after)}")
        can_restart = invocation.starts_actors and not run.has_learner_processes and not run.server_address
        self._callbacks.attach(LiveRun(folder, self._parts, self._learner, self.loop.call_environments, can_restart))
        evaluator = shared_evaluator(self._parts, invocation.programs)
        self._reporter = Reporter(self._parts, self._learner, self.loop, board, evaluator, observers, self._interrupts)

        resources.closing.push(self._training)
        self._training.push(resources.explain)
        self._saver.reserve(self._trees())
        self._saved_at = time.monotonic()
        self._clock_started = self._saved_at - board.counters.train_seconds - self._starting_seconds
        self._training.callback(self._saver.close)
        self._training.enter_context(self._interrupts.deferred(self._rescue))
        self._training.enter_context(self._saving_whatever_fails())
        self.has_started = True
        self._reporter.report_start(self._resources.changes)
        if board.counters.logged_at < board.steps < self._last_step:  # a signal came between a step and its row
            self._reporter.report_if_due()
        if invocation.logs_early:
            self.loop.report_by = time.monotonic() + _SECONDS_UNTIL_A_FIRST_ROW

    def _take(self, report: Report) -> None:
        board = self._board
        board.take(report)
        board.counters.train_seconds = time.monotonic() - self._clock_started
        if board.steps < self._last_step:  # the last row waits for the last evaluation
            self._reporter.report_if_due()
            if not (self._is_cut_short or self._interrupts.received):
                self._reporter.log_early_if_due()
        self._observers.display.show(board.steps)

    def _settle(self) -> None:
        for report in self.loop.settle():
            self._take(report)

    def _should_end(self) -> bool:
        if self._is_cut_short or self._is_pausing or self._interrupts.received:
            return True
        if self._board.steps < self._settings.steps or self.loop.has_work_left():
            return False
        # Actors can take all the steps of a short run before the learner has looked.
        return not (self._settings.actor_processes and not self._learner.steps and self._learner.can_step())

    @property
    def _last_step(self) -> float:
        return min(self._settings.steps, self._until)

    @property
    def _is_cut_short(self) -> bool:
        return self._board.counters.reached_target or self._callbacks.has_stopped_the_run

    @property
    def _is_pausing(self) -> bool:
        return self._until <= self._board.steps < self._settings.steps

    def _stop_loop(self) -> None:
        self._settle()
        self._board.take(self.loop.stop())
        with self._interrupts.patient():
            self._learner.settle()

    def _stop_for_a_change(self) -> None:
        self._stop_loop()
        self._save_and_end()
        self.has_stopped_for_a_change = True

    def _finish(self) -> None:
        self._stop_loop()
        board, display, interrupts = self._board, self._observers.display, self._interrupts
        ends_early = self._is_cut_short or self._is_pausing or interrupts.received
        if not (self._learner.steps or self._settings.init_from or ends_early):  # its score would be of random weights
            self._reporter.log()
            self._save()
            first_batch = "num_envs or sequence_length" if self._table.pace.consumes else "min_replay_size"
            raise TroupeError(
                f"the run ended at step {board.steps:,}, before its first update, so it has learned nothing. "
                f"Go on with `{self._folder.resume_command} --steps N` for a larger N, or start anew with a smaller "
                f"{first_batch}."
            )
        self._reporter.evaluate_at_the_end()
        if self._invocation.plays_at_random:
            self._reporter.compare_with_random_play()
        if interrupts.received:
            raise Interrupted(interrupts.received)
        self._reporter.log_at_the_end()
        board.counters.finished = self._is_cut_short or not self._is_pausing
        if board.counters.finished:
            display.show(board.steps, is_final=True)
            spent = ", ".join(f"{work} {each:,.1f}" for work, each in board.counters.spent.items())
            display.say(f"Seconds spent, added up over threads: {spent}")
        self._save_and_end()

    def _result(self) -> Result:
        result = self._board.result(self._folder)
        if self._board.counters.finished:
            self._folder.write_summary(result)
        return result

    def _save_and_end(self) -> None:
        self._save()
        self._has_ended = True
        self._training.close()

    def _save_and_go_on(self) -> None:
        try:
            self._save()
        except SaveError as error:  # what was learned is still in memory, and the next save may work
            self._folder.check()
            cause = self._folder.readable(error)
            warn(f"{cause} The run goes on, but would lose all since its last checkpoint if it ended now.")
        else:
            if self._saver.has_used_reserve:
                raise DiskFullError(f"the disk under {self._folder.path} is full. The run is {self._where_saved()}")
        self._saved_at = time.monotonic()

    @contextlib.contextmanager
    def _saving_whatever_fails(self) -> Iterator[None]:
        """Saves after a signal, or a fault of an environment, actor, server or logger, as the learner is still sound.

        It also saves a run that its caller closes midway.
        """
        try:
            try:
                yield
            finally:
                self._reporter.write_held_row()
        except (SaveError, FolderLostError):
            self._folder.check()
            raise
        except Interrupted as interrupt:
            if interrupt.is_urgent or not (self._learner.steps or self._board.steps):
                raise
            self._save()
            raise Interrupted(interrupt.number, self._where_saved()) from None
        except BaseException as error:
            if isinstance(error, NotFiniteError) and error.inputs and "batch" in error.inputs:
                write_update(self._folder.handle / FAILED_UPDATE, error.inputs)
                where = f"troupe.experiments.failed_update({str(self._folder.path)!r})"
                error.args = (f"{error}\nThe batch is saved as {FAILED_UPDATE}. In Python, {where} loads it.",)
            if self._learner.steps:
                self._save_after(error)
            raise
        if self._learner.steps and not self._has_ended:
            self._save()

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
        """Another thread calls this while the main one is stuck, so only the learner's state can be trusted."""
        if self._learner.steps:
            self._saver.save(self._trees(), table=None)
            warn(f"the run does not answer the signal. What it has learned is {self._where_saved()}")

    def _save(self, with_replay: bool = True) -> None:
        for report in self.loop.settle():  # this logs nothing, since a logger may be what has failed
            self._board.take(report)
        self._reporter.read_stopwatches()
        with self._interrupts.patient():
            try:
                self._observers.logs.sync()
            except OSError as error:
                warn(f"the latest rows of {self._folder.metrics_file} may be lost: {error.strerror}.")
            table = self._table if with_replay and self.loop.saves_replay else None
            self._saver.save(self._trees(self.loop.state()), table)

    def _trees(self, loop: dict[str, Any] | None = None) -> dict[str, Any]:
        return checkpoint_trees(self.plan, self._learner, self._board, self._callbacks.state(), loop)

    def _where_saved(self) -> str:
        command = self._folder.resume_command + " --learner-only" * (not self._invocation.starts_actors)
        advice = f" Go on with `{command}`." if self._invocation.resumed_by == "resume" else ""
        return f"saved at step {self._board.steps:,}.{advice}"

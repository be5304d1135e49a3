"""Evaluates the policy and writes rows of metrics, whenever they are due."""

import functools
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from ...actors.evaluator import Evaluation, Evaluator
from ...agents import Parts
from ...learners import Learner
from ...learners.layout import Vectors
from ...learners.snapshots import Snapshot
from ...runtime.interrupts import Interrupts
from ...runtime.seeds import Stream
from ..logged.estimator import Act, Estimator, acting_of, can_be_estimated
from ..loops.loop import Loop
from .changing import Changes
from .observers import Observers
from .random_play import at_random, can_be_compared, imitates
from .scoreboard import Scoreboard


class _HeldRow(NamedTuple):
    """The row at which a callback has stopped the run. It waits for the last evaluation, as no step has two rows."""

    own: dict[str, float]
    with_callbacks: dict[str, float]


class Reporter:
    def __init__(
        self,
        parts: Parts,
        learner: Learner,
        loop: Loop,
        board: Scoreboard,
        evaluator: Evaluator,
        observers: Observers,
        interrupts: Interrupts,
    ) -> None:
        self._parts, self._run, self._learner, self._loop, self._board = parts, parts.plan.run, learner, loop, board
        self._evaluator, self._observers, self._interrupts = evaluator, observers, interrupts
        self._evaluated_when: tuple[int, int] | None = None  # steps and updates
        self._held_row: _HeldRow | None = None
        self._guesses = can_be_estimated(parts.plan)

    def report_start(self, changes: Changes) -> None:
        """Scores the weights that a warm start took, or the best policy again if a resume evaluates differently."""
        board, run = self._board, self._run
        if run.init_from and run.env and run.eval_period and not board.steps and board.best is None:
            if self._evaluate():
                self._write_next_row()
        elif board.has_new_scoring and board.best:
            evaluator = self._evaluator_for(changes.config_at(board.counters.best_at or 0))
            if evaluation := self._play(board.best, evaluator):
                board.rescore_best(evaluation)

    def report_if_due(self) -> None:
        run, steps, counters = self._run, self._board.steps, self._board.counters
        is_evaluation_due = _has_crossed(run.eval_period, counters.evaluated_at, steps)
        if is_evaluation_due and (run.eval_every or not self._loop.would_lose_by_evaluation()):
            if self._loop.evaluate_elsewhere(Snapshot(steps, self._learner.evaluation_vectors())):
                counters.evaluated_at = steps
            elif not self._evaluate():
                return  # a signal cut it short, and a resume makes up for it
        is_guess_due = self._guesses and _has_crossed(run.period_of_scores, counters.evaluated_at, steps)
        if is_guess_due:
            self._guess()
        is_due = (
            is_guess_due or self._board.unlogged_evaluation or _has_crossed(run.log_period, counters.logged_at, steps)
        )
        if is_due and not counters.reached_target:
            self.log()

    def log_early_if_due(self) -> None:
        """Writes an extra row after a slow start. Callbacks do not see it, so no result depends on the clock."""
        if time.monotonic() > self._loop.report_by and self._board.steps > self._board.counters.logged_at:
            self.read_stopwatches()
            self._write(self._board.row_so_far())

    def evaluate_at_the_end(self) -> None:
        board, run = self._board, self._run
        is_evaluated = board.counters.reached_target and not run.actor_processes
        is_evaluated |= self._evaluated_when == (board.steps, self._learner.steps)
        if not run.evaluates:
            board.forget_last_score()
            if self._guesses and not self._interrupts.received and board.counters.evaluated_at < board.steps:
                self._guess()
        elif not (self._interrupts.received or is_evaluated):
            self._evaluate()

    def compare_with_random_play(self) -> None:
        counters, plan = self._board.counters, self._parts.plan
        is_wanted = counters.eval_return is not None and not counters.reached_target and can_be_compared(plan.spec)
        is_wanted &= counters.kept_budget is None  # Random play keeps to no budget.
        is_wanted &= not (imitates(plan) and counters.eval_return == counters.eval_std == 0)  # It may have no rewards.
        if is_wanted and not self._interrupts.received and (evaluation := self._play(Vectors({}), at_random(plan))):
            self._board.take_random_play(evaluation)

    def log_at_the_end(self) -> None:
        """Writes the last row. If that was held, callbacks see it once more, now with its evaluation."""
        held, evaluation = self._held_row, self._board.unlogged_evaluation
        if held and evaluation and held.own["steps"] == self._board.steps:
            row = held.own | self._board.take_scores()
            try:
                self._observers.callbacks.see(row, evaluation)
            finally:
                held.with_callbacks.update(row)
        self.write_held_row()
        self.log()
        self.write_held_row()

    def log(self) -> None:
        self.read_stopwatches()
        if self._board.steps > self._board.counters.logged_at:
            self._write_next_row()

    def write_held_row(self) -> None:
        held, self._held_row = self._held_row, None
        if held:
            self._write(held.with_callbacks)

    def read_stopwatches(self) -> None:
        self._board.take_seconds([self._parts.stopwatch.read(), *self._loop.seconds_elsewhere()])

    def _evaluate(self) -> bool:
        """Returns whether the evaluation ended before any signal."""
        board, vectors = self._board, self._learner.evaluation_vectors()
        if evaluation := self._play(vectors, self._evaluator):
            board.take_evaluation(evaluation, vectors, board.steps)
            board.counters.evaluated_at, self._evaluated_when = board.steps, (board.steps, self._learner.steps)
        return evaluation is not None

    @functools.cached_property
    def _estimation(self) -> tuple[Estimator, Callable[[Vectors], Act]]:
        plan = self._parts.plan
        assert plan.data
        return Estimator(plan.data.episodes, plan.spec, plan.config.discount), acting_of(plan)

    def _guess(self) -> None:
        """Scores the policy from the dataset, in a run that has no environment to play it in."""
        vectors = self._learner.evaluation_vectors()
        with self._parts.stopwatch.timing("evaluation"), self._interrupts.patient():
            estimator, acting = self._estimation
            self._board.take_guess(estimator.guess(acting(self._parts.plan.for_policy(vectors))), vectors)

    def _evaluator_for(self, config: Any) -> Evaluator:
        """Returns an evaluator whose policy acts with these hyperparameters, as it will when it is loaded."""
        plan = self._parts.plan
        if config == plan.config:
            return self._evaluator
        return plan.with_config(config).evaluator(max(self._run.eval_episodes, 1), stopwatch=self._parts.stopwatch)

    def _play(self, vectors: Vectors, evaluator: Evaluator) -> Evaluation | None:
        def stop_at_a_signal(*_: Any) -> None:
            if self._interrupts.received:
                raise InterruptedError

        seed = (self._run.seed, Stream.EVALUATION, self._board.steps)
        try:
            with self._parts.stopwatch.timing("evaluation"):
                evaluation = evaluator(vectors and self._parts.plan.for_policy(vectors), seed, stop_at_a_signal)
        except InterruptedError:
            if not self._interrupts.received:  # the environment raised it
                raise
            evaluation = None
        self._loop.after_evaluation()
        return evaluation

    def _write_next_row(self) -> None:
        callbacks = self._observers.callbacks
        evaluation, own = self._board.unlogged_evaluation, self._board.next_row(self._loop.metrics())
        self._held_row = held = _HeldRow(own, dict(own))
        callbacks.see(held.with_callbacks, evaluation)
        if evaluation or not (callbacks.has_stopped_the_run and self._run.evaluates):
            self.write_held_row()

    def _write(self, row: dict[str, float]) -> None:
        self._loop.report_by = math.inf
        self._observers.write(row)


def _has_crossed(period: int, before: int, now: int) -> bool:
    return period > 0 and now // period > before // period

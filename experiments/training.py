"""The learner's side of any run: it learns, logs, evaluates and saves. A loop decides when."""

import contextlib
import dataclasses
import functools
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from ..actors.evaluator import Evaluation
from ..actors.variables import Snapshot
from ..agents.parts import Blueprint
from ..learners.layout import Vectors
from ..learners.learner import Learner
from ..replay.reverb.client import ServerUnreachableError
from ..replay.tables import Prioritized, Sample, Table
from ..runtime.errors import SaveError, TroupeError
from ..runtime.seeds import Stream
from .evaluation import Evaluator, limit_notice
from .interrupts import Interrupted, Interrupts
from .progress import Progress
from .storage.checkpoints import Checkpoint, save_checkpoint
from .storage.logs import Logs
from .storage.run_folder import Result, RunFolder


class Loop(Protocol):
    """A way to alternate acting and learning. Between rounds, all state is consistent."""

    def round(self) -> None: ...

    def is_finished(self) -> bool: ...

    def evaluate(self) -> None:
        """Evaluate the current parameters, now or in the background."""

    def metrics(self) -> dict[str, float]:
        """Since the last call."""

    def stop(self) -> None:
        """No more rounds will follow."""

    def state(self, folder: Path) -> dict[str, Any]: ...


@dataclasses.dataclass
class Counters:
    env_steps: int = 0
    episodes: int = 0
    logged_at: int = 0
    evaluated_at: int = 0
    train_seconds: float = 0.0
    max_priority: float = 1.0
    eval_return: float | None = None
    best_eval_return: float | None = None
    reached_target: bool = False
    finished: bool = False


class Training:
    def __init__(
        self, blueprint: Blueprint, learner: Learner, table: Table, folder: RunFolder, interrupts: Interrupts
    ) -> None:
        self.blueprint, self.run, self.learner, self.table = blueprint, blueprint.run, learner, table
        self.folder, self.interrupts = folder, interrupts
        self.counters = Counters()
        self._best: Vectors | None = None
        self._episodes: list[tuple[float, int]] = []
        self._evaluated: dict[str, float] = {}
        self._warnings: set[str] = set()
        self._evaluator = Evaluator(blueprint, self.run.eval_episodes)

    @property
    def steps(self) -> int:
        return self.learner.steps if self.run.dataset else self.counters.env_steps

    @property
    def progress(self) -> float:
        return min(self.steps / self.run.steps, 1.0)

    def restore(self, checkpoint: Checkpoint, saved: dict[str, Any]) -> None:
        self.learner.restore(saved["learner"])
        self.counters, self._best = Counters(**saved["counters"]), checkpoint.read("policy")["best"]

    def learn(self, sample: Sample, progress: float) -> None:
        sampling, weights = self.blueprint.agent.table.sampling, None
        if isinstance(sampling, Prioritized):
            weights = sampling.weights(sample.probabilities.reshape(-1, self.learner.items_per_batch), progress).ravel()
        priorities = self.learner.step(sample.items, weights, progress)
        if priorities is not None and (known := np.isfinite(priorities)).any():
            self.counters.max_priority = max(self.counters.max_priority, float(priorities[known].max()))
            self.table.update_priorities(sample.keys[known], priorities[known])
        elif priorities is None and weights is not None:
            self.warn("replay is prioritised, but no loss returns priorities, so sampling stays uniform.")

    def acting_snapshot(self) -> Snapshot:
        policy = self.blueprint.agent.policy
        return Snapshot(
            self.learner.steps, self.learner.params(policy.groups, "targets" if policy.uses_targets else "params")
        )

    def evaluation_params(self) -> Vectors:
        return self.learner.params(self.blueprint.agent.policy.groups, prefer="averages")

    def record_episodes(self, episodes: Iterable[tuple[float, int]]) -> None:
        for episode in episodes:
            self._episodes.append(episode)
            self.counters.episodes += 1

    def evaluate(self) -> None:
        def give_way(*_: Any) -> None:
            if self.interrupts.received:
                raise InterruptedError

        vectors = self.evaluation_params()
        try:
            evaluation = self._evaluator(vectors, (self.run.seed, Stream.EVALUATION, self.steps), give_way)
        except InterruptedError:
            return
        self.record_evaluation(evaluation, vectors)

    def record_evaluation(self, evaluation: Evaluation, vectors: Vectors) -> None:
        counters, score = self.counters, evaluation.mean_return
        counters.eval_return = score
        self._evaluated = {"eval_return": score, "eval_return_std": evaluation.std_return}
        if counters.best_eval_return is None or score >= counters.best_eval_return:
            counters.best_eval_return, self._best = score, vectors
        counters.reached_target |= self.run.target_return is not None and score >= self.run.target_return
        if notice := limit_notice(evaluation, self.run.eval_max_steps):
            self.warn(f"in evaluation, {notice}", kind="limit")

    def warn(self, message: str, kind: str | None = None) -> None:
        """Print a warning, once for each kind."""
        if (kind or message) not in self._warnings:
            self._warnings.add(kind or message)
            print(f"warning: {message}", file=sys.stderr, flush=True)

    def drive(self, loop: Loop, logs: Logs, display: Progress, compile_seconds: float) -> None:
        """Run the loop to its end, and save. `compile_seconds`, spent earlier on tracing, counts as training."""
        run, counters = self.run, self.counters
        log_every = run.log_every or max(run.steps // 100, 1)
        eval_every = max(run.steps // 10, 1) if run.eval_every is None else run.eval_every
        log, save = functools.partial(self._log, loop, logs, display), functools.partial(self._save, loop, logs)
        saved_at = time.monotonic()
        self._logged_seconds, self._logged_updates = counters.train_seconds, self.learner.steps
        started = saved_at - counters.train_seconds - compile_seconds
        with self.interrupts.deferred(), self._saving_on_error(save):
            while not (loop.is_finished() or counters.reached_target or self.interrupts.received):
                loop.round()
                counters.train_seconds = time.monotonic() - started
                if self.steps < run.steps:  # the last row waits for the last evaluation
                    if run.env and eval_every and self.steps // eval_every > counters.evaluated_at // eval_every:
                        counters.evaluated_at = self.steps
                        loop.evaluate()
                    is_due = self._evaluated or self.steps // log_every > counters.logged_at // log_every
                    if is_due and not counters.reached_target:
                        log()
                display.show(self.steps)
                if time.monotonic() - saved_at >= run.checkpoint_seconds and not self.interrupts.received:
                    # A distributed loop outlasts a short network cut, and ends the run by itself after a long one.
                    with contextlib.suppress(*[ServerUnreachableError] if run.actors else []):
                        save()
                    saved_at = time.monotonic()
            loop.stop()
            if run.env and not self.interrupts.received and not (counters.reached_target and not run.actors):
                self.evaluate()
            if number := self.interrupts.received:
                save()
                raise Interrupted(
                    number, f"saved at step {self.steps:,}. Go on with `troupe resume {self.folder.path}`."
                )
            counters.finished = True
            log()
            display.show(self.steps, is_final=True)
            save()
        if not self.learner.steps:
            self.warn("the run ended before its first update. Raise steps, or lower the sizes of replay and batches.")

    def result(self) -> Result:
        counters, learner = self.counters, self.learner
        return Result(
            folder=self.folder.path,
            env_steps=counters.env_steps,
            learner_steps=learner.steps,
            skipped_updates=learner.skipped,
            episodes=counters.episodes,
            eval_return=counters.eval_return,
            best_eval_return=counters.best_eval_return,
            train_seconds=round(counters.train_seconds, 3),
            params_sha256=learner.params_sha256(),
            reached_target=counters.reached_target,
        )

    @contextlib.contextmanager
    def _saving_on_error(self, save: Callable[[], None]) -> Iterator[None]:
        """A fault in an environment, an actor or a logger leaves the learner's state sound, and worth keeping."""
        try:
            yield
        except (SaveError, ServerUnreachableError):
            raise
        except Exception as error:
            if self.learner.steps:
                with contextlib.suppress(TroupeError):
                    save()
                    note = f"The last good state is saved in {self.folder.path}."
                    if isinstance(error, TroupeError):
                        error.args = (f"{error}\n{note}",)
                    else:
                        error.add_note(note)
            raise

    def _log(self, loop: Loop, logs: Logs, display: Progress) -> None:
        counters, learner = self.counters, self.learner
        if self.steps <= counters.logged_at:
            return
        seconds = max(counters.train_seconds - self._logged_seconds, 1e-9)
        row = {
            "steps": self.steps,
            "env_steps": counters.env_steps,
            "learner_steps": learner.steps,
            "episodes": counters.episodes,
            "seconds": round(counters.train_seconds, 3),
            "steps_per_second": (self.steps - counters.logged_at) / seconds,
            "learner/steps_per_second": (learner.steps - self._logged_updates) / seconds,
            "learner/skipped_updates": learner.skipped,
        }
        if self._episodes:
            row["episode_return"], row["episode_length"] = np.mean(self._episodes, axis=0).tolist()
        row |= {f"learner/{name}": value for name, value in learner.metrics.take().items()}
        row |= loop.metrics() | self._evaluated
        logs.write(row)
        display.note(row)
        self._episodes, self._evaluated = [], {}
        counters.logged_at, self._logged_seconds, self._logged_updates = (
            self.steps,
            counters.train_seconds,
            learner.steps,
        )

    def _save(self, loop: Loop, logs: Logs) -> None:
        def parts(folder: Path) -> dict[str, Any]:
            policy = {
                "spec": self.blueprint.spec.to_json(),
                "layout": self.blueprint.describe_policy(),
                "last": self.evaluation_params(),
                "best": self._best,
            }
            training = {"counters": dataclasses.asdict(self.counters), "learner": self.learner.state()}
            return {"policy": policy, "training": training | loop.state(folder)}

        logs.sync()
        with self.interrupts.patient():
            save_checkpoint(self.folder.checkpoints, parts, self.run.keep_checkpoints)

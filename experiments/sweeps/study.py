"""Hands a search's or a population's runs to a runner, and scores them from their folders."""

import dataclasses
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from ...configs.hyperparameters import hyperparameters_in
from ...configs.layers import Layer
from ...configs.run import RunConfig
from ...configs.settings import values_of
from ...configs.sweep import MOST_SEEDS, SweepConfig
from ...runtime.errors import SweepError, TroupeError, warn
from ..storage.changes import TRAINING_FIELDS
from ..storage.data_records import DATA_FIELDS
from ..storage.finishes import SCORING_FIELDS, Finish
from ..storage.folder_handle import Folder
from ..storage.logs import read_rows
from ..storage.run_folder import RERUN, RunFolder, summary_of, write_record
from ..storage.sweep_file import FORMAT_VERSION
from ..training.settings import settle_run
from .expected_metric import never_logged
from .jobs import Job, Outcome, Runner, fails_only_its_run
from .matches import Matches, Player
from .ranking import Ranking
from .search_space import SearchSpace, Values
from .state import SweepState
from .stored_run import StoredRun, flat_settings

Score = float | TroupeError | None  # None: the run has not finished, or has paused before it logged the metric
_COSTS = ("steps", "env_steps", "learner_steps", "episodes", "seconds", "train_seconds")


@dataclasses.dataclass
class Study:
    """A sweep that is under way. `run` and `layers` are its runs' settings, without the searched values."""

    run: RunConfig
    layers: Sequence[Layer]
    options: SweepConfig
    space: SearchSpace
    state: SweepState
    folder: Folder  # locked
    runner: Runner

    def __post_init__(self) -> None:
        self.ranking = Ranking(**self.state.ranking)
        self.matches = Matches(self.run, self.ranking)
        self._has_seen_metric = self.ranking.metric == "eval_return"
        self._logged_instead: set[str] = set()  # by finished runs that lack the metric
        self._warned: set[tuple[int, str]] = set()

    def say(self, message: str) -> None:
        if not self.options.quiet:
            print(message, file=sys.stderr, flush=True)

    def report(self, name: str, best: str, **content: Any) -> None:
        """Write one of the files with which a sweep ends. `best` is the place of its best run."""
        write_record(self.folder.handle / name, {"best": best, **content}, FORMAT_VERSION)

    def evaluations(self) -> Iterator[int]:
        """Yield the steps at which runs are evaluated, up to their end."""
        start = 0
        for steps in (*self.state.earlier_steps, self.run.steps):
            period = dataclasses.replace(self.run, steps=steps).eval_period
            yield from range((start // period + 1) * period, steps, period)
            yield (start := steps)

    def job(self, number: int, seed: int, values: Values, place: str, pause_at: float = math.inf) -> Job:
        """Return the job for one run. `place` is the run's folder within the sweep's."""
        earlier = () if "steps" in values else self.state.earlier_steps
        metric = None if self._has_seen_metric else self.ranking.metric
        return Job(number, seed, self.run.agent, [*self.layers, Layer(values)], place, earlier, pause_at, metric)

    def run_folder(self, place: str) -> RunFolder:
        return RunFolder(self.folder.check() / place)  # the sweep may have been moved

    def stored_run(self, place: str) -> StoredRun | None:
        return StoredRun(folder) if (folder := self.run_folder(place)).config_file.exists() else None

    def check(self, job: Job) -> tuple[StoredRun | None, Finish | None]:
        """Return the job's run if it has begun, and its finish if it has one. Raise if it has failed or was changed."""
        wanted, config = settle_run(job.agent, job.layers)
        if not (stored := self.stored_run(job.place)):
            return None, None
        names = self.space.fields.keys() - {*DATA_FIELDS, *SCORING_FIELDS}  # data may move, and `steps` may grow
        # A member also takes its source's other hyperparameters, and each environment has a preset that may change.
        if not (self.options.population or "env" in names):
            names |= {*hyperparameters_in(config), *TRAINING_FIELDS}
        settings = flat_settings(values_of(wanted, config)).items()
        stored.check_unchanged(wanted, {name: each for name, each in settings if names & {name, name.split(".")[0]}})
        if not (finish := stored.finish_at(wanted.steps)) and (cause := stored.folder.read_failure()):
            raise TroupeError(cause)
        return stored, finish

    def failure(self, job: Job) -> TroupeError | None:
        """Return the reason why the job's run must not train, if there is one."""
        try:
            self.check(job)
        except TroupeError as error:
            return error
        return None

    def score(self, job: Job, after: int = -1) -> Score:
        """Return the run's score at the job's pause or end, from its rows after a step."""
        try:
            score = self._score(job, after)
        except TroupeError as error:
            return error
        self._has_seen_metric |= score is not None
        return score

    def player(self, job: Job) -> Player:
        """Return the policy with which the job's run has finished."""
        stored, finish = self.check(job)
        if not (stored and finish):
            raise SweepError(f"{self.run_folder(job.place).path} is gone, so it cannot play the sweep's matches.")
        return Player(stored.folder.path, stored.steps_of(finish))

    def refuse_unlogged_metric(self) -> None:
        if self._logged_instead and not self._has_seen_metric:
            raise never_logged(self.ranking.metric, self._logged_instead)

    def warn_if_failed(self, job: Job, score: Score) -> None:
        """Warn of each of a trial's errors once, however many seeds it has failed."""
        if isinstance(score, TroupeError) and (job.trial, str(score)) not in self._warned:
            self._warned.add((job.trial, str(score)))
            warn(f"{self.run_folder(job.place).path} failed: {score}")

    def advance(self, waiting: list[Job], after: int = -1) -> list[tuple[Job, Score]]:
        """Train until some of the jobs have ended or paused, and return those with their scores."""
        waiting[:] = [job._replace(root=self.folder.check()) for job in waiting]
        return [(job, self._score_ended(job, outcome, after)) for job, outcome in self.runner.advance(waiting)]

    def train(self, jobs: Sequence[Job], after: int = -1) -> list[Score]:
        """Train the runs that have not failed, and return every job's score."""
        scores: dict[str, Score] = {job.place: self.failure(job) for job in jobs}
        for job in jobs:
            self.warn_if_failed(job, scores[job.place])
        waiting = [job for job in jobs if not scores[job.place]]
        while ended := self.advance(waiting, after):
            scores |= {job.place: score for job, score in ended}
        return list(scores.values())

    def rerun(self, name: str, schedule: dict[float, Values], rivals: Sequence[Player]) -> list[float | None]:
        """Return the winner's scores on fresh seeds, which took no part in choosing it.

        `schedule` has the values that hold up to each step. If matches chose the winner, these runs play `rivals`.
        """
        self.say(f"Training {name} again, on fresh seeds")
        seeds = range(self.run.seed + MOST_SEEDS, self.run.seed + MOST_SEEDS + self.options.seeds)
        first, place = schedule[min(schedule)], f"{RERUN}/{name}-{self.run.steps}-steps"
        jobs = [self.job(-1, seed, first, f"{place}/seed-{seed}") for seed in seeds]
        for job in jobs:
            self.run_folder(job.place).clear_failure()
        if len(schedule) == 1:  # settings that never change are trained in one go, as best.yaml would be
            scores = self.train([job._replace(earlier_steps=()) for job in jobs])
        else:
            for until, values in schedule.items():
                after = -1 if math.isinf(until) else int(until) - 1  # only the score at the end counts
                scores = self.train([job._replace(pause_at=until, hyperparameters=values) for job in jobs], after)
        for index, job in enumerate(jobs):
            if rivals and not isinstance(scores[index], TroupeError):
                scores[index] = self.matches.score(self.player(job), rivals)
        return [None if isinstance(score, TroupeError) else score for score in scores]

    def _score(self, job: Job, after: int) -> float | None:
        if (recorded := self.state.score_without_a_run(job.place)) is not None:
            return recorded
        (stored, finish), metric = self.check(job), self.ranking.metric
        if stored and math.isfinite(job.pause_at):
            return self.ranking.score(read_rows(stored.folder.metrics_file, after), after, job.pause_at)
        if not (stored and finish):
            return None
        score = self.ranking.score(read_rows(stored.folder.metrics_file, after), after, stored.steps_of(finish))
        summary = {key: value for key, value in summary_of(finish.summary).items() if type(value) in (int, float)}
        if score is None and metric not in summary:
            self._logged_instead.update(*read_rows(stored.folder.metrics_file), summary)
            raise TroupeError(f"the sweep ranks runs by {metric}, and this one has none.")
        self._has_seen_metric = True
        target = finish.settings["target_return"]
        if target is not None and metric in _COSTS and not finish.summary.reached_target:
            raise TroupeError(f"it has not reached target_return {target:g}, so its {metric} are only a lower bound.")
        return summary[metric] if score is None else score

    def _score_ended(self, job: Job, outcome: Outcome, after: int) -> Score:
        if outcome and not fails_only_its_run(outcome):
            raise outcome
        score = outcome or self.score(job, after)
        self.refuse_unlogged_metric()
        if score is None and math.isinf(job.pause_at):
            score = TroupeError("it has ended without a summary, so it has no score.")
        self.warn_if_failed(job, score)
        if isinstance(score, int | float) and math.isinf(job.pause_at) and not self.runner.shows_progress:
            self.say(f"{self.run_folder(job.place).path}: {self.ranking.title} {score:.4g}")
        return score

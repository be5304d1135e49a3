"""What trials and populations have in common: their runs, where those pause, and their scores."""

import dataclasses
import math
import sys
from collections.abc import Iterator, Sequence

from ...configs.layers import Layer
from ...configs.numbers import numbers_in
from ...configs.run import RunConfig
from ...configs.settings import values_of
from ...configs.sweep import MOST_SEEDS, SweepConfig
from ...configs.yaml_text import plain
from ...runtime.errors import SweepError, TroupeError, warn
from ..storage.changes import TRAINING_FIELDS
from ..storage.data_records import DATA_FIELDS
from ..storage.finishes import SCORING_FIELDS, Finish
from ..storage.logs import read_rows
from ..storage.run_folder import RERUN, RunFolder
from ..training.expected_metric import never_logged
from ..training.launch import fails_only_its_run, settle_run
from .jobs import Job, Outcome, Runner
from .matches import Matches, Player
from .ranking import summary_numbers
from .search_space import SearchSpace, Values
from .state import SweepState
from .stored_run import StoredRun, values_named

Score = float | TroupeError | None  # None: the run has not finished, or has paused before it logged the metric
Segment = tuple[float, Values]  # the steps up to which these values hold
_COSTS = ("steps", "env_steps", "learner_steps", "episodes", "seconds", "train_seconds")


@dataclasses.dataclass
class Study:
    agent: str
    run: RunConfig
    options: SweepConfig
    space: SearchSpace
    state: SweepState
    folder: RunFolder  # locked
    runner: Runner

    def __post_init__(self) -> None:
        self.ranking = self.state.ranking
        self.matches = Matches(self.run, self.ranking)
        self._has_seen_metric = self.ranking.metric == "eval_return"
        self._logged_instead: set[str] = set()  # by finished runs that lack the metric
        self._warned: set[tuple[int, str]] = set()

    def say(self, message: str) -> None:
        if not self.options.quiet:
            print(message, file=sys.stderr, flush=True)

    def evaluations(self) -> Iterator[int]:
        """The steps at which runs are evaluated, up to their end."""
        start = 0
        for steps in (*self.state.earlier_steps, self.run.steps):
            period = dataclasses.replace(self.run, steps=steps).eval_period
            yield from range((start // period + 1) * period, steps, period)
            yield (start := steps)

    def job(self, number: int, seed: int, values: Values, place: str, pause_at: float = math.inf) -> Job:
        """`place` is its folder within the sweep's."""
        earlier = () if "steps" in values else self.state.earlier_steps
        metric = None if self._has_seen_metric else self.ranking.metric
        return Job(number, seed, self.agent, [*self.state.layers, Layer(values)], place, earlier, pause_at, metric)

    def run_folder(self, place: str) -> RunFolder:
        return RunFolder(self.folder.check() / place)  # the sweep may have been moved

    def first_values(self, job: Job) -> Values:
        """The searched values, as the config of the job's run would hold them."""
        names = self.space.fields.keys() - {*DATA_FIELDS, *SCORING_FIELDS}  # data may move, and `steps` may grow
        return values_named(plain(values_of(*settle_run(self.agent, job.layers))), names)

    def failure(self, job: Job) -> TroupeError | None:
        """Why the job's run must not train, if it has failed or has other settings than the sweep."""
        try:
            self._check(job)
        except TroupeError as error:
            return error
        return None

    def read(self, job: Job, after: int = -1) -> Score:
        """The run's score at the job's pause or end, from its rows after a step. Only its folder decides this."""
        try:
            score = self._read(job, after)
        except TroupeError as error:
            return error
        self._has_seen_metric |= score is not None
        return score

    def player(self, job: Job) -> Player:
        """The policy with which the job's run has finished."""
        stored, finish = self._check(job)
        if not (stored and finish):
            raise SweepError(f"{self.run_folder(job.place).path} is gone, so it cannot play the sweep's matches.")
        return Player(stored.folder.path, stored.steps_of(finish.summary))

    def refuse_unlogged_metric(self) -> None:
        if self._logged_instead and not self._has_seen_metric:
            raise never_logged(self.ranking.metric, self._logged_instead)

    def warn_of(self, job: Job, failure: TroupeError) -> None:
        if (job.trial, str(failure)) not in self._warned:
            self._warned.add((job.trial, str(failure)))
            warn(f"{self.run_folder(job.place).path} failed: {failure}")

    def advance(self, waiting: list[Job], after: int = -1) -> list[tuple[Job, Score]]:
        """Those that have ended or paused next, scored by their rows after that step. A failure stops no other."""
        waiting[:] = [job._replace(root=self.folder.check()) for job in waiting]
        return [(job, self._report(job, outcome, after)) for job, outcome in self.runner.advance(waiting)]

    def carry_out(self, jobs: Sequence[Job], after: int = -1) -> list[Score]:
        """Train the runs that have not failed, and return every job's score."""
        scores: dict[str, Score] = {job.place: self.failure(job) for job in jobs}
        for job in jobs:
            if isinstance(failure := scores[job.place], TroupeError):
                self.warn_of(job, failure)
        waiting = [job for job in jobs if not scores[job.place]]
        while ended := self.advance(waiting, after):
            scores |= {job.place: score for job, score in ended}
        return [scores[job.place] for job in jobs]

    def rerun(self, name: str, schedule: Sequence[Segment], rivals: Sequence[Player] = ()) -> list[float | None]:
        """The winner's scores on seeds that no trial has, and so that took no part in choosing it.

        If the winner was chosen by matches, these runs play against `rivals`.
        """
        seeds = range(first := self.run.seed + MOST_SEEDS, first + self.options.seeds)
        self.say(f"Training {name} again, on fresh seeds")
        places = {seed: f"{RERUN}/{name}-{self.run.steps}-steps/seed-{seed}" for seed in seeds}
        for place in places.values():
            self.run_folder(place).clear_failure()
        scores: dict[int, Score] = dict.fromkeys(seeds)
        for until, values in schedule:
            jobs = []
            for seed in (seed for seed in seeds if not isinstance(scores[seed], TroupeError)):
                job = self.job(-1, seed, schedule[0][1], places[seed], until)
                # Settings that never change are trained as best.yaml would be, in one go.
                jobs.append(job._replace(numbers=values) if schedule[1:] else job._replace(earlier_steps=()))
            after = -1 if math.isinf(until) else int(until) - 1  # only the score at the end counts
            scores |= zip([job.seed for job in jobs], self.carry_out(jobs, after), strict=True)
        for job in jobs if rivals else ():
            if not isinstance(scores[job.seed], TroupeError):
                scores[job.seed] = self.matches.score(self.player(job), rivals)
        return [None if isinstance(score, TroupeError) else score for score in scores.values()]

    def _check(self, job: Job) -> tuple[StoredRun | None, Finish | None]:
        """Return the job's run if it has begun, and its finish if it has one. Raise if it has failed."""
        wanted, config = settle_run(self.agent, job.layers)
        if not (stored := StoredRun.of(self.run_folder(job.place))):
            return None, None
        first = self.first_values(job)
        # A member also takes its source's other numbers, and each environment may have a preset that changes.
        if not (self.options.population or "env" in self.space.fields):
            first = numbers_in(config) | plain({name: getattr(wanted, name) for name in TRAINING_FIELDS}) | first
        stored.check_unchanged(wanted, first)
        if not (finish := stored.finish_at(wanted.steps)) and (cause := stored.folder.read_failure()):
            raise TroupeError(cause)
        return stored, finish

    def _read(self, job: Job, after: int) -> float | None:
        if (recorded := self.state.score_without_a_run(job.place)) is not None:
            return recorded
        (stored, finish), metric = self._check(job), self.ranking.metric
        if stored and math.isfinite(job.pause_at):
            return self.ranking.score(stored.folder, after, job.pause_at)
        if not (stored and finish):
            return None
        score = self.ranking.score(stored.folder, after, stored.steps_of(finish.summary))
        score = summary_numbers(finish.summary).get(metric) if score is None else score
        if score is None:
            self._logged_instead.update(*read_rows(stored.folder.metrics_file), summary_numbers(finish.summary))
            raise TroupeError(f"the sweep ranks runs by {metric}, and this one has none.")
        self._has_seen_metric = True
        target = finish.settings["target_return"]
        if target is not None and metric in _COSTS and not finish.summary.reached_target:
            raise TroupeError(f"it has not reached target_return {target:g}, so its {metric} are only a lower bound.")
        return score

    def _report(self, job: Job, outcome: Outcome, after: int) -> Score:
        if outcome and not fails_only_its_run(outcome):
            raise outcome
        score = outcome or self.read(job, after)
        self.refuse_unlogged_metric()
        if score is None and math.isinf(job.pause_at):
            score = TroupeError("it has ended without a summary, so it has no score.")
        if isinstance(score, TroupeError):
            self.warn_of(job, score)
        elif math.isinf(job.pause_at) and not self.runner.shows_progress:
            self.say(f"{self.run_folder(job.place).path}: {self.ranking.title} {score:.4g}")
        return score

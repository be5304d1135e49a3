"""Hand a sweep's runs to a runner as it has room, and score each trial once its seeds have ended."""

import statistics
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field

from ...configs.layers import Layer
from ...runtime.errors import SaveError, TroupeError, warn
from ..storage.run_folder import RunFolder
from .jobs import Job, Outcome, Runner
from .search_space import SearchSpace
from .state import SweepState


@dataclass
class Schedule:
    state: SweepState
    space: SearchSpace
    agent: str
    folder: RunFolder  # locked
    seeds: range
    most_trials: int
    quiet: bool
    _outcomes: dict[int, dict[int, Outcome]] = field(default_factory=dict)  # by trial and seed

    def carry_out(self, runner: Runner) -> None:
        if not (self.quiet or runner.shows_progress):
            print(f"Training side by side, in {self.folder.path}", file=sys.stderr)
        upcoming, waiting = self._unscored_trials(), list[Job]()
        while True:
            while len(waiting) < runner.room and (number := next(upcoming, None)) is not None:
                waiting += self._jobs_of(number)
            place = self.folder.check()  # the sweep may have been moved since these were planned
            waiting = [job._replace(folder=place.joinpath(*job.folder.parts[-2:])) for job in waiting]
            if not (ended := runner.advance(waiting)):
                return
            for job, outcome in ended:
                self._note(job, outcome)
                if not (self.quiet or runner.shows_progress or isinstance(outcome, TroupeError)):
                    print(f"{job.folder}: return {outcome:.4g}", file=sys.stderr)

    def _unscored_trials(self) -> Iterator[int]:
        """A new trial is suggested only when it is asked for, from the scores known by then."""
        trials = self.state.trials
        for number in range(max(self.most_trials, len(trials))):
            if number == len(trials):
                if self.space.is_exhausted(trials):
                    if self.space.fields and not self.quiet:
                        print(f"Every combination has been tried, after {len(trials)} trials.", file=sys.stderr)
                    return
                trials.append({"values": self.space.suggest(trials, self.seeds[0]), "returns": [], "score": None})
                self.state.save()
            if trials[number]["score"] is None and "failure" not in trials[number]:
                yield number

    def _jobs_of(self, number: int) -> list[Job]:
        layers, folder = [*self.state.layers, Layer(self.state.trials[number]["values"])], f"trial-{number:03d}"
        return [
            Job(number, seed, self.agent, layers, self.folder.path / folder / f"seed-{seed}") for seed in self.seeds
        ]

    def _note(self, job: Job, outcome: Outcome) -> None:
        """A seed that fails stops no other, so that the table shows how many do."""
        if isinstance(outcome, SaveError):  # a full disk is no fault of the settings
            raise outcome
        outcomes = self._outcomes.setdefault(job.trial, {})
        if isinstance(outcome, TroupeError) and str(outcome) not in map(str, outcomes.values()):
            warn(f"{job.folder} failed: {outcome}")
        outcomes[job.seed] = outcome
        if len(outcomes) < len(self.seeds):
            return
        trial, ordered = self.state.trials[job.trial], [outcomes[seed] for seed in self.seeds]
        trial["returns"] = [None if isinstance(each, TroupeError) else each for each in ordered]
        if None in trial["returns"]:
            trial["failure"] = str(ordered[trial["returns"].index(None)])
        else:
            trial["score"] = statistics.fmean(trial["returns"])
        self.state.save()

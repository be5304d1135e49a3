"""Hand a sweep's runs to a runner as it has room, and score each trial once its seeds have ended."""

import statistics
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ...configs.layers import Layer
from ...runtime.errors import SaveError, TroupeError, warn
from .jobs import Job, Outcome, Runner
from .search_space import SearchSpace
from .state import SweepState


@dataclass
class Schedule:
    state: SweepState
    space: SearchSpace
    agent: str
    folder: Path
    seeds: range
    most_trials: int
    quiet: bool
    _returns: dict[int, dict[int, float]] = field(default_factory=dict)  # by trial and seed

    def carry_out(self, runner: Runner) -> None:
        if not (self.quiet or runner.shows_progress):
            print(f"Training side by side, in {self.folder}", file=sys.stderr)
        upcoming, waiting = self._unscored_trials(), list[Job]()
        while True:
            while len(waiting) < runner.room and (number := next(upcoming, None)) is not None:
                waiting += self._jobs_of(number)
            if not (ended := runner.advance(waiting)):
                return
            for job, outcome in ended:
                self._note(job, outcome)
                if not (self.quiet or runner.shows_progress or isinstance(outcome, TroupeError)):
                    print(f"{job.folder}: return {outcome:.4g}", file=sys.stderr)
            waiting = [job for job in waiting if "failure" not in self.state.trials[job.trial]]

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
        return [Job(number, seed, self.agent, layers, self.folder / folder / f"seed-{seed}") for seed in self.seeds]

    def _note(self, job: Job, outcome: Outcome) -> None:
        trial = self.state.trials[job.trial]
        if isinstance(outcome, TroupeError):
            # Searched values may be refused, or break a run. A full disk is no fault of theirs.
            if not trial["values"] or isinstance(outcome, SaveError):
                raise outcome
            if "failure" not in trial:
                warn(f"{job.folder.parent.name} failed: {outcome}")
                trial["failure"] = str(outcome)
        else:
            returns = self._returns.setdefault(job.trial, {})
            returns[job.seed] = outcome
            if len(returns) == len(self.seeds):
                trial["returns"] = [returns[seed] for seed in self.seeds]
                trial["score"] = statistics.fmean(trial["returns"])
        self.state.save()

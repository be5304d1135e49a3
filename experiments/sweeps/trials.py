"""A search: hand trials' runs to a runner as it has room, and score or prune each trial once its seeds are back.

`sweep.json` holds what was decided about a trial: its proposed values, the checks that it has passed, and whether it
was pruned or given up. Its scores and failures are read from its run folders.
"""

import contextlib
import dataclasses
import itertools
import math
import statistics
from collections.abc import Iterator
from typing import Any

from ...configs.layers import Layer
from ...configs.settings import values_of
from ...configs.yaml_text import dump_yaml
from ...runtime.errors import SweepError, TroupeError
from ...runtime.files import write_atomically
from ..storage.logs import last_row, read_rows
from ..storage.run_folder import RunFolder
from ..storage.sweep_file import trial_place, write_results
from ..training.launch import settle_run
from .jobs import Job
from .matches import RIVALS, Player
from .pruning import Pruning
from .results import SweepResult, ranked, trials_table
from .search_space import EVEN_TRIALS, Values
from .stored_run import StoredRun
from .study import Score, Study

Row = dict[str, Any]  # one of `SweepResult.trials`


class Trials:
    def __init__(self, study: Study, pruner: Any) -> None:
        self._study, self._trials = study, study.state.trials
        self._seeds = range(study.run.seed, study.run.seed + study.options.seeds)
        self._scores: list[dict[int, Score]] = []  # by trial and seed, at the runs' end
        self._under_way: dict[int, set[int]] = {}  # each trial's seeds that have not come back
        self._progress: dict[int, float] = {}  # by trial, the scores that Optuna sees
        self._checks = _steps_of_checks(study) if pruner else []
        self._pruning = Pruning(pruner, study.ranking.minimize) if pruner else None

    def carry_out(self) -> SweepResult:
        self._take_up_earlier_trials()
        upcoming, waiting = self._open_trials(), list[Job]()
        while True:
            while len(waiting) < self._study.runner.room and (number := next(upcoming, None)) is not None:
                waiting += self._jobs_of(number)
            if not (ended := self._study.advance(waiting)):
                return self._result()
            for job, score in ended:
                waiting[:0] = self._note(job, score)  # a pruner learns most from trials that have ended

    def _job(self, number: int, seed: int, pause_at: float = math.inf) -> Job:
        return self._study.job(number, seed, self._trials[number]["values"], trial_place(number, seed), pause_at)

    def _read(self, number: int) -> dict[int, Score]:
        """Take a trial's values from its run folders, if it has any, and return its seeds' scores."""
        with contextlib.suppress(TroupeError):  # `read` gives the same error as the seed's failure
            self._trials[number]["values"] |= self._other_values_in_folders(number)
        return {seed: self._study.read(self._job(number, seed)) for seed in self._seeds}

    def _other_values_in_folders(self, number: int) -> Values:
        """The searched values that all of a trial's runs have, where they are not the proposed ones."""
        study, proposed = self._study, self._study.first_values(self._job(number, self._seeds[0]))
        runs = (StoredRun.of(study.run_folder(trial_place(number, seed))) for seed in self._seeds)
        found = [each.first_values(proposed) for each in runs if each]
        return {
            name: value
            for name, value in (found[0] if found else {}).items()
            if value != proposed[name] and study.space.holds(name, value) and all(e[name] == value for e in found)
        }

    def _row(self, number: int) -> Row:
        trial, scores = self._trials[number], list(self._scores[number].values())
        returns = [None if isinstance(each, TroupeError) else each for each in scores if each is not None]
        finished = [each for each in returns if each is not None]
        score = statistics.fmean(finished) if len(finished) == len(scores) else None
        row = {"values": trial["values"], "returns": returns, "score": score}
        row |= {"checked_at": trial["checked_at"]} if "checked_at" in trial else {}
        if failure := next((each for each in scores if isinstance(each, TroupeError)), None):
            return row | {"failure": str(failure)}
        return row | {"pruned_at": trial["pruned_at"]} if "pruned_at" in trial and score is None else row

    def _is_open(self, number: int) -> bool:
        is_stopped = not self._trials[number].keys().isdisjoint({"pruned_at", "given_up"})
        return not is_stopped and None in self._scores[number].values()

    def _take_up_earlier_trials(self) -> None:
        study, numbers = self._study, range(len(self._trials))
        self._scores = [self._read(number) for number in numbers]
        study.refuse_unlogged_metric()
        if all(self._row(number)["score"] is None for number in numbers):
            # The fault may have lain outside the search, and have been mended since.
            for number, seed in itertools.product(numbers, self._seeds):
                study.run_folder(trial_place(number, seed)).clear_failure()
            self._scores = [self._read(number) for number in numbers]
        for number, trial in enumerate(self._trials):
            failures = {seed: each for seed, each in self._scores[number].items() if isinstance(each, TroupeError)}
            for seed, failure in failures.items():
                study.warn_of(self._job(number, seed), failure)
            if not failures:
                trial.pop("given_up", None)
            if "pruned_at" in trial and (not self._pruning or self._has_finished_since_pruned(number)):
                del trial["pruned_at"]
            if self._pruning:
                trial["checked_at"] = max(trial.get("checked_at", 0), self._last_check_behind(number))
                for steps in self._checks:
                    if steps <= trial["checked_at"]:
                        self._judge(number, steps, may_play=False)  # so that the pruner knows all that it would have
                if not self._is_open(number):
                    self._pruning.end(number, self._row(number))
        if self._trials:
            study.state.save()

    def _has_finished_since_pruned(self, number: int) -> bool:
        runs = [StoredRun.of(self._study.run_folder(trial_place(number, seed))) for seed in self._seeds]
        steps = self._trials[number]["pruned_at"]
        return all(each and any(end.settings["steps"] > steps for end in each.finishes) for each in runs)

    def _last_check_behind(self, number: int) -> int:
        """A trial is not pruned at a step that it has gone past already."""
        rows = (last_row(self._study.run_folder(trial_place(number, seed)).metrics_file) for seed in self._seeds)
        reached = max(row["steps"] if row else 0 for row in rows)
        pairs = itertools.pairwise([*self._checks, self._study.run.steps])
        return max((steps for steps, following in pairs if following <= reached), default=0)

    def _open_trials(self) -> Iterator[int]:
        """A new trial is suggested only when it is asked for, from the scores known by then."""
        study, trials = self._study, self._trials
        for number in range(max(study.options.trials, len(trials))):
            if number == len(trials):
                if study.space.is_exhausted(trials):
                    if study.space.fields:
                        study.say(f"Every combination has been tried, after {len(trials)} trials.")
                    return
                known = [
                    {"values": trial["values"], "score": self._progress_of(each) if number >= EVEN_TRIALS else None}
                    for each, trial in enumerate(trials)
                ]
                trials.append({"values": study.space.suggest(known, self._seeds[0], study.ranking.sign)})
                self._scores.append(self._read(number))
                study.state.save()
                for seed, score in self._scores[number].items():
                    if isinstance(score, TroupeError):
                        study.warn_of(self._job(number, seed), score)
            if self._is_open(number):
                yield number

    def _progress_of(self, number: int) -> float | None:
        """A trial's score, or in a zero-sum game its runs' mean return against random play."""
        study, row = self._study, self._row(number)
        if (score := row["score"]) is not None and number not in self._progress:
            if study.matches.are_needed(row["returns"], self._runs([number])):
                scores = [study.matches.progress(each, score) for each in self._players(number)]
                score = statistics.fmean(each for each in scores if each is not None)
            self._progress[number] = score
        return self._progress.get(number)

    def _runs(self, numbers: list[int]) -> list[RunFolder]:
        return [self._study.run_folder(trial_place(number, seed)) for number in numbers for seed in self._seeds]

    def _players(self, number: int) -> list[Player]:
        return [self._study.player(self._job(number, seed)) for seed in self._seeds]

    def _jobs_of(self, number: int) -> list[Job]:
        """Take the seeds that have neither finished nor failed to the trial's next check."""
        checks = (each for each in self._checks if each > self._trials[number].get("checked_at", 0))
        pause_at = next(checks, math.inf)
        self._under_way[number] = {seed for seed, score in self._scores[number].items() if score is None}
        return [self._job(number, seed, pause_at) for seed in sorted(self._under_way[number])]

    def _note(self, job: Job, score: Score) -> list[Job]:
        """Return the jobs that follow."""
        number, trial = job.trial, self._trials[job.trial]
        if isinstance(score, TroupeError) or math.isinf(job.pause_at):
            self._scores[number][job.seed] = score
        self._under_way[number].remove(job.seed)
        if self._under_way[number]:
            return []
        if "failure" in self._row(number):
            trial["given_up"] = True
        elif math.isfinite(job.pause_at):
            trial["checked_at"] = job.pause_at
            if self._judge(number, int(job.pause_at), may_play=True):
                trial["pruned_at"] = job.pause_at
                self._study.say(f"Trial {number} is pruned at step {job.pause_at:,}.")
        self._study.state.save()
        if self._is_open(number):
            return self._jobs_of(number)
        if self._pruning:
            self._pruning.end(number, self._row(number))
        return []

    def _judge(self, number: int, steps: int, may_play: bool) -> bool:
        """Whether to prune it there, by the mean of those seeds that have a score."""
        assert self._pruning
        study, scores = self._study, list[float | None]()
        for seed in self._seeds:
            folder = study.run_folder(trial_place(number, seed))
            try:
                score = study.ranking.score(folder, until=steps)
            except TroupeError:  # that seed has failed its trial
                continue
            reached = [row["steps"] for row in read_rows(folder.metrics_file, steps - 1)]
            if score is not None and reached:  # only a run that has gone no further still has its policy of that step
                score = study.matches.progress(Player(folder.path, reached[0]), score, may_play and not reached[1:])
            scores.append(score)
        known = [each for each in scores if each is not None]
        return bool(known) and self._pruning.judge(number, steps // self._checks[0], statistics.fmean(known))

    def _rank_by_matches(self, rows: list[Row]) -> list[Player]:
        """In a zero-sum game, score the trials by matches. Return the rivals that they met."""
        study, numbers = self._study, [number for number, row in enumerate(rows) if row["score"] is not None]
        returns = [each for number in numbers for each in rows[number]["returns"]]
        if len(numbers) < 2 or not study.matches.are_needed(returns, self._runs(numbers)):
            return []
        study.say("The game is zero-sum, so the trials play each other.")
        if len(numbers) > RIVALS:  # the likeliest winners are the first rivals
            numbers.sort(key=lambda number: -study.ranking.sign * (self._progress_of(number) or 0))
        players = {number: self._players(number) for number in numbers}
        scores, rivals = study.matches.league(players, returns[0])
        if scores and study.ranking.whole_curve:
            raise SweepError(
                "these runs play a zero-sum game against themselves, so their returns have no curve. "
                "The same command without --whole-curve ranks them by matches."
            )
        for number, each in scores.items():
            rows[number] |= {"returns": each, "score": statistics.fmean(each)}
        return [players[number][0] for number in rivals]

    def _result(self) -> SweepResult:
        study, rows = self._study, [self._row(number) for number in range(len(self._trials))]
        rivals = self._rank_by_matches(rows)
        ranking = dataclasses.replace(study.ranking, by_matches=bool(rivals))
        number = ranked(rows, ranking)[0]
        if (best := rows[number])["score"] is None:
            failure = next((f"The first failure: {each['failure']}" for each in rows if "failure" in each), None)
            raise TroupeError(
                f"no trial finished all of its seeds, so there is no best config.\n{trials_table(rows, ranking)}\n"
                + (failure or "The same command without pruning trains them to their end.")
            )
        run, config = settle_run(study.agent, [*study.state.layers, Layer(best["values"])])
        write_atomically(study.folder.handle / "best.yaml", dump_yaml(values_of(run, config)))
        seed = max(self._seeds, key=lambda seed: ranking.sign * best["returns"][seed - self._seeds[0]])
        place, job = trial_place(number, seed), self._job(number, seed)
        steps = study.player(job).steps if study.state.score_without_a_run(place) is None else None
        write_results(study.folder.handle, place, steps, trials=rows)
        is_chosen = study.options.rerun and len(rows) > 1
        rerun = study.rerun(f"trial-{number:03d}", [(math.inf, best["values"])], rivals) if is_chosen else []
        return SweepResult(rows, study.folder.path / "best.yaml", rerun, ranking, study.run_folder(place).path)


def _steps_of_checks(study: Study) -> list[int]:
    """Ever further apart, since each costs a save and a start; and wherever the sweep had ended before it grew."""
    *before_the_end, _ = study.evaluations()
    earlier = study.state.earlier_steps
    first = [steps for count, steps in enumerate(before_the_end, start=1) if count.bit_count() == 1]
    return sorted({*(steps for steps in first if not earlier or steps < earlier[0]), *earlier})

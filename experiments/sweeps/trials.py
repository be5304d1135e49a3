"""A search hands trials' runs to a runner as it has room, and scores or prunes each trial once its seeds are back.

`sweep.json` holds what was decided about a trial: its proposed values, the last check that it has passed, and whether
it was pruned or given up. Its scores and failures are read from its run folders.
"""

import contextlib
import dataclasses
import itertools
import math
import statistics
from collections.abc import Iterator
from typing import Any

from ...configs.settings import values_of
from ...configs.yaml_text import dump_yaml
from ...runtime.errors import SweepError, TroupeError, import_extra
from ...runtime.files import write_atomically
from ..storage.data_records import DATA_FIELDS
from ..storage.finishes import SCORING_FIELDS
from ..storage.logs import last_row, read_rows
from ..storage.run_folder import RunFolder
from ..storage.sweep_file import RESULTS, trial_place
from ..training.settings import settle_run
from .jobs import Job
from .matches import AGAINST_RANDOM, RIVALS, Player, read_scores
from .results import SweepResult, trials_table
from .search_space import EVEN_TRIALS, optuna_study
from .study import Score, Study

Row = dict[str, Any]  # one of `SweepResult.trials`


class Trials:
    """Trains a search's trials, which are known by their numbers. A check is a pause at which the pruner decides."""

    def __init__(self, study: Study, pruner: Any) -> None:
        self._study, self._trials = study, study.state.trials
        self._seeds = range(study.run.seed, study.run.seed + study.options.seeds)
        self._scores: list[dict[int, Score]] = []  # by trial and seed, at the runs' end
        self._under_way: dict[int, set[int]] = {}  # each trial's seeds that have not come back
        self._progress: dict[int, float] = {}  # by trial, the scores from which Optuna proposes
        self._checks = _steps_of_checks(study) if pruner else []
        self._pruning = optuna_study(study.ranking.sign, pruner=pruner) if pruner else None
        self._optuna_trials: list[Any] = []  # those of `_pruning`

    def train(self) -> SweepResult:
        self._take_up_earlier_trials()
        upcoming, waiting = self._open_trials(), list[Job]()
        while True:
            while len(waiting) < self._study.runner.room and (number := next(upcoming, None)) is not None:
                waiting += self._next_jobs(number)
            if not (ended := self._study.advance(waiting)):
                return self._result()
            for job, score in ended:
                waiting[:0] = self._note(job, score)  # at the front, since a pruner learns most from finished trials

    def _jobs(self, number: int, pause_at: float = math.inf) -> list[Job]:
        values = self._trials[number]["values"]
        return [self._study.job(number, seed, values, trial_place(number, seed), pause_at) for seed in self._seeds]

    def _folders(self, *numbers: int) -> list[RunFolder]:
        return [self._study.run_folder(trial_place(number, seed)) for number in numbers for seed in self._seeds]

    def _players(self, number: int) -> list[Player]:
        return [self._study.player(job) for job in self._jobs(number)]

    def _read(self, number: int) -> dict[int, Score]:
        """Return the scores of a trial's seeds. A searched value on which all of its runs agree becomes the trial's."""
        study, values = self._study, self._trials[number]["values"]
        with contextlib.suppress(TroupeError):  # `score` gives the same error as the seed's failure
            runs = [stored for job in self._jobs(number) if (stored := study.stored_run(job.place))]
            for name in values.keys() - {*DATA_FIELDS, *SCORING_FIELDS} if runs else ():
                first, *others = (each.first_settings.get(name, values[name]) for each in runs)
                if first != values[name] and study.space.holds(name, first) and all(each == first for each in others):
                    values[name] = first
        return {job.seed: study.score(job) for job in self._jobs(number)}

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
        is_stopped = self._trials[number].keys() & {"pruned_at", "given_up"}
        return not is_stopped and None in self._scores[number].values()

    def _take_up_earlier_trials(self) -> None:
        """Read the stored trials, revise the decisions that no longer hold, and tell the pruner all that it knew."""
        study, numbers = self._study, range(len(self._trials))
        self._scores = [self._read(number) for number in numbers]
        study.refuse_unlogged_metric()
        if all(self._row(number)["score"] is None for number in numbers):
            for folder in self._folders(*numbers):  # the fault may have lain outside the search, and have been mended
                folder.clear_failure()
            self._scores = [self._read(number) for number in numbers]
        for number, trial in enumerate(self._trials):
            if "failure" not in self._row(number):
                trial.pop("given_up", None)
            if "pruned_at" in trial and (not self._pruning or self._has_finished_since_pruned(number)):
                del trial["pruned_at"]
            if self._pruning:
                trial["checked_at"] = max(trial.get("checked_at", 0), self._last_check_behind(number))
                for steps in (each for each in self._checks if each <= trial["checked_at"]):
                    self._should_prune(number, steps, may_play=False)
                self._tell_if_ended(number)
        if self._trials:
            study.state.save(study.folder)

    def _has_finished_since_pruned(self, number: int) -> bool:
        runs = (self._study.stored_run(job.place) for job in self._jobs(number))
        steps = self._trials[number]["pruned_at"]
        return all(each and any(finish.settings["steps"] > steps for finish in each.finishes) for each in runs)

    def _last_check_behind(self, number: int) -> int:
        """Return the step of the last check that the trial has gone past, at which it can no longer be pruned."""
        reached = max(row["steps"] if (row := last_row(each.metrics_file)) else 0 for each in self._folders(number))
        pairs = itertools.pairwise([*self._checks, self._study.run.steps])
        return max((steps for steps, following in pairs if following <= reached), default=0)

    def _open_trials(self) -> Iterator[int]:
        """Yield the trials that have seeds to train. A new one is proposed as needed, from the scores so far."""
        study, trials = self._study, self._trials
        for number in range(max(study.options.trials, len(trials))):
            if number == len(trials):
                if study.space.is_exhausted(tried := [trial["values"] for trial in trials]):
                    if study.space.fields:
                        study.say(f"Every combination has been tried, after {len(trials)} trials.")
                    return
                scores = [self._progress_of(each) for each in range(number) if number >= EVEN_TRIALS]
                trials.append({"values": study.space.suggest(tried, scores, study.run.seed)})
                self._scores.append(self._read(number))
                study.state.save(study.folder)
            for job in self._jobs(number):
                study.warn_if_failed(job, self._scores[number][job.seed])
            if self._is_open(number):
                yield number

    def _progress_of(self, number: int) -> float | None:
        """Return a trial's score, or in a zero-sum game its mean return against random play. Higher is better."""
        study, row = self._study, self._row(number)
        if (score := row["score"]) is not None and number not in self._progress:
            if study.matches.are_needed(row["returns"], self._folders(number)):
                score = statistics.fmean(study.matches.against_random(each, score) for each in self._players(number))
            self._progress[number] = study.ranking.sign * score
        return self._progress.get(number)

    def _next_jobs(self, number: int) -> list[Job]:
        """Return the jobs that take the seeds which have neither finished nor failed to the trial's next check."""
        pause_at = next((each for each in self._checks if each > self._trials[number].get("checked_at", 0)), math.inf)
        self._under_way[number] = {seed for seed, score in self._scores[number].items() if score is None}
        return [job for job in self._jobs(number, pause_at) if job.seed in self._under_way[number]]

    def _note(self, job: Job, score: Score) -> list[Job]:
        """Note that a job has ended, and return the jobs that follow it."""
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
            if self._should_prune(number, int(job.pause_at), may_play=True):
                trial["pruned_at"] = job.pause_at
                self._study.say(f"Trial {number} is pruned at step {job.pause_at:,}.")
        self._study.state.save(self._study.folder)
        self._tell_if_ended(number)
        return self._next_jobs(number) if self._is_open(number) else []

    def _should_prune(self, number: int, steps: int, may_play: bool) -> bool:
        """Report the mean score of the trial's seeds at a check to the pruner, and return its decision."""
        study, scores = self._study, []
        for folder in self._folders(number):
            rows = list(read_rows(folder.metrics_file))
            try:
                score = study.ranking.score(rows, until=steps)
            except TroupeError:  # that seed has failed its trial
                continue
            reached = [row["steps"] for row in rows if row["steps"] >= steps]
            if score is not None and reached and study.matches.are_needed([score], [folder]):
                if may_play and len(reached) == 1:  # a run that has gone further no longer has this policy
                    study.matches.against_random(Player(folder.path, reached[0]), score)
                score = read_scores(folder, AGAINST_RANDOM).get(reached[0])
            scores += [] if score is None else [score]
        if scores:
            self._optuna_trial(number).report(statistics.fmean(scores), steps // self._checks[0])
        return bool(scores) and self._optuna_trial(number).should_prune()

    def _tell_if_ended(self, number: int) -> None:
        if self._pruning and not self._is_open(number):
            states, row = import_extra("optuna", "sweep", "--prune").trial.TrialState, self._row(number)
            state = None if row["score"] is not None else states.PRUNED if "pruned_at" in row else states.FAIL
            self._pruning.tell(self._optuna_trial(number), row["score"], state)

    def _optuna_trial(self, number: int) -> Any:
        while self._pruning and len(self._optuna_trials) <= number:
            self._optuna_trials.append(self._pruning.ask())
        return self._optuna_trials[number]

    def _rank_by_matches(self, rows: list[Row]) -> list[Player]:
        """In a zero-sum game, score the trials by matches. Return the rivals that they met."""
        study, numbers = self._study, [number for number, row in enumerate(rows) if row["score"] is not None]
        returns = [each for number in numbers for each in rows[number]["returns"]]
        if len(numbers) < 2 or not study.matches.are_needed(returns, self._folders(*numbers)):
            return []
        study.say("The game is zero-sum, so the trials play each other.")
        if len(numbers) > RIVALS:  # the likeliest winners are the first rivals
            numbers.sort(key=lambda number: -(self._progress_of(number) or 0))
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
        if (best := rows[number := ranking.order(rows)[0]])["score"] is None:
            failure = next((f"The first failure: {each['failure']}" for each in rows if "failure" in each), None)
            raise TroupeError(
                f"no trial finished all of its seeds, so there is no best config.\n{trials_table(rows, ranking)}\n"
                + (failure or "The same command without pruning trains them to their end.")
            )
        job = max(self._jobs(number), key=lambda job: ranking.sign * best["returns"][job.seed - study.run.seed])
        write_atomically(study.folder.handle / "best.yaml", dump_yaml(values_of(*settle_run(job.agent, job.layers))))
        steps = study.player(job).steps if study.state.score_without_a_run(job.place) is None else None
        study.report(RESULTS, job.place, steps=steps, trials=rows)
        is_chosen = study.options.rerun and len(rows) > 1
        rerun = study.rerun(f"trial-{number:03d}", {math.inf: best["values"]}, rivals) if is_chosen else []
        return SweepResult(rows, study.folder.path / "best.yaml", rerun, ranking, study.run_folder(job.place).path)


def _steps_of_checks(study: Study) -> list[int]:
    """Return the steps of evaluations 1, 2, 4 and so on, since each check costs a restart, and of earlier ends."""
    *before_the_end, _ = study.evaluations()
    earlier = study.state.earlier_steps
    first = [steps for count, steps in enumerate(before_the_end, start=1) if count.bit_count() == 1]
    return sorted({*(steps for steps in first if not earlier or steps < earlier[0]), *earlier})

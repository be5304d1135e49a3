"""Keeps a run's counters and its best policy, and puts its next row of metrics together."""

import collections
import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, get_args

import numpy as np

from ...actors.evaluator import Evaluation, limit_notice
from ...agents.building.plan import Plan
from ...configs.budgets import broken_budgets
from ...configs.catalog import built_in_base
from ...configs.run import RunConfig
from ...configs.yaml_text import plain
from ...environments.episodes.info import EpisodeInfo, mean_info
from ...learners import Learner
from ...learners.layout import Vectors
from ...runtime.clocks import Work
from ...runtime.errors import TroupeError, warn
from ..logged.estimator import Guess
from ..loops.loop import Report
from ..storage.checkpoints import Checkpoint
from ..storage.run_folder import Result, RunFolder
from .random_play import is_better

_SCORING_FIELDS = ("eval_episodes", "eval_env_args", "eval_sample", "eval_max_steps")


@dataclasses.dataclass
class Counters:
    env_steps: int = 0
    episodes: int = 0
    logged_at: int = 0
    evaluated_at: int = 0
    train_seconds: float = 0.0
    eval_return: float | None = None
    eval_cut_episodes: int | None = None
    eval_std: float = 0.0
    random_return: float | None = None
    beats_random: bool | None = None
    best_eval_return: float | None = None
    best_validation_loss: float | None = None  # which chooses the best policy of BC, if it is never evaluated
    best_guess: list[float] | None = None  # which chooses that of another agent: see `take_guess`
    estimated_return: float | None = None
    kept_budget: bool | None = None  # in the latest evaluation
    best_at: int | None = None
    scored_with: str | None = None  # the settings of evaluation that are behind the best score
    reached_target: bool = False
    finished: bool = False
    reports_success: bool = False
    spent: dict[str, float] = dataclasses.field(default_factory=dict)  # seconds by kind of work


class Scoreboard:
    def __init__(
        self, run: RunConfig, learner: Learner, checkpoint: Checkpoint | None, budgets: Mapping[str, float]
    ) -> None:
        self._run, self._learner, self._budgets = run, learner, budgets
        self.counters = Counters(**checkpoint.read("training")["counters"]) if checkpoint else Counters()
        self.best: Vectors | None = checkpoint.read("policy")["best"] if checkpoint else None
        self._episodes: list[Any] = []
        self._weights: list[int] = []
        self._evaluated: dict[str, float] = {}
        self.unlogged_evaluation: Evaluation | None = None
        self._logged_seconds, self._logged_updates = self.counters.train_seconds, learner.steps
        self._has_warned_of_limit = False
        self._spent_before = self.counters.spent
        self._scoring = json.dumps(plain([getattr(run, name) for name in _SCORING_FIELDS]), sort_keys=True, default=str)

    @property
    def steps(self) -> int:
        return self._learner.steps if self._run.dataset else self.counters.env_steps

    def take(self, report: Report) -> None:
        self.counters.env_steps += report.env_steps
        self.counters.episodes += len(report.episodes) * report.episodes_each
        self._episodes += report.episodes
        self._weights += [report.episodes_each] * len(report.episodes)
        for evaluation, vectors in report.evaluations:
            self.take_evaluation(evaluation, vectors, evaluation.checkpoint_steps)

    @property
    def has_new_scoring(self) -> bool:
        """Whether a resume has changed how episodes are played, so that earlier scores cannot be compared."""
        return self._run.evaluates and self.counters.scored_with not in (None, self._scoring)

    def rescore_best(self, evaluation: Evaluation) -> None:
        self.counters.best_eval_return, self.counters.scored_with = evaluation.mean_return, self._scoring
        if broken_budgets(self._budgets, evaluation.info):
            self.counters.best_eval_return = self.counters.best_at = self.best = None

    def forget_last_score(self) -> None:
        """A run that ends without an evaluation must not report the score of earlier parameters."""
        self.counters.eval_return = self.counters.eval_cut_episodes = None
        self.counters.random_return = self.counters.beats_random = self.counters.kept_budget = None

    def take_random_play(self, evaluation: Evaluation) -> None:
        counters = self.counters
        assert counters.eval_return is not None
        counters.random_return = evaluation.mean_return
        counters.beats_random = is_better(counters.eval_return, counters.eval_std, self._run.eval_episodes, evaluation)

    def take_evaluation(self, evaluation: Evaluation, vectors: Vectors, steps: int | None) -> None:
        """Records the score of `vectors`, which are the parameters as they were after `steps`."""
        run, counters, score = self._run, self.counters, evaluation.mean_return
        counters.eval_return, self.unlogged_evaluation = score, evaluation
        counters.eval_std, counters.random_return, counters.beats_random = evaluation.std_return, None, None
        counters.eval_cut_episodes, counters.scored_with = evaluation.cut_episodes, self._scoring
        self._evaluated = {"eval_return": score, "eval_return_std": evaluation.std_return}
        self._evaluated["eval_cut_episodes"] = evaluation.cut_episodes
        if self._run.actor_processes and steps is not None:  # the run has gone on meanwhile
            self._evaluated["eval_steps"] = steps
        self._evaluated |= {f"eval_{name}": mean for name, mean in self._mean_info(evaluation.episode_info).items()}
        counts = not broken_budgets(self._budgets, evaluation.info)
        if self._budgets:
            counters.kept_budget, self._evaluated["eval_kept_budget"] = counts, int(counts)
        if counts and (counters.best_eval_return is None or score >= counters.best_eval_return):
            counters.best_eval_return, counters.best_at, self.best = score, steps, vectors
        counters.reached_target |= counts and run.target_return is not None and score >= run.target_return
        if not self._has_warned_of_limit and (notice := limit_notice(evaluation, run.eval_max_steps)):
            self._has_warned_of_limit = True
            warn(f"in evaluation, {notice}")

    def take_guess(self, guess: Guess, vectors: Vectors) -> None:
        """A policy with an estimate beats any without one. Among those, the one that strays least is best."""
        counters, (score, untried) = self.counters, guess
        counters.estimated_return, counters.evaluated_at = score, self.steps
        self._evaluated = {"untried_share": untried} | ({} if score is None else {"estimated_return": score})
        rank = [0.0, -untried] if score is None else [1.0, score]
        if counters.best_eval_return is None and (counters.best_guess is None or rank >= counters.best_guess):
            counters.best_guess, counters.best_at, self.best = rank, self.steps, vectors

    def take_seconds(self, stopwatches: Sequence[dict[str, float]]) -> None:
        """Records the seconds that every process has spent since the run started or resumed."""
        total = sum(map(collections.Counter, [self._spent_before, *stopwatches]), collections.Counter[str]())
        self.counters.spent = {work: round(total[work], 3) for work in get_args(Work) if work in total}

    def next_row(self, loops_own: dict[str, float]) -> dict[str, float]:
        """Returns what has happened since the row before, and starts the next row."""
        row = self.row_so_far() | loops_own | self.take_scores()
        self._take_validation_loss(row.get("validation/loss"))
        self._learner.take_metrics()
        self._episodes, self._weights = [], []
        self.counters.logged_at = self.steps
        self._logged_seconds, self._logged_updates = self.counters.train_seconds, self._learner.steps
        return row

    def take_scores(self) -> dict[str, float]:
        """Returns the part of a row that reports `unlogged_evaluation`, and counts that as logged."""
        scores, self._evaluated, self.unlogged_evaluation = self._evaluated, {}, None
        return scores

    def row_so_far(self) -> dict[str, float]:
        """Returns what has happened since the row before, and leaves it all for the next row too."""
        counters, learner = self.counters, self._learner
        row = {
            "steps": self.steps,
            "env_steps": counters.env_steps,
            "learner_steps": learner.steps,
            "episodes": counters.episodes,
            "seconds": round(counters.train_seconds, 3),
            "learner/skipped_updates": learner.skipped,
        }
        if seconds := counters.train_seconds - self._logged_seconds:  # none pass while actors' last reports come in
            row["steps_per_second"] = (self.steps - counters.logged_at) / seconds
            row["learner/steps_per_second"] = (learner.steps - self._logged_updates) / seconds
        if self._episodes:
            means = np.average([each[:2] for each in self._episodes], axis=0, weights=self._weights)
            row["episode_return"], row["episode_length"] = means.tolist()
            row |= self._mean_info([each[2] if len(each) > 2 else {} for each in self._episodes], self._weights)
        row |= {f"learner/{name}": value for name, value in learner.metrics_so_far().items()}
        return row | {f"time/{work}": seconds for work, seconds in counters.spent.items()}

    def has_paused(self, at: float) -> bool:
        """Whether the evaluation at these steps has been logged, and the run has more steps to take."""
        counters = self.counters
        return at <= min(counters.evaluated_at, counters.logged_at) and self.steps < self._run.steps

    def is_over(self) -> bool:
        """Whether the run has finished. One that is asked for more steps or a higher target is marked unfinished."""
        counters, target = self.counters, self._run.target_return
        target_holds = counters.reached_target and target is not None and (counters.best_eval_return or 0.0) >= target
        target_holds &= not self.has_new_scoring
        if counters.finished and (self.steps >= self._run.steps or target_holds):
            if self.has_new_scoring or (self._run.evaluates and counters.eval_return is None):
                raise TroupeError(
                    f"this run has finished, at step {self.steps:,}, so new settings of evaluation would do nothing. "
                    "Score it with `troupe eval`, or raise --steps."
                )
            return True
        counters.finished, counters.reached_target = False, target_holds
        return False

    def result(self, folder: RunFolder) -> Result:
        counters, learner = self.counters, self._learner
        return Result(
            folder=folder.path,
            env_steps=counters.env_steps,
            learner_steps=learner.steps,
            skipped_updates=learner.skipped,
            episodes=counters.episodes,
            eval_return=counters.eval_return,
            best_eval_return=counters.best_eval_return,
            train_seconds=round(counters.train_seconds, 3),
            params_sha256=learner.params_sha256(),
            reached_target=counters.reached_target,
            eval_cut_episodes=counters.eval_cut_episodes,
            random_return=counters.random_return,
            beats_random=counters.beats_random,
            kept_budget=counters.kept_budget,
            estimated_return=counters.estimated_return,
        )

    def _take_validation_loss(self, loss: float | None) -> None:
        """Only BC's loss measures its policy. Another agent's follows targets that move as it learns."""
        counters = self.counters
        is_evaluated = self._run.evaluates or counters.best_eval_return is not None
        if loss is None or not math.isfinite(loss) or is_evaluated or built_in_base(self._run.agent) != "bc":
            return
        if counters.best_validation_loss is None or loss < counters.best_validation_loss:
            counters.best_validation_loss, counters.best_at = loss, self.steps
            self.best = self._learner.evaluation_vectors()

    def _mean_info(self, episodes: Sequence[EpisodeInfo], weights: Sequence[int] | None = None) -> EpisodeInfo:
        means = mean_info(episodes, self.counters.reports_success, weights)
        self.counters.reports_success |= "success_rate" in means
        return means


def checkpoint_trees(
    plan: Plan, learner: Learner, board: Scoreboard, callbacks: dict[str, Any], loop: dict[str, Any] | None
) -> dict[str, Any]:
    """Returns all of a checkpoint but replay, as one tree for each file."""
    policy = {
        "spec": plan.spec.to_json(),
        "layout": plan.describe_policy(),
        "last": learner.evaluation_vectors(),
        "best": board.best,
        "steps": {"last": board.steps, "best": board.counters.best_at},
    }
    training = {"counters": dataclasses.asdict(board.counters), "learner": learner.state(), "loop": loop}
    return {"policy": policy, "training": training | {"callbacks": callbacks}}

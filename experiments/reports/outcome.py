"""Finds how good a run's policy is: from new episodes if it can play them, and otherwise from its logs."""

import base64
import math
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...learners.layout import Vectors
from ...runtime.errors import TroupeError
from ...runtime.seeds import Stream
from ..results.estimates import Estimate, interval_of_sample, t_quantile
from ..results.evaluating import evaluate
from ..results.groups import FoundRun
from ..results.loading import load
from ..results.matches import Match
from ..results.players import PairedEvaluation, name_of_player
from ..training.random_play import at_random, can_be_compared
from .series import Series

_FILMED_STEPS = 1000
_WITHOUT_EVALUATION = {
    "estimated_return": "discounted return, estimated from the dataset",
    "episode_return": "return of the latest training episodes",
    "validation/loss": "loss on held-out episodes",
}


class Rival(NamedTuple):
    name: str
    score: Estimate
    lead: Estimate | None = None  # of the policy, on the same episodes


class Outcome(NamedTuple):
    score: Estimate
    meaning: str
    rivals: Sequence[Rival] = ()
    matches: Sequence[tuple[str, str]] = ()  # in a game: each opponent, and the policy's record against it


def played(run: FoundRun, against: Sequence[Any], episodes: int) -> Outcome:
    path, meaning = run.folder.path, f"mean return over {episodes:,} new episodes"
    plan, _ = load(path, "last")
    if plan.spec.game and can_be_compared(plan.spec):
        if against:
            raise TroupeError(f"the agents of {run.source} play together, so they have nobody to play against.")
        random = at_random(plan)(Vectors({}), (0, Stream.EVALUATION))
        own = interval_of_sample(evaluate(path, episodes=episodes).returns)
        return Outcome(own, meaning, [Rival("random play", interval_of_sample(random.returns))])
    others = {"random play": "random"} | {name_of_player(each): each for each in against if each != "random"}
    results = {name: evaluate(path, episodes=episodes, against=each) for name, each in others.items()}
    rivals = [
        Rival(name, interval_of_sample(each.against.returns), each.difference)
        for name, each in results.items()
        if isinstance(each, PairedEvaluation)
    ]
    matches = [(name, str(each.total)) for name, each in results.items() if isinstance(each, Match)]
    meaning += " against random play, from each seat" * bool(matches)
    return Outcome(interval_of_sample(results["random play"].returns), meaning, rivals, matches)


def logged(run: FoundRun, series: Mapping[str, Series]) -> Outcome | None:
    if "eval_return" not in series:
        name = next((name for name in _WITHOUT_EVALUATION if name in series), None)
        return Outcome(Estimate(series[name].last, None, None), _WITHOUT_EVALUATION[name]) if name else None
    mean, count, score = series["eval_return"].last, run.config.get("eval_episodes", 0), None
    if count > 1 and "eval_return_std" in series:
        margin = t_quantile(count - 1) * series["eval_return_std"].last / math.sqrt(count - 1)
        score = Estimate(mean, mean - margin, mean + margin)
    random = summary.random_return if (summary := run.folder.read_summary()) else None
    rivals = [] if random is None else [Rival("random play", Estimate(random, None, None))]
    return Outcome(score or Estimate(mean, None, None), "mean return in the run's latest evaluation", rivals)


def filmed(run: FoundRun) -> str:
    """Returns one episode as an MP4 file in Base64."""
    with tempfile.TemporaryDirectory() as folder:
        evaluate(run.folder.path, episodes=1, max_steps=_FILMED_STEPS, video=(video := Path(folder, "episode.mp4")))
        return base64.b64encode(video.read_bytes()).decode()

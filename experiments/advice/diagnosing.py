"""`diagnose` reads a run's logs, plays its policy for a few seconds, and says why it may not be learning."""

import contextlib
import dataclasses
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ...agents.building.plan import Plan
from ...agents.building.policies import compile_policy
from ...configs.run import RunConfig
from ...environments.opening import may_be_a_simulator, open_environment
from ...environments.specs.spaces import Nest, flatten
from ...learners.layout import Vectors
from ...runtime.errors import readable_number
from ...runtime.files import PathLike
from ...runtime.interrupts import Interrupts
from ...runtime.seeds import Stream
from ...runtime.user_instances import is_instance_name
from ...runtime.users_code import showing_users_frames
from ..results.loading import load
from ..storage.logs import read_rows
from ..storage.run_folder import RunFolder, saved_in
from ..storage.sweep_file import run_or_winner
from ..training.random_play import at_random, can_be_compared, is_better
from . import memory
from .findings import Finding, describe_findings
from .play import Steps, play
from .run_findings import Evidence, findings_in

_ENVIRONMENTS, _MOST_STEPS, _FEWEST_STEPS, _SECONDS = 8, 16_000, 2000, 20.0
FIGURES = {
    "eval_return": "return in the last evaluation",
    "best_eval_return": "return in the best evaluation",
    "random_return": "return of random play",
    "episode_length": "mean length of an episode",
    "terminated_share": "share of episodes that terminate",
    "value": "mean value that the critic predicts",
    "discounted_return": "mean discounted return in play",
    "explained_variance": "share of variance that values explain",
    "entropy_share": "entropy, where uniform play has 1",
    "action_bound_share": "share of actions at a bound",
}


@dataclasses.dataclass(frozen=True)
class Diagnosis:
    """A run's `findings`, the likeliest first, and its latest `figures`. `not_checked` says what was left out, and why.

    Its text is a report.
    """

    run: str
    steps: int
    findings: list[Finding]
    figures: Mapping[str, float]
    not_checked: list[str]

    def json(self) -> str:
        """Returns all its fields as one JSON object."""
        return json.dumps(dataclasses.asdict(self))

    def __str__(self) -> str:
        figures = [f"  {FIGURES[name]:40}{readable_number(value):>12}" for name, value in self.figures.items()]
        left_out = [f"Not checked: {each}." for each in self.not_checked]
        return "\n".join(
            [f"{self.run}, at step {self.steps:,}", *figures, *left_out, "", describe_findings(self.findings)]
        )


@showing_users_frames
def diagnose(folder: PathLike, *, plays: bool = True) -> Diagnosis:
    """Say why a run may not be learning, as a `Diagnosis`. The run may be finished, failed or under way.

    With `plays`, it also plays the run's environment, with the policy for up to 20 seconds, and at random.
    """
    run_folder = RunFolder(run_or_winner(folder))
    (run, config), summary = run_folder.load_configs(), run_folder.read_summary()
    known = (summary.random_return, summary.beats_random) if summary else (None, None)
    evidence = Evidence(run_folder, run, config, list(read_rows(run_folder.metrics_file)), *known, None)
    figures, not_checked = dict[str, float](), []
    if obstacle := obstacle_to_play(run_folder, run) or (None if plays else "that was turned off"):
        not_checked.append(f"what needs play, since {obstacle}")
    else:
        plan, vectors = load(run_folder.path, "last")
        with Interrupts():  # so that SIGTERM too closes the environments
            evidence, steps = _with_random_play(evidence, plan), None
            if not (obstacle := _obstacle_to_study(plan)):
                steps = _play_the_policy(plan, vectors)
                figures = _discounted_return(steps, config) | _endings(steps)
                if figures.get("terminated_share") == 1 and (steps.reward < 0).all():
                    evidence = dataclasses.replace(evidence, costly_length=figures["episode_length"])
                obstacle = _obstacle_to_memory(plan, steps)
        if obstacle:
            not_checked.append(f"the need for memory, since {obstacle}")
        elif steps and getattr(config, "core", "none") == "none":
            evidence = dataclasses.replace(evidence, unexplained=memory.unexplained_shares(steps))
    figures |= dict(_figures(evidence))
    taken = int(evidence.series("steps").max(initial=0))
    figures = {name: figures[name] for name in FIGURES if name in figures}
    return Diagnosis(str(run_folder.path), taken, findings_in(evidence), figures, not_checked)


def obstacle_to_play(folder: RunFolder, run: RunConfig) -> str | None:
    """Says why a run's policy should not be played unasked, if there is a reason."""
    if not run.evaluates or is_instance_name(run.env):  # There may be only one robot, which is not ours to move.
        return "the run has no environment to evaluate in"
    if not saved_in(folder.checkpoints):
        return "the run has no checkpoint yet"
    return "the run has failed" if folder.read_failure() else None


def _obstacle_to_study(plan: Plan) -> str | None:
    if plan.spec.game:
        return "the environment is a game"
    return "the environment makes its own batch, and may exist only once" if may_be_a_simulator(plan.run) else None


def _obstacle_to_memory(plan: Plan, steps: Steps) -> str | None:
    spaces = flatten(plan.spec.observation, plan.spec.observation)
    if sum(space.size if space.is_continuous else space.categories.sum() for space in spaces) > memory.MOST_ENTRIES:
        return f"the observation has more than {memory.MOST_ENTRIES} entries or categories"
    return f"only {steps.reward.size:,} steps were played in the time" if steps.reward.size < _FEWEST_STEPS else None


def _with_random_play(evidence: Evidence, plan: Plan) -> Evidence:
    means, stds = evidence.series("eval_return"), evidence.series("eval_return_std")
    if evidence.random_return is not None or not (len(means) and can_be_compared(plan.spec)):
        return evidence
    random = at_random(plan)(Vectors({}), (plan.run.seed, Stream.EVALUATION))
    is_ahead = is_better(means[-1], stds[-1], plan.run.eval_episodes, random)
    return dataclasses.replace(evidence, random_return=random.mean_return, beats_random=is_ahead)


def _play_the_policy(plan: Plan, vectors: Vectors) -> Steps:
    """It explores as it did at the end of training, so that its steps are like those that it learned from."""
    seed = (plan.run.seed, Stream.EVALUATION)
    policy = compile_policy(plan.agent, plan.spec, "sampling", np.zeros(_ENVIRONMENTS), seed)
    policy.use(plan.unflatten(plan.for_policy(vectors)))

    def act(observation: Nest, first: np.ndarray) -> Nest:
        policy.start_episodes(first)
        return policy(observation)[0]

    environment = open_environment(plan.run.for_evaluation(), _ENVIRONMENTS, seed, plan.spec, limited=True)
    with contextlib.closing(environment):
        return play(environment, act, _MOST_STEPS, _SECONDS, one_hot=True)


def _discounted_return(steps: Steps, config: Any) -> dict[str, float]:
    """A value looks past time limits, so this sums rewards on into the next episode, and stops only at terminations."""
    if not hasattr(config, "discount"):
        return {}
    returns, following = np.zeros(steps.reward.shape), 0.0
    for time in reversed(range(len(returns))):
        returns[time] = following = steps.reward[time] + config.discount * ~steps.terminated[time] * following
    return {"discounted_return": float(returns[: math.ceil(len(returns) / 2)].mean())}


def _endings(steps: Steps) -> dict[str, float]:
    """These show a policy that ends its episodes early, to escape their costs."""
    if not steps.episodes:
        return {}
    length = float(np.mean([each.length for each in steps.episodes]))
    return {"episode_length": length, "terminated_share": float(steps.terminated.sum() / steps.last.sum())}


def _figures(evidence: Evidence) -> Iterator[tuple[str, float]]:
    latest = {name: evidence.learners(name) for name in ("explained_variance", "entropy_share", "action_bound_share")}
    latest["explained_variance"] = latest["explained_variance"].clip(-1)  # Equal returns can make it hugely negative.
    evaluations = evidence.series("eval_return")
    latest |= {"eval_return": evaluations, "best_eval_return": np.sort(evaluations), "value": evidence.values}
    yield from ((name, float(values[-1])) for name, values in latest.items() if len(values))
    if evidence.random_return is not None:
        yield "random_return", evidence.random_return

"""The reasons why a run may not be learning, each as a rule on its logs and on some play."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...configs.run import RunConfig
from ...environments.episodes.tally import TEAM_RETURN
from ...runtime.errors import readable_number
from ..storage.run_folder import RunFolder
from .environment_findings import SPARSE_REWARD_ADVICE
from .findings import Finding

_FAR_BEYOND = 5.0  # times the largest possible return
_FEW_STEPS = 10
_LITTLE_ENTROPY = 0.03  # of a uniform policy's


@dataclasses.dataclass(frozen=True)
class Evidence:
    """What is known of a run. The last four need its environment, and are None without that."""

    folder: RunFolder
    run: RunConfig
    config: Any
    rows: Sequence[dict[str, Any]]
    random_return: float | None
    beats_random: bool | None
    unexplained: tuple[float, float] | None  # of the return's variance, without and with earlier observations
    costly_length: float | None = None  # the policy's mean, if all its episodes terminate and all its steps cost

    def series(self, key: str) -> np.ndarray:
        """Returns a metric's finite values, in order."""
        values = (row.get(key) for row in self.rows)
        return np.array([each for each in values if isinstance(each, int | float) and math.isfinite(each)])

    def learners(self, *names: str) -> np.ndarray:
        """Returns the first of these metrics that the learner logs, under any objective or team."""
        keys = sorted({key for row in self.rows[-3:] for key in row if key.startswith("learner/")})
        found = (key for name in names for key in keys if key.endswith(f"/{name}"))
        return self.series(next(found, ""))

    @property
    def first_return(self) -> float:
        """What the run has to improve on: the return of random play, or else the lower of its own first ones."""
        firsts = [curve[0] for curve in map(self.series, ("episode_return", "eval_return")) if len(curve)]
        return min(firsts, default=0.0) if self.random_return is None else self.random_return

    @property
    def values(self) -> np.ndarray:
        """The mean value that the critic predicts. The metric `value` of a further objective may be anything."""
        alone = self.series("learner/value")
        return alone if len(alone) else self.learners("q", "ppo/value", "impala/value")


def findings_in(evidence: Evidence) -> list[Finding]:
    """Returns the likeliest cause first. A run that is no better than random play has at least that finding."""
    causes = (_diverged, _failed, _no_reward, _needs_memory, _fell, _lost_entropy)
    hints = (_gives_up, _clipped_rewards, _still_improving, _stuck_at_bounds)
    found = [finding for rule in (*causes, *hints) for finding in rule(evidence)]
    return found or list(_no_better_than_random(evidence))


def _lower_rate(evidence: Evidence) -> str:
    return f"Train anew with --learning-rate {evidence.config.learning_rate / 4:.2g}"


def _diverged(evidence: Evidence) -> Iterator[Finding]:
    skipped, updates = evidence.series("learner/skipped_updates"), evidence.series("learner_steps")
    failure = evidence.folder.read_failure() or ""
    count = int(skipped[-1]) if len(skipped) else 0
    if (count and count >= updates[-1] / 100) or "updates in a row were skipped" in failure:
        count = max(count, evidence.config.max_skipped_updates if failure else 0)
        yield Finding(
            "diverged",
            f"{count:,} updates or more were skipped, because their loss or gradient was not finite, or too large.",
            f"{_lower_rate(evidence)}. In a loss of your own, look for a logarithm, root or division that can meet 0.",
            {"skipped_updates": count},
        )
        return
    values, rewards = np.abs(evidence.values[-3:]), evidence.series("learner/largest_reward")
    discount = getattr(evidence.config, "discount", 1.0)
    if not (len(values) and rewards.any()):
        return
    lengths = evidence.series("episode_length")
    horizon = 1 / (1 - discount) if discount < 1 else lengths.max() if len(lengths) else math.inf
    if values.min() > _FAR_BEYOND * (most := float(rewards.max() * horizon)):
        yield Finding(
            "diverged",
            f"the critic's values have a size of {values[-1]:.3g}, but no return can be larger than {most:.3g}.",
            f"{_lower_rate(evidence)}, --normalization layer, or a lower --discount.",
            {"value": float(values[-1]), "largest_possible_return": most},
        )


def _failed(evidence: Evidence) -> Iterator[Finding]:
    if (failure := evidence.folder.read_failure()) and "updates in a row were skipped" not in failure:
        steps = evidence.series("steps").max(initial=0)
        advice = f"Fix that, and go on with `{evidence.folder.resume_command}`."
        yield Finding("failed", f"the run ended with an error: {failure}", advice, {"steps": int(steps)})


def _no_reward(evidence: Evidence) -> Iterator[Finding]:
    """A policy that was perfect from the start has equal returns too, but random play then has another."""
    is_game = any(key.startswith(TEAM_RETURN) for row in evidence.rows for key in row)
    if not hasattr(evidence.config, "discount") or (is_game and evidence.beats_random is None):
        return  # Cloning needs no reward, and the rewards of rivals cancel out.
    returns = np.concatenate([evidence.series(key) for key in ("episode_return", "eval_return")])
    largest = evidence.series("learner/largest_reward")
    is_always_zero = len(largest) and not largest.any() and not returns.any()
    is_constant = len(evidence.series("episode_return")) > 1 and np.allclose(returns, returns[0], rtol=1e-6, atol=0)
    if (is_always_zero or is_constant) and not evidence.beats_random:
        each, steps = float(returns[0]) if len(returns) else 0.0, int(evidence.series("steps")[-1])
        yield Finding(
            "no_reward",
            f"in {steps:,} steps, the return was always {each:g}, so no action looked better than another.",
            SPARSE_REWARD_ADVICE,
            {"return": each, "steps": steps},
        )


def _fell(evidence: Evidence) -> Iterator[Finding]:
    """It must have lost half of what it had gained, and more than the noise of its returns explains."""
    if len(curve := evidence.series("eval_return")) > 1:
        noise = evidence.series("eval_return_std").max(initial=0) / math.sqrt(max(evidence.run.eval_episodes, 1))
    elif len(curve := evidence.series("episode_return")) > 1:
        curve, noise = _smoothed(curve), _noise(curve)
    else:
        return
    start, best, last = evidence.first_return, float(curve.max()), float(curve[-1])
    if best - start > 4 * noise and best - last > max((best - start) / 2, 4 * noise):
        yield Finding(
            "collapsed",
            f"the return reached {readable_number(best)}, and then fell to {readable_number(last)}.",
            f"{_lower_rate(evidence)}. Or use this run's best policy, with --checkpoint best.",
            {"best_return": best, "last_return": last},
        )


def _needs_memory(evidence: Evidence) -> Iterator[Finding]:
    without, with_history = evidence.unexplained or (0.0, 0.0)
    if without - with_history > 0.1 and with_history < 0.6 * without:
        has_core = hasattr(evidence.config, "core")
        yield Finding(
            "needs_memory",
            f"the present observation explains {1 - without:.0%} of the variance of the return, and with earlier ones "
            f"{1 - with_history:.0%}. So it hides something that matters, such as a speed or an earlier cue.",
            f"Add what is missing to the observation, or train {'' if has_core else 'ppo '}with --core gru.",
            {"explained_by_the_present": 1 - without, "explained_with_earlier": 1 - with_history},
        )


def _lost_entropy(evidence: Evidence) -> Iterator[Finding]:
    shares = evidence.learners("entropy_share")
    if evidence.beats_random is False and len(shares) and shares[-1] < _LITTLE_ENTROPY:
        more = ", and --entropy-cost 0.02" if hasattr(evidence.config, "entropy_cost") else ""
        yield Finding(
            "collapsed",
            f"the policy's entropy fell to {shares[-1]:.1%} of a uniform policy's before it had learned, so it has "
            "stopped exploring.",
            f"{_lower_rate(evidence)}{more}.",
            {"entropy_share": float(shares[-1])},
        )


def _gives_up(evidence: Evidence) -> Iterator[Finding]:
    lengths, length = evidence.series("episode_length"), evidence.costly_length
    first = float(lengths[: len(lengths) // 10 + 1].max(initial=0))  # The very first episodes to end are short ones.
    if length and length <= min(_FEW_STEPS, first / 3):
        yield Finding(
            "gives_up",
            f"every step costs something, and the policy has learned to end its episodes after {length:.3g} steps, "
            f"where they first took {first:.3g}. Unless it is reaching a goal, it is escaping those costs.",
            "Make the penalty for that ending larger than the cost of all the steps that it saves.",
            {"episode_length": length, "first_episode_length": first},
        )


def _clipped_rewards(evidence: Evidence) -> Iterator[Finding]:
    shares = evidence.learners("reward_clipped_share")
    if evidence.beats_random is False and (share := float(shares[len(shares) // 2 :].max(initial=0))):
        largest = float(evidence.series("learner/largest_reward").max(initial=0))
        yield Finding(
            "rare_huge_rewards",
            f"a few rewards, of up to {largest:.3g}, are so much larger than the rest that they are clipped.",
            "If they are glitches, remove them, or add --reward-clip. Otherwise bring them nearer to the others.",
            {"clipped_share": share, "largest_reward": largest},
        )


def _still_improving(evidence: Evidence) -> Iterator[Finding]:
    """The last third of the run must have added a tenth of all its gain, also in evaluation, which does not explore."""
    found = []
    for key in ("episode_return", "eval_return"):
        if len(curve := evidence.series(key)) < 6:
            continue
        before, last = (float(part.mean()) for part in np.array_split(curve[len(curve) // 2 :], 3)[::2])
        start = evidence.first_return
        if not (
            last > start and last - before > max((last - start) / 10, 2 * _noise(curve) / math.sqrt(len(curve) / 6))
        ):
            return
        found.append((before, last))
    if found:
        (before, last), steps = found[0], 2 * evidence.run.steps
        yield Finding(
            "still_improving",
            f"the return was still rising, from {readable_number(before)} soon after halfway to "
            f"{readable_number(last)} at the end.",
            f"Train it for longer, with `{evidence.folder.resume_command} --steps {steps}`.",
            {"return_after_halfway": before, "last_return": last},
        )


def _stuck_at_bounds(evidence: Evidence) -> Iterator[Finding]:
    shares = evidence.series("learner/action_bound_share")
    if evidence.beats_random is False and len(shares) and shares[-1] > 0.7:
        yield Finding(
            "actions_at_bounds",
            f"{shares[-1]:.0%} of the actions lie at a bound, where the policy gets almost no gradient.",
            f"{_lower_rate(evidence)}, or narrow the action space to what makes sense.",
            {"action_bound_share": float(shares[-1])},
        )


def _no_better_than_random(evidence: Evidence) -> Iterator[Finding]:
    if evidence.beats_random is False and evidence.random_return is not None:
        last = float(evidence.series("eval_return")[-1])
        yield Finding(
            "no_better_than_random",
            f"the policy returns {readable_number(last)}, and random play {readable_number(evidence.random_return)}. "
            f"Over {evidence.run.eval_episodes:,} episodes, that is no clear lead. The logs show no cause.",
            f"Look at the environment with `troupe check --env {evidence.run.env}`. Then give it more --steps, or tune "
            "it with `troupe sweep` and --search auto.",
            {"eval_return": last, "random_return": evidence.random_return},
        )


def _smoothed(curve: np.ndarray) -> np.ndarray:
    width = max(len(curve) // 10, 1)
    totals = np.append(0, np.cumsum(curve))
    return (totals[width:] - totals[:-width]) / width


def _noise(curve: np.ndarray) -> float:
    """Returns the deviation of one point about the trend, from the curve's second differences."""
    return float(np.abs(np.diff(curve, 2)).mean() / 2) if len(curve) > 2 else 0.0

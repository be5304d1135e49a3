"""Estimates the returns of policies from one dataset, and says where that cannot support an estimate."""

import dataclasses
import functools
import json
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from ...agents.building.plan import Plan
from ...environments.specs.spaces import Nest, map_spaces
from ...environments.specs.spec import EnvironmentSpec
from ...learners.layout import Vectors
from ...replay.datasets.episodes import Episode, to_transitions
from ...replay.items import Transitions, select
from ...runtime.errors import TroupeError
from ..results.estimates import t_quantile
from .fitted_q import FittedQ, in_chunks
from .support import Support

Act = Callable[[Nest], Nest]  # from any number of observations to actions, both in the agent's form
MOST_UNTRIED = 0.25
_FITS, _FEWEST_STEPS = 5, 100


@dataclasses.dataclass(frozen=True)
class ReturnEstimate:
    """A policy's discounted return from a dataset's first states. Without a `mean_return`, `reason` says why."""

    mean_return: float | None
    low: float | None  # the ends of a 95% interval
    high: float | None
    data_return: float  # of the policy that made the data, counted in the same way
    untried_share: float  # of the logged observations, at which the policy does what the data never did nearby
    discount: float
    episodes: int
    reason: str | None = None

    def __str__(self) -> str:
        own = f"no estimate: {self.reason}"
        if self.mean_return is not None:
            own = f"estimated return {self.mean_return:.4g} (95% interval {self.low:.4g} to {self.high:.4g})"
        return (
            f"{own}\nthe data's own return is {self.data_return:.4g}, over {self.episodes:,} episodes\n"
            f"returns are discounted by {self.discount:g} a step, and go on past time limits\n"
            f"the policy strays from the data at {self.untried_share:.0%} of its observations"
        )

    def json(self) -> str:
        """Returns these fields as one JSON object."""
        return json.dumps(dataclasses.asdict(self))


class Guess(NamedTuple):
    """The result of one fit, by which a run compares its checkpoints."""

    mean_return: float | None
    untried_share: float


class Estimator:
    def __init__(self, episodes: Sequence[Episode], spec: EnvironmentSpec, discount: float) -> None:
        if discount == 1 and not all(each.terminated for each in episodes):
            raise TroupeError("with a discount of 1, a return has no end unless every episode terminates. Lower it.")
        self._episodes, self._spec, self._discount = episodes, spec, discount
        self._steps = to_transitions(episodes, spec, Transitions(discount=1.0))
        stops = np.cumsum([len(each.rewards) for each in episodes])
        self._first, self._last = np.append(0, stops[:-1]), stops - 1
        self._support = Support(self._steps, spec)

    def estimate(self, act: Act, seed: int = 0) -> ReturnEstimate:
        """Each fit has its own first weights, and weighs the steps at random, as in a Bayesian bootstrap.

        The interval adds the variance between fits to that between first states.
        """
        untried = self._support.untried_share(act)
        known = (self._data_return(), untried, self._discount, len(self._episodes))
        if reason := self._reason_against(untried):
            return ReturnEstimate(None, None, None, *known, reason)
        random, size = np.random.default_rng(seed), self._steps.size
        weights = [random.standard_exponential(size, np.float32) for _ in range(_FITS)]
        values = self._first_values(act, weights, int(random.integers(2**30)))
        between_starts = values.mean(axis=0).var() / max(len(self._first) - 1, 1)
        between_fits = values.mean(axis=1).var(ddof=1) * (1 + 1 / _FITS)
        margins = (
            t_quantile(_FITS - 1) ** 2 * between_fits,
            t_quantile(max(len(self._first) - 1, 1)) ** 2 * between_starts,
        )
        mean, margin = float(values.mean()), math.sqrt(sum(margins))
        return ReturnEstimate(mean, mean - margin, mean + margin, *known)

    def guess(self, act: Act) -> Guess:
        """Every call uses the same random numbers, so two policies differ by less than each one's error."""
        if self._reason_against(untried := self._support.untried_share(act)):
            return Guess(None, untried)
        return Guess(float(self._first_values(act, [np.ones(self._steps.size, np.float32)], 0).mean()), untried)

    @functools.cached_property
    def _fitted(self) -> FittedQ:
        return FittedQ(self._steps, self._spec, self._discount)

    def _reason_against(self, untried: float) -> str | None:
        if self._steps.size < _FEWEST_STEPS:
            return f"the dataset has only {self._steps.size} steps, and at least {_FEWEST_STEPS} are needed."
        if untried > MOST_UNTRIED:
            return (
                f"at {untried:.0%} of the logged observations, the policy does what the data never did nearby, and "
                f"above {MOST_UNTRIED:.0%} the data cannot tell what follows. Log more varied actions, or train a "
                "policy that stays nearer to the data."
            )
        return None

    def _first_values(self, act: Act, weights: Sequence[np.ndarray], seed: int) -> np.ndarray:
        """Returns values [fits, episodes] of the first states."""
        first = select(self._steps.observation, self._first)
        first_actions, next_actions = act(first), act(self._steps.next_observation)
        fits = (self._fitted.fit(next_actions, each, seed + place) for place, each in enumerate(weights))
        return np.array([q(first, first_actions) for q in fits])

    def _data_return(self) -> float:
        """Sums the logged rewards. Where a time limit cut an episode, the logged actions' own values complete it."""
        steps, last, discount = self._steps, self._last, self._discount
        is_cut, rest = steps.discount[last] > 0, np.asarray(steps.reward[last], float)
        weights = np.ones(steps.size, np.float32)
        weights[last[is_cut]] = 0  # The action that followed these is unknown.
        if (is_cut & (discount ** (last - self._first + 1) > 1e-3)).any() and weights.any():
            following = select(steps.action, np.minimum(np.arange(steps.size) + 1, steps.size - 1))
            q = self._fitted.fit(following, weights, 0)
            rest = np.where(is_cut, q(*select((steps.observation, steps.action), last)), rest)
        rewards = (np.append(each.rewards[:-1], end) for each, end in zip(self._episodes, rest, strict=True))
        return float(np.mean([each @ discount ** np.arange(len(each)) for each in rewards]))


def can_be_estimated(plan: Plan) -> bool:
    """Whether a run scores its own policy by estimates: it learns values from a dataset, and has no environment."""
    if not plan.data or plan.run.env or not plan.run.eval_episodes or not hasattr(plan.config, "discount"):
        return False
    has_finite_returns = plan.config.discount < 1 or all(each.terminated for each in plan.data.episodes)
    return has_finite_returns and not jax.tree.leaves(plan.agent.policy.initial_state)


def acting_of(plan: Plan) -> Callable[[Vectors], Act]:
    """Returns what turns a run's parameters into its policy, as evaluation plays it."""
    if plan.spec.game or jax.tree.leaves(plan.agent.policy.initial_state):
        raise TroupeError("an estimate needs a policy of one agent without a memory. Evaluate this one by playing it.")
    compiled = functools.cache(plan.policy_for_evaluation)

    def with_vectors(vectors: Vectors) -> Act:
        def act_on_chunk(observation: Nest) -> Nest:
            policy = compiled(len(jax.tree.leaves(observation)[0]))
            policy.use_vectors(vectors, plan.unflatten)
            return policy(observation)[0]

        return lambda observation: as_taken(plan.spec, in_chunks(act_on_chunk, observation))

    return with_vectors


def as_taken(spec: EnvironmentSpec, actions: Nest) -> Nest:
    """Clips actions to their bounds, as they would be on their way to the environment."""
    return map_spaces(lambda space, part: space.from_raw_action(space.to_raw_action(part)), spec.action, actions)

"""Hindsight replays each step as if its goal had been one that came later (Andrychowicz et al., 2017)."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ..environments.goals.judge import ACHIEVED, DESIRED, Goals, Verdicts
from ..environments.host.calls import Call
from ..environments.specs.spaces import Nest
from ..runtime.errors import TroupeError
from .adders import WindowAdder, cut_items
from .items import Item, Trajectory, Transitions, concatenate, has_info, select

_LONGEST_STRETCH = 1000  # a longer episode is relabelled in parts, so that it need not end
_STEPS_PER_EXCUSE = 100_000  # so that one freak reward does not end a long run


class Audit(NamedTuple):
    """The parts of real steps that hold under any goal, and whether `compute_reward` explains their rewards."""

    penalty: Any  # a crash ends the episode under any goal, and costs what it cost
    discount: Any
    computed: Any
    is_unexplained: Any


def audit(steps: Trajectory, goals: Goals) -> Audit:
    """Compares real steps with what `goals` computes for them. Like `relabel`, it also works in compiled code."""
    xp, paid, achieved = steps.reward.__array_namespace__(), steps.reward, steps.next_observation[ACHIEVED]
    real = _judge(steps, achieved, steps.observation[DESIRED], goals)
    differs = ~_is_close(real.reward, paid)
    if xp is not np or differs.any():
        # An environment may move its goal first and then pay, and rounding can move a goal across a threshold.
        for goal in (steps.observation[DESIRED], steps.next_observation[DESIRED]):
            nearby = [_judge(steps, goals.nudged(achieved, goal, way), goal, goals).reward for way in (-1, 0, 1)]
            differs &= ~_is_close(paid.clip(xp.stack(nearby).min(axis=0), xp.stack(nearby).max(axis=0)), paid)
    is_penalised = differs & (steps.discount == 0) & (paid < real.reward)
    penalty = xp.where(is_penalised, paid - real.reward, np.float32(0))
    discount = xp.where(real.terminated & ~is_penalised, np.float32(1), steps.discount)
    return Audit(penalty, discount, real.reward, differs & ~is_penalised)


def relabel(steps: Trajectory, penalty: Any, achieved: Nest, goal: Nest, goals: Goals) -> Trajectory:
    """Gives steps [T, N] the rewards and endings of each column's `goal`. They must have an audit's discounts."""
    xp = steps.reward.__array_namespace__()
    goal = jax.tree.map(lambda own, each: xp.broadcast_to(own, each.shape), goal, achieved)
    reward, terminated = _judge(steps, achieved, goal, goals)
    return steps._replace(reward=reward + penalty, discount=steps.discount * ~terminated, last=steps.last | terminated)


def with_goal(items: Item, goal: Nest) -> Item:
    return items._replace(
        observation=items.observation | {DESIRED: goal}, next_observation=items.next_observation | {DESIRED: goal}
    )


class RewardCheck:
    """Refuses an environment that pays other rewards than its `compute_reward` gives."""

    def __init__(self, name: str) -> None:
        self._name, self._steps, self._unexplained = name, 0, 0

    def add(self, steps: int, unexplained: int, paid: float, computed: float) -> None:
        """Counts steps. `paid` and `computed` are the rewards of any one that is unexplained."""
        self._steps, self._unexplained = self._steps + steps, self._unexplained + unexplained
        if unexplained and self._unexplained > self._steps // _STEPS_PER_EXCUSE:
            raise TroupeError(
                f"{self._name} paid {paid:g} for a step where its compute_reward gives {computed:g}, "
                "so hindsight would teach another task than the real one. Make them agree: "
                "a wrapper that changes rewards or goals needs its own compute_reward, and a term that no goal "
                "decides can reach it through info, with --info KEY."
            )


class HindsightAdder(WindowAdder):
    """Holds each episode until it ends, and then makes `goals_per_step` transitions of each step.

    An item is whole once it is made, so it does not matter what else replay still holds.
    """

    def __init__(self, spec: Transitions, goals: Goals, goals_per_step: int, seed: Sequence[int]) -> None:
        super().__init__(spec)
        self._goals, self._goals_per_step, self._seed = goals, goals_per_step, seed
        self._unlabelled: Any = 0  # for each environment: how many of the latest steps are not yet relabelled
        self._outdated: Any = 0  # and how many of those were paid before the latest call, perhaps by other rules
        self._stretches = self._calls_seen = 0
        self._check = RewardCheck(goals.name)

    def follow(self, calls: Sequence[Call], closing: contextlib.ExitStack) -> None:
        """Judges from now on as the environments do after these calls. `closing` ends with the environments."""
        if len(calls) > self._calls_seen:
            self._goals.follow(calls, closing)
            self._calls_seen, self._outdated = len(calls), np.copy(self._unlabelled)

    def add(self, steps: Trajectory) -> Item | None:
        self._pending.append(steps)
        self._unlabelled = self._unlabelled + np.full(steps.last.shape[1], len(steps.last))
        self._outdated = self._outdated + np.zeros_like(self._unlabelled)
        if not any(each.last.any() for each in self._pending[-2:]) and self._unlabelled.max() < _LONGEST_STRETCH:
            return None
        held = concatenate(self._pending)
        ended = sorted(self._take_ended(held.last))
        longest = self._unlabelled.max()
        self._pending = [select(held, slice(-longest, None))] if longest else []
        items = []
        for stop, row, start in ended:
            items.append(self._relabel(select(held, np.s_[start:stop, row]), self._outdated[row]))
            self._outdated[row] = max(self._outdated[row] - (stop - start), 0)
        return concatenate(items) if items else None

    def steps_until(self, items: int) -> int:
        return -(-items // self._goals_per_step)

    def state(self) -> Any:
        return {"steps": super().state(), "waiting": self._unlabelled, "stretches": self._stretches}

    def restore(self, state: Any, like: Trajectory) -> None:
        super().restore(state["steps"], like)
        self._unlabelled, self._stretches = state["waiting"], state["stretches"]

    def _take_ended(self, last: np.ndarray) -> list[tuple[int, int, int]]:
        """Returns the stop, environment and start of each complete stretch, and counts it as relabelled."""
        ended = []
        for row, flags in enumerate(last.T):
            start = len(flags) - self._unlabelled[row]
            while (ahead := flags[start : start + _LONGEST_STRETCH]).any() or len(ahead) == _LONGEST_STRETCH:
                stop = start + (ahead.argmax() + 1 if ahead.any() else len(ahead))
                ended.append((stop, row, start))
                start = stop
            self._unlabelled[row] = len(flags) - start
        return ended

    def _relabel(self, stretch: Trajectory, outdated: int) -> Item:
        """Makes the items of one stretch. Each is cut from a column of its own n steps, which all have its goal."""
        self._stretches += 1
        length, random = len(stretch.reward), np.random.default_rng([*self._seed, self._stretches])
        start = np.repeat(np.arange(length), self._goals_per_step)
        time = np.minimum(start + np.arange(self.spec.length)[:, None], length - 1)
        goal = select(stretch.next_observation[ACHIEVED], random.integers(start, length))
        found = audit(stretch, self._goals)
        is_wrong = found.is_unexplained & (np.arange(length) >= outdated)
        first = is_wrong.argmax()
        self._check.add(length, int(is_wrong.sum()), float(stretch.reward[first]), found.computed[first])
        steps = select(stretch._replace(discount=found.discount), time)._replace(last=time == length - 1)
        steps = relabel(steps, found.penalty[time], steps.next_observation[ACHIEVED], goal, self._goals)
        return with_goal(cut_items(steps, self.spec), goal)


def _judge(steps: Trajectory, achieved: Nest, goal: Nest, goals: Goals) -> Verdicts:
    shape, count = steps.reward.shape, steps.reward.size
    arguments = (achieved, goal, steps.info if has_info(steps.extras) else {})
    rows = jax.tree.map(lambda leaf: leaf.reshape(count, *leaf.shape[len(shape) :]), arguments)
    return Verdicts(*(each.reshape(shape) for each in goals.judge(count, *rows)))


def _is_close(computed: Any, paid: Any) -> Any:
    return abs(computed - paid) <= 1e-4 + 1e-3 * abs(paid)

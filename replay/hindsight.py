"""Hindsight replay: each step again, as if its goal had been one that came later (Andrychowicz et al., 2017)."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ..environments.calls import Call
from ..environments.goals import ACHIEVED, DESIRED, Goals, Verdicts
from ..environments.spaces import Nest
from ..runtime.errors import TroupeError
from .adders import cut_items, end_latest_step
from .items import Item, Trajectory, Transitions, concatenate, has_info, select

_LONGEST_STRETCH = 1000  # a longer episode is relabelled in parts, so that it need not end
_STEPS_PER_EXCUSE = 100_000  # so that one freak reward does not end a long run


class HindsightAdder:
    """An `Adder` that holds each episode until it ends, and then makes `goals_per_step` transitions of each step.

    An item is whole once it is made, so it does not matter what else replay still holds.
    """

    def __init__(self, spec: Transitions, goals: Goals, goals_per_step: int, seed: Sequence[int]) -> None:
        self._spec, self._goals, self._goals_per_step, self._seed = spec, goals, goals_per_step, seed
        self._pending: list[Trajectory] = []
        self._waiting: Any = 0  # for each environment: how many of the latest steps are not yet relabelled
        self._outdated: Any = 0  # and how many of those were paid before the latest call, perhaps by other rules
        self._stretches = self._calls_seen = self._steps_checked = self._disagreements = 0

    def follow(self, calls: Sequence[Call], closing: contextlib.ExitStack) -> None:
        """Judge from now on as the environments do after these calls. `closing` ends with the environments."""
        if len(calls) > self._calls_seen:
            self._goals.follow(calls, closing)
            self._calls_seen, self._outdated = len(calls), np.copy(self._waiting)

    def add(self, steps: Trajectory) -> Item | None:
        self._pending.append(steps)
        self._waiting = self._waiting + np.full(steps.last.shape[1], len(steps.last))
        self._outdated = self._outdated + np.zeros_like(self._waiting)
        if not any(each.last.any() for each in self._pending[-2:]) and self._waiting.max() < _LONGEST_STRETCH:
            return None
        held = concatenate(self._pending)
        ended = sorted(self._take_ended(held.last))
        longest = self._waiting.max()
        self._pending = [select(held, slice(-longest, None))] if longest else []
        items = []
        for stop, row, start in ended:
            items.append(self._relabel(select(held, np.s_[start:stop, row]), self._outdated[row]))
            self._outdated[row] = max(self._outdated[row] - (stop - start), 0)
        return concatenate(items) if items else None

    def steps_until(self, items: int) -> int:
        return -(-items // self._goals_per_step)

    def end_episodes(self, rows: np.ndarray) -> None:
        end_latest_step(self._pending, rows)

    def state(self) -> Any:
        steps = jax.tree.leaves(concatenate(self._pending)) if self._pending else []
        return {"steps": steps, "waiting": self._waiting, "stretches": self._stretches}

    def restore(self, state: Any, like: Trajectory) -> None:
        self._pending = [jax.tree.unflatten(jax.tree.structure(like), state["steps"])] if state["steps"] else []
        self._waiting, self._stretches = state["waiting"], state["stretches"]

    def _take_ended(self, last: np.ndarray) -> list[tuple[int, int, int]]:
        """The stop, environment and start of each stretch that is complete. They no longer count as waiting."""
        ended = []
        for row, flags in enumerate(last.T):
            start = len(flags) - self._waiting[row]
            while (ahead := flags[start : start + _LONGEST_STRETCH]).any() or len(ahead) == _LONGEST_STRETCH:
                stop = start + (ahead.argmax() + 1 if ahead.any() else len(ahead))
                ended.append((stop, row, start))
                start = stop
            self._waiting[row] = len(flags) - start
        return ended

    def _relabel(self, stretch: Trajectory, outdated: int) -> Item:
        """Each new item is a column of its own n steps, all of which have its goal."""
        self._stretches += 1
        length, random = len(stretch.reward), np.random.default_rng([*self._seed, self._stretches])
        start = np.repeat(np.arange(length), self._goals_per_step)
        time = np.minimum(start + np.arange(self._spec.n_step)[:, None], length - 1)
        later = np.broadcast_to(random.integers(start, length), time.shape)
        steps, goal = select(stretch, time), select(stretch.next_observation[ACHIEVED], later)
        reward, terminated = self._judge(steps, goal)

        real = self._judge(stretch, stretch.observation[DESIRED])
        differs = self._disagrees(stretch, real.reward)
        # A crash ends the episode under any goal, and costs what it cost.
        is_penalised = differs & (stretch.discount == 0) & (stretch.reward < real.reward)
        penalty = np.where(is_penalised, stretch.reward - real.reward, np.float32(0))
        discount = np.where(real.terminated & ~is_penalised, np.float32(1), stretch.discount)
        self._check(stretch.reward, real.reward, differs & ~is_penalised & (np.arange(length) >= outdated))
        relabelled = steps._replace(
            observation=steps.observation | {DESIRED: goal},
            next_observation=steps.next_observation | {DESIRED: goal},
            reward=reward + penalty[time],
            discount=discount[time] * ~terminated,
            last=terminated | (time == length - 1),
        )
        return cut_items(relabelled, self._spec)

    def _judge(self, steps: Trajectory, goal: Nest, nudge: int = 0) -> Verdicts:
        """By what each step has achieved once it is over."""
        shape, achieved = steps.reward.shape, steps.next_observation[ACHIEVED]
        achieved = self._goals.nudged(achieved, goal, nudge) if nudge else achieved
        arguments = (achieved, goal, steps.info if has_info(steps.extras) else {})
        rows = jax.tree.map(lambda leaf: leaf.reshape(steps.reward.size, *leaf.shape[len(shape) :]), arguments)
        return Verdicts(*(each.reshape(shape) for each in self._goals.judge(steps.reward.size, *rows)))

    def _disagrees(self, stretch: Trajectory, computed: np.ndarray) -> np.ndarray:
        """The steps whose real reward `compute_reward` does not explain."""
        differs = ~_is_close(computed, stretch.reward)
        if differs.any():
            # An environment may move its goal first and then pay, and rounding can move a goal across a threshold.
            for goal in (stretch.observation[DESIRED], stretch.next_observation[DESIRED]):
                nearby = np.array([self._judge(stretch, goal, nudge).reward for nudge in (-1, 0, 1)])
                differs &= ~_is_close(stretch.reward.clip(nearby.min(axis=0), nearby.max(axis=0)), stretch.reward)
        return differs

    def _check(self, paid: np.ndarray, computed: np.ndarray, differs: np.ndarray) -> None:
        self._steps_checked += len(differs)
        self._disagreements += int(differs.sum())
        if differs.any() and self._disagreements > self._steps_checked // _STEPS_PER_EXCUSE:
            raise TroupeError(
                f"{self._goals.name} paid {paid[differs][0]:g} for a step where its compute_reward gives "
                f"{computed[differs][0]:g}, so hindsight would teach another task than the real one. Make them agree: "
                "a wrapper that changes rewards or goals needs its own compute_reward, and a term that no goal "
                "decides can reach it through info, with --info KEY."
            )


def _is_close(computed: np.ndarray, paid: np.ndarray) -> np.ndarray:
    return np.isclose(computed, paid, rtol=1e-3, atol=1e-4)

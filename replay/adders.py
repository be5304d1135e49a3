"""Adders cut the steps of a batch of environments into items, with no Python work per environment.

Steps arrive as a `Trajectory` whose every field starts with [T, B], `state` and `version` too.
"""

from typing import Any

import jax
import numpy as np

from .items import Item, Trajectory, Transition, concatenate, select
from .tables import Sequences, Transitions


class Adder:
    """Holds the steps that wait for their successors."""

    def __init__(self, spec: Transitions | Sequences) -> None:
        self._spec = spec
        self._pending: list[Trajectory] = []
        self._span, self.period = (spec.n_step, 1) if isinstance(spec, Transitions) else (spec.length, spec.period)

    def steps_until(self, items: int) -> int:
        """The steps after which each environment will have given `items` more items."""
        return self._span + (items - 1) * self.period - self._waiting

    def add(self, steps: Trajectory) -> Item | None:
        """The items that these steps complete, oldest first."""
        if (limit := self._spec.reward_clip) is not None:
            steps = steps._replace(reward=np.clip(steps.reward, -limit, limit))
        self._pending.append(steps)
        count = (self._waiting - self._span) // self.period + 1
        if count <= 0:
            return None
        steps = concatenate(self._pending)
        self._pending = [select(steps, slice(count * self.period, None))]
        self._pending = self._pending if self._waiting else []
        if isinstance(self._spec, Transitions):
            return n_step_transitions(steps, count, self._spec)
        return _sequences(steps, count, self._spec)

    def end_episodes(self) -> None:
        """Treat the latest step as a time limit, because its episodes will not go on."""
        if self._pending:
            last = self._pending[-1].last.copy()
            last[-1] = True
            self._pending[-1] = self._pending[-1]._replace(last=last)

    def state(self) -> list[np.ndarray]:
        return jax.tree.leaves(concatenate(self._pending)) if self._pending else []

    def restore(self, state: list[np.ndarray], like: Trajectory) -> None:
        self._pending = [jax.tree.unflatten(jax.tree.structure(like), state)] if state else []

    @property
    def _waiting(self) -> int:
        return sum(len(steps.reward) for steps in self._pending)


def n_step_transitions(steps: Trajectory, count: int, spec: Transitions) -> Transition:
    """A transition from each of the first `count` steps. It stops at its episode's end, or at the steps' end."""
    length, width = steps.reward.shape
    start = np.arange(count)
    reward, discount = steps.reward[:count], spec.discount * steps.discount[:count].astype(np.float32)
    end = np.broadcast_to(start[:, None], (count, width))
    running = ~steps.last[:count]
    for ahead in range(1, spec.n_step):
        time = np.minimum(start + ahead, length - 1)
        running = running & (start + ahead < length)[:, None]
        reward = np.where(running, reward + discount * steps.reward[time], reward)
        discount = np.where(running, discount * spec.discount * steps.discount[time], discount)
        end = np.where(running, time[:, None], end)
        running = running & ~steps.last[time]
    observation, action, extras, version = select(
        (steps.observation, steps.action, steps.extras, steps.version), slice(count)
    )
    next_observation = select(steps.next_observation, (end, np.arange(width)))
    return _merge_leading_axes(Transition(observation, action, reward, discount, next_observation, extras, version))


def _sequences(steps: Trajectory, count: int, spec: Sequences) -> Trajectory:
    start = np.arange(count) * spec.period
    time = start[:, None, None] + np.arange(spec.length)
    environment = np.arange(steps.reward.shape[1])[:, None]
    windows = select(steps._replace(state=None, version=None), (time, environment))
    return _merge_leading_axes(windows._replace(state=select(steps.state, start), version=steps.version[start]))


def _merge_leading_axes(items: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.reshape(leaf.shape[0] * leaf.shape[1], *leaf.shape[2:]), items)


def blank_item(spec: Transitions | Sequences, blank_step: Trajectory) -> Item:
    """One item of zeros, without a batch axis, made by the adder itself from one step of one environment."""
    adder = Adder(spec)
    steps = jax.tree.map(lambda leaf: np.repeat(leaf[None], adder.steps_until(1), axis=0), blank_step)
    return jax.tree.map(lambda leaf: np.asarray(leaf[0]), adder.add(steps))

"""Adders cut the steps of a batch of environments into items, with no Python work per environment.

The cutting itself, `cut_items`, is pure and takes NumPy's arrays or JAX's, so a compiled loop can trace it.
"""

from typing import Any, Protocol

import jax
import numpy as np

from .items import (
    FIRST_STEP,
    Item,
    Sequences,
    Trajectory,
    Transition,
    Transitions,
    concatenate,
    has_info,
    select,
    with_info,
)


class Adder(Protocol):
    """Turns an actor's steps into the items of one table. To write one, derive from `WindowAdder`."""

    def add(self, steps: Trajectory) -> Item | None:
        """Returns the items that these steps complete. Every field starts with [T, B], `state` and `version` too."""

    def steps_until(self, items: int) -> int:
        """Estimates the steps after which each environment will have given `items` more items."""

    def end_episodes(self, rows: np.ndarray) -> None:
        """Treats the latest step as a time limit in the environments where `rows` is true."""

    def state(self) -> Any:
        """Returns what `restore` needs, as dicts and lists of arrays and numbers."""

    def restore(self, state: Any, like: Trajectory) -> None:
        """Continues from what `state` returned. `like` has the structure of steps."""


class WindowAdder:
    """The built-in `Adder`. It holds steps until they complete the n-step transitions or sequences of `spec`."""

    def __init__(self, spec: Transitions | Sequences) -> None:
        self.spec = spec
        self._pending: list[Trajectory] = []

    def add(self, steps: Trajectory) -> Item | None:
        self._pending.append(steps)
        count = (self._waiting - self.spec.length) // self.spec.period + 1
        if count <= 0:
            return None
        steps = concatenate(self._pending)
        used = count * self.spec.period
        self._pending = [select(steps, slice(used, None))] if used < len(steps.reward) else []
        return cut_items(steps, self.spec)

    def steps_until(self, items: int) -> int:
        return self.spec.length + (items - 1) * self.spec.period - self._waiting

    def end_episodes(self, rows: np.ndarray) -> None:
        if self._pending:
            last = self._pending[-1].last.copy()
            last[-1] |= rows
            self._pending[-1] = self._pending[-1]._replace(last=last)

    def state(self) -> Any:
        return jax.tree.leaves(concatenate(self._pending)) if self._pending else []

    def restore(self, state: Any, like: Trajectory) -> None:
        self._pending = [jax.tree.unflatten(jax.tree.structure(like), state)] if state else []

    @property
    def _waiting(self) -> int:
        return sum(len(steps.reward) for steps in self._pending)


def cut_items(steps: Trajectory, spec: Transitions | Sequences) -> Item:
    """Returns every whole item in steps [T, B], oldest first."""
    count = (len(steps.reward) - spec.length) // spec.period + 1
    if spec.reward_clip is not None:
        steps = steps._replace(reward=steps.reward.clip(-spec.reward_clip, spec.reward_clip))
    items = _transitions(steps, count, spec) if isinstance(spec, Transitions) else _sequences(steps, count, spec)
    return jax.tree.map(lambda leaf: leaf.reshape(leaf.shape[0] * leaf.shape[1], *leaf.shape[2:]), items)


def _transitions(steps: Trajectory, count: int, spec: Transitions) -> Transition:
    """Returns a transition from each of the first `count` steps. Each stops at its episode's end."""
    xp, width, start = steps.reward.__array_namespace__(), steps.reward.shape[1], np.arange(count)
    info = steps.info if has_info(steps.extras) else {}
    sums = {key: values[:count] for key, values in info.items()}
    reward, discount = steps.reward[:count], spec.discount * steps.discount[:count].astype(np.float32)
    end = np.broadcast_to(start[:, None], (count, width))
    running = ~steps.last[:count]
    for ahead in range(1, spec.n_step):
        time = slice(ahead, ahead + count)
        reward = xp.where(running, reward + discount * steps.reward[time], reward)
        sums = {key: xp.where(running, total + discount * info[key][time], total) for key, total in sums.items()}
        discount = xp.where(running, discount * spec.discount * steps.discount[time], discount)
        end = xp.where(running, start[:, None] + ahead, end)
        running = running & ~steps.last[time]
    observation, action, extras, version = select(
        (steps.observation, steps.action, steps.extras, steps.version), slice(count)
    )
    if spec.keeps_first_step:
        extras = {**extras, FIRST_STEP: select((info, steps.last), slice(count))}
    next_observation = select(steps.next_observation, (end, np.arange(width)))
    return Transition(observation, action, reward, discount, next_observation, with_info(extras, sums), version)


def _sequences(steps: Trajectory, count: int, spec: Sequences) -> Trajectory:
    start = np.arange(count) * spec.period
    xp = steps.reward.__array_namespace__()
    windows = jax.tree.map(
        lambda leaf: xp.stack([xp.moveaxis(leaf[each : each + spec.length], 0, 1) for each in start]),
        steps._replace(state=None, version=None),
    )
    return windows._replace(state=select(steps.state, start), version=steps.version[start])


def blank_item(spec: Transitions | Sequences, blank_step: Trajectory) -> Item:
    """Returns one item of zeros, without a batch axis, from one step of one environment."""
    steps = jax.tree.map(lambda leaf: np.repeat(leaf[None], spec.length, axis=0), blank_step)
    return jax.tree.map(lambda leaf: np.asarray(leaf[0]), cut_items(steps, spec))

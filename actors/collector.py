"""An actor with its environments, which gathers one round's steps and leaves it to others to store them."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ..environments.host.batched import BatchedEnvironment
from ..environments.host.vector_pool import unknown_next_observations
from ..environments.specs.spaces import Nest
from ..replay.items import Trajectory, select
from ..runtime.stopwatch import Stopwatch
from .actor import Actor
from .stepped import play_steps


class Rollout(NamedTuple):
    """T steps that hold each observation once: a next observation is the following one, unless an episode ended."""

    steps: Trajectory  # [T, B], without observations
    observations: list[Nest]  # T + 1
    last_observations: list[Nest]  # for each step: those of the episodes that it ended, or None
    cut_before: np.ndarray  # [B]: the episodes that turn out to end at the last step of the rollout before


class Finish:
    """Where the actors of a round stop. Each takes as many steps as the others, also if the round pauses."""

    def __init__(self, steps: int, should_pause: Callable[[], bool]) -> None:
        self.steps, self._should_pause = steps, should_pause
        self._begun, self._lock = 1, threading.Lock()

    def is_reached(self, taken: int) -> bool:
        """If not, the actor must take another step."""
        with self._lock:
            if self._should_pause():
                self.steps = min(self.steps, self._begun)
            if taken < self.steps:
                self._begun = max(self._begun, taken + 1)
            return taken >= self.steps

    def give_up(self) -> None:
        with self._lock:
            self.steps = 0


class Collector:
    """With `keeps_on_device`, an observation that the policy needed on the accelerator stays there."""

    def __init__(
        self, actor: Actor, environment: BatchedEnvironment, keeps_on_device: bool, stopwatch: Stopwatch
    ) -> None:
        self.actor, self.environment = actor, environment
        self._keeps_on_device, self._stopwatch = keeps_on_device, stopwatch
        self._on_host: Nest = None
        self._placed: Nest = None

    def collect(self, finish: Finish, run_steps: int, width: int) -> Rollout:
        """The run has taken `run_steps` before, and has `width` environments in all."""
        steps, observations, endings = list[Trajectory](), list[Nest](), list[Nest]()
        cut_before, reached = np.zeros(self.environment.count, bool), None

        def act(observation: Nest) -> Nest:
            observations.append(self._place(observation))
            return self.actor.act(observations[-1], run_steps + len(steps) * width)

        with self._stopwatch.timing("acting"):
            for observation, _, result in play_steps(self.environment, act, self._stopwatch):
                step = self.actor.finish_step(result, self.environment.info)
                if (unknown := unknown_next_observations(self.environment.pool)) is not None:
                    step = self.actor.stand_ins.fill(step._replace(observation=observation), unknown)
                if unknown is not None and unknown.any():  # their episodes end at the step before
                    observations[-1] = self._place(step.observation)
                    if steps:
                        steps[-1] = steps[-1]._replace(last=steps[-1].last | unknown)
                        endings[-1] = select(reached, steps[-1].last)
                    else:
                        cut_before = unknown
                reached = step.next_observation
                endings.append(select(reached, step.last) if step.last.any() else None)
                steps.append(step._replace(observation=(), next_observation=()))
                if finish.is_reached(len(steps)):
                    break
            observations.append(self._place(self.environment.observation))
            return Rollout(jax.tree.map(lambda *rows: np.array(rows), *steps), observations, endings, cut_before)

    def _place(self, observation: Nest) -> Nest:
        """A round's last observation is the next one's first, and must not cross again."""
        if self._keeps_on_device and observation is not self._on_host:
            self._on_host, self._placed = observation, self.actor.place(observation)
        return self._placed if self._keeps_on_device else observation


def side_by_side(batches: Sequence[Nest], xp: Any = np) -> Nest:
    """Several actors' arrays [T, B] as those of one wide batch."""
    return batches[0] if len(batches) == 1 else jax.tree.map(lambda *parts: xp.concatenate(parts, axis=1), *batches)

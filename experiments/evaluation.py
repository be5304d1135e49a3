"""Evaluate parameters on environments of their own."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..actors.evaluator import Evaluation, play_episodes
from ..agents.parts import Blueprint
from ..environments.opening import open_environment
from ..learners.layout import Vectors
from ..runtime.errors import TroupeError

_MOST_ENVIRONMENTS = 20


class Evaluator:
    def __init__(self, blueprint: Blueprint, episodes: int, environments: int = _MOST_ENVIRONMENTS) -> None:
        self._blueprint, self._episodes = blueprint, episodes
        self._count = min(episodes, environments)
        self._policy = blueprint.policy(np.zeros(self._count), [0], evaluating=True)

    def __call__(
        self, vectors: Vectors, seed: Sequence[int], watch: Callable[..., Any] | None = None, render: bool = False
    ) -> Evaluation:
        """`watch(environment, observation, action, result)` is called after every step."""
        blueprint = self._blueprint
        self._policy.use(blueprint.unflatten(vectors))
        environment = open_environment(blueprint.run, self._count, seed, render=render, limited=True)
        with contextlib.closing(environment):
            if difference := blueprint.spec.difference(environment.spec, "the run", environment.name):
                raise TroupeError(f"the environment does not fit: {difference}.")
            watcher = (lambda *step: watch(environment, *step)) if watch else None
            return play_episodes(environment, self._policy, self._episodes, seed, watcher)


def limit_notice(evaluation: Evaluation, limit: int) -> str | None:
    cut = sum(length >= limit for length in evaluation.lengths)
    return (
        f"{cut} of {evaluation.episodes} episodes reached the limit of {limit:,} steps (eval_max_steps)."
        if cut
        else None
    )

"""A policy to use: no exploration, no learning, and the environment's own form in and out."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..environments.spaces import EnvironmentSpec, Nest, map_spaces
from ..environments.steps import StepReader
from ..learners.layout import Trees
from .compiled_policy import MakePolicy


class TrainedPolicy:
    """`policy(observation)` gives an action, both in the environment's own form. Call `reset` between episodes.

    If the environment's action mask is in its `info`, call `policy(observation, info)`.
    """

    def __init__(self, spec: EnvironmentSpec, make_policy: MakePolicy, params: Trees) -> None:
        self.spec, self._reader = spec, StepReader(spec, None, "the policy", strict=False)
        self._policy = make_policy(np.zeros(1), [0], evaluating=True)
        self._policy.use(params)

    def __call__(self, observation: Nest, info: Mapping[str, Any] | None = None) -> Nest:
        action = self._reader.action(self._policy(self._reader.observation(observation, info))[0])
        return map_spaces(lambda space, part: int(part) if space.kind == "Discrete" else part, self.spec.action, action)

    def reset(self) -> None:
        """Clear the recurrent state."""
        self._policy.state = self._policy.initial_state

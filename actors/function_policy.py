"""Lets a plain Python function, such as an existing controller, act where a trained policy would."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..environments.host.pools import split_actions
from ..environments.specs.checks import explain, find_problem
from ..environments.specs.spaces import Nest, Space, describe, flatten, map_spaces, paths_of, stack_rows
from ..environments.specs.spec import EnvironmentSpec
from ..runtime.errors import TroupeError
from ..runtime.references import resolve
from ..runtime.seeds import Stream
from ..runtime.users_code import blaming
from .exploration import random_action_on_host


class FunctionPolicy:
    """Acts for a batch by calling `MODULE:FUNCTION` on each observation, or at `random`.

    The function takes and returns the environment's own forms. A class is made into an instance first. If that has a
    method `reset`, it is called before each episode, and the policy then serves one environment only.
    """

    state = initial_state = ()

    def __init__(self, reference: str, spec: EnvironmentSpec) -> None:
        if spec.game:
            raise TroupeError(f"{reference} can play one agent's environment, and this is a game. Use --against.")
        self._name, self._spec, self._starts_episode = reference, spec, True
        self._function = None if reference == "random" else resolve(reference)
        self._failure = f"{reference} must take one observation, and return an action"
        if inspect.isclass(self._function):
            with blaming(self._function, f"{reference} must need no arguments to be made"):
                self._function = self._function()
        if reference != "random" and not callable(self._function):
            raise TroupeError(f"{self._failure}, but it is {type(self._function).__name__}.")
        self.has_memory = callable(getattr(self._function, "reset", None))
        self.seed([0])

    def seed(self, seed: Sequence[int]) -> None:
        self._random, self._starts_episode = np.random.default_rng([*seed, Stream.POLICY]), True

    def start_episodes(self, rows: np.ndarray) -> None:
        self._starts_episode |= bool(rows.any())

    def __call__(self, observation: Nest) -> tuple[Nest, Any]:
        """Returns actions in the agent's form, and no extras. They keep 64 bits, so that they convert back exactly."""
        spec, count = self._spec, len(flatten(self._spec.observation, observation)[0])
        if self._function is None:
            return random_action_on_host(spec, observation, count, self._random), ()
        if self.has_memory and count > 1:
            raise TroupeError(f"{self._name} has a memory to reset, so it cannot play {count} environments at once.")
        spaces = spec.declared().observation
        raw = map_spaces(Space.to_raw_observation, spaces, spec.without_mask(observation))
        with blaming(self._function, self._failure):
            if self.has_memory and self._starts_episode:
                self._function.reset()
            actions = [self._function(each) for each in split_actions(spaces, raw, count)]
        self._starts_episode = False
        batch = stack_rows(spec.action, list(map(self._checked, actions)))
        return map_spaces(lambda space, part: space.from_raw_action(part, dtype=np.float64), spec.action, batch), ()

    def _checked(self, action: Any) -> Nest:
        """A continuous action beyond its bounds is let through, and is clipped later as any policy's is."""

        def part(space: Space, path: str, given: Any) -> np.ndarray:
            value = np.asarray(given)
            if value.dtype.kind not in "biuf" or value.size != space.size:
                raise ValueError
            if problem := find_problem(value := value.reshape(space.shape), None if space.is_continuous else space):
                raise TroupeError(f"{self._name} returned {action!r:.60}: {explain(problem, path, space)}.")
            return value

        spaces = self._spec.action
        try:
            return map_spaces(part, spaces, paths_of(spaces, "the action"), action)
        except (IndexError, KeyError, TypeError, ValueError):
            raise TroupeError(f"{self._name} returned {action!r:.60}, but an action is {describe(spaces)}.") from None

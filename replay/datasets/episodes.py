"""Offline data: episodes, checked against a spec and turned into transitions."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...environments.specs.spaces import Nest, Space, finite_as_float32, map_spaces, paths_of
from ...environments.specs.spec import EnvironmentSpec
from ...runtime.errors import TroupeError
from ..adders import cut_items
from ..items import Trajectory, Transition, Transitions, concatenate, select


class Episode(NamedTuple):
    """In the environment's own units. `observations` has one more row than the rest: the last observation.

    Where the dataset's spec adds a mask, `observations` holds it too.
    """

    observations: Nest
    actions: Nest
    rewards: np.ndarray
    terminated: bool


@dataclass(frozen=True)
class Dataset:
    name: str
    spec: EnvironmentSpec
    episodes: Sequence[Episode]
    lacks_masks: bool = False  # the run has masks, and these observations have ones that allow everything

    def __post_init__(self) -> None:
        if not self.episodes:
            raise TroupeError(f"dataset {self.name} is empty: it has no episodes.")
        for index, episode in enumerate(self.episodes):
            _check_episode(episode, self.spec, f"dataset {self.name}, episode {index}")

    def split(self, validation_fraction: float, seed: Sequence[int]) -> tuple[list[Episode], list[Episode]]:
        """Training and validation episodes. Steps of one episode are too alike to be split."""
        count = len(self.episodes)
        held_out = min(int(np.ceil(validation_fraction * count)), count - 1)
        shuffled = [self.episodes[index] for index in np.random.default_rng(list(seed)).permutation(count)]
        return shuffled[held_out:], shuffled[:held_out]


def _check_episode(episode: Episode, spec: EnvironmentSpec, where: str) -> None:
    steps = len(np.atleast_1d(episode.rewards))
    if not steps:
        raise TroupeError(f"{where}: rewards is empty.")

    def check(space: Space, path: str, values: Any, rows: int) -> None:
        if not isinstance(values, np.ndarray) or values.dtype.kind not in "biuf" or not values.ndim:
            raise TroupeError(f"{where}: {path} is not an array of numbers; it may be ragged.")
        if len(values) != rows:
            raise TroupeError(f"{where}: {path} has {len(values)} rows, but {steps} rewards call for {rows}.")
        if values.shape[1:] != space.shape:
            raise TroupeError(f"{where}: {path} has rows of shape {values.shape[1:]}, but its space is {space}.")
        faults = {"NaN or infinite": ~finite_as_float32(values)} if values.dtype.kind == "f" else {}
        if not space.is_continuous:
            faults[f"outside {space}"] = (values < space.low) | (values > space.high) | (values % 1 != 0)
        elif path.startswith("actions") or (space.dtype == np.uint8 != values.dtype):
            slack = 1e-4 * (1 + np.abs(values))
            faults[f"outside {space}"] = (values < space.low - slack) | (values > space.high + slack)
        for fault, found in faults.items():
            if found.any():
                place = tuple(np.argwhere(found)[0])
                raise TroupeError(f"{where}: {path} is {fault} at step {place[0]}, where it holds {values[place]}.")

    fields = {
        "observations": (spec.observation, episode.observations, steps + 1),
        "actions": (spec.action, episode.actions, steps),
        "rewards": (Space.of("Box", (), np.float32), episode.rewards, steps),
    }
    for name, (spaces, values, rows) in fields.items():
        try:
            with np.errstate(invalid="ignore"):
                map_spaces(functools.partial(check, rows=rows), spaces, paths_of(spaces, name), values)
        except (KeyError, IndexError, ValueError):
            raise TroupeError(f"{where}: {name} does not have the parts of its space.") from None


def to_transitions(episodes: Sequence[Episode], spec: EnvironmentSpec, items: Transitions) -> Transition:
    steps = concatenate([_to_steps(episode, spec) for episode in episodes])
    count = len(steps.reward)
    # A transition needs n steps. These repeats give the last ones theirs, and come after an episode's end.
    padded = select(steps, (np.minimum(np.arange(count + items.n_step - 1), count - 1), None))
    transitions = cut_items(padded, items)
    assert isinstance(transitions, Transition)
    return transitions


def _to_steps(episode: Episode, spec: EnvironmentSpec) -> Trajectory:
    observations = map_spaces(Space.observe, spec.observation, episode.observations)
    time = np.arange(len(episode.rewards))
    last = time == time[-1]
    return Trajectory(
        observation=select(observations, slice(-1)),
        action=map_spaces(Space.from_raw_action, spec.action, episode.actions),
        reward=episode.rewards.astype(np.float32),
        discount=(~(last & episode.terminated)).astype(np.float32),
        first=time == 0,
        last=last,
        next_observation=select(observations, slice(1, None)),
        extras=(),
        state=(),
        version=np.zeros(len(time), np.int32),
    )

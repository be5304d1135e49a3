"""A dataset's episodes, which are checked against a spec and cut into transitions or sequences."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from ...environments.specs.masks import allowed_actions, spaces_of_mask
from ...environments.specs.reading import checked_mask
from ...environments.specs.spaces import Nest, Space, finite_as_float32, flatten, map_spaces, paths_of
from ...environments.specs.spec import EnvironmentSpec
from ...runtime.errors import TroupeError
from ..adders import cut_items
from ..footprint import check_room
from ..items import Item, Sequences, Trajectory, Transition, Transitions, concatenate, select
from ..table_specs import TableSpec, Uniform, capacity_to_keep

REWARD = Space.of("Box", (), np.float32)


class Episode(NamedTuple):
    """An episode in the environment's own units. `observations` has one more row than the rest, and any added mask."""

    observations: Nest
    actions: Nest
    rewards: np.ndarray
    terminated: bool

    @property
    def terminations(self) -> np.ndarray:
        return np.append(np.zeros(len(self.rewards) - 1, bool), self.terminated)

    @property
    def truncations(self) -> np.ndarray:
        return np.append(np.zeros(len(self.rewards) - 1, bool), not self.terminated)


@dataclasses.dataclass(frozen=True)
class Dataset:
    """What `load_dataset` returns. Each of its `episodes` has `observations`, `actions`, `rewards` and `terminated`."""

    name: str
    spec: EnvironmentSpec
    episodes: Sequence[Episode]
    lacks_masks: bool = False  # The run has masks and the file had none, so these allow everything.

    def __post_init__(self) -> None:
        if not self.episodes:
            raise TroupeError(f"dataset {self.name} is empty: it has no episodes.")
        for index, episode in enumerate(self.episodes):
            _check_episode(episode, self.spec, f"dataset {self.name}, episode {index}")

    def transitions(self, n_step: int = 1, discount: float = 0.99) -> Transition:
        """Returns a transition from every step, in the form that a loss gets as `step.raw_batch`."""
        return to_transitions(self.episodes, self.spec, Transitions(n_step, discount))

    def sequences(self, length: int, period: int | None = None) -> Trajectory:
        """Returns sequences that run on across episodes. One starts every `period` steps, by default every `length`."""
        return to_sequences(self.episodes, self.spec, Sequences(length, period or length))

    def split(self, validation_fraction: float, seed: Sequence[int]) -> tuple[list[Episode], list[Episode]]:
        """Returns training and validation episodes. The steps of one episode are too alike to be split."""
        count = len(self.episodes)
        held_out = min(int(np.ceil(validation_fraction * count)), count - 1)
        shuffled = [self.episodes[index] for index in np.random.default_rng(list(seed)).permutation(count)]
        return shuffled[held_out:], shuffled[:held_out]


@dataclasses.dataclass(frozen=True)
class OfflineData:
    """A dataset as the items of an offline agent's table."""

    training: Item
    validation: Item | None
    sampling: Uniform  # sized to hold it all, with no limit on samples
    episodes: Sequence[Episode]  # all of them, for estimates

    @classmethod
    def of(
        cls, dataset: Dataset, table: TableSpec, state: Any, validation_fraction: float, seed: Sequence[int]
    ) -> "OfflineData":
        """`state` is the policy's at an episode's start."""
        assert isinstance(table.sampling, Uniform)

        def cut(episodes: Sequence[Episode]) -> Item:
            if isinstance(table.items, Sequences):
                return to_sequences(episodes, dataset.spec, table.items, state)
            return to_transitions(episodes, dataset.spec, table.items)

        training, held_out = dataset.split(validation_fraction, seed)
        items, validation = cut(training), cut(held_out) if held_out else None
        unlimited = dataclasses.replace(table.sampling, min_size=1, samples_per_insert=math.inf)
        sampling = dataclasses.replace(unlimited, capacity=capacity_to_keep(items.size))
        return cls(items, validation, sampling, dataset.episodes)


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
        "rewards": (REWARD, episode.rewards, steps),
    }
    for name, (spaces, values, rows) in fields.items():
        try:
            with np.errstate(invalid="ignore"):
                map_spaces(functools.partial(check, rows=rows), spaces, paths_of(spaces, name), values)
        except (KeyError, IndexError, ValueError):
            raise TroupeError(f"{where}: {name} does not have the parts of its space.") from None


def to_transitions(episodes: Sequence[Episode], spec: EnvironmentSpec, items: Transitions) -> Transition:
    steps = concatenate([_to_steps(episode, spec) for episode in episodes])
    # A transition needs n steps. Repeats of the last step, which come after an episode's end, make up the number.
    rows = np.minimum(np.arange(steps.size + items.n_step - 1), steps.size - 1)
    return cast(Transition, cut_items(select(steps, (rows, None)), items))


def to_sequences(episodes: Sequence[Episode], spec: EnvironmentSpec, items: Sequences, state: Any = ()) -> Trajectory:
    """Cuts the episodes as one actor would if it played them in turn, and then began again with the first.

    So every step is in a sequence, and no row is padding. A dataset has no recurrent states, so each gets `state`.
    """
    steps = concatenate([_to_steps(episode, spec) for episode in episodes])
    starts = np.arange(0, steps.size, items.period)
    step_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(steps)) // steps.size
    cure = "Raise the period between sequences, shorten them, or use fewer episodes."
    check_room(
        f"this dataset's {len(starts):,} sequences need", 2 * step_bytes * len(starts) * items.length, None, cure
    )
    sequences = cut_items(select(steps, (np.arange(items.length)[:, None] + starts) % steps.size), items)
    states = jax.tree.map(lambda leaf: np.repeat(np.asarray(leaf, jnp.result_type(leaf))[None], len(starts), 0), state)
    return cast(Trajectory, sequences)._replace(state=states)


def _to_steps(episode: Episode, spec: EnvironmentSpec) -> Trajectory:
    observations = map_spaces(Space.observe, spec.observation, episode.observations)
    time = np.arange(len(episode.rewards))
    reward, discount = list[Any](each.astype(np.float32) for each in (episode.rewards, ~episode.terminations))
    return Trajectory(
        observation=select(observations, slice(-1)),
        action=map_spaces(Space.from_raw_action, spec.action, episode.actions),
        reward=reward,
        discount=discount,
        first=time == 0,
        last=time == time[-1],
        next_observation=select(observations, slice(1, None)),
        extras=(),
        state=(),
        version=np.zeros(len(time), np.int32),
    )


def takes_masks(spec: EnvironmentSpec) -> bool:
    """Returns whether its actions can be masked, and its observations hold no mask of their own."""
    return dataclasses.replace(spec, masks="observed").may_add_mask


def spec_with_masks(spec: EnvironmentSpec, masks: Nest, name: str) -> EnvironmentSpec:
    """Adds the mask that a dataset holds beside its observations. `masks` has a row for each step."""
    row = jax.tree.map(lambda rows: np.zeros(np.shape(rows)[1:]), masks)
    return spec.adding_mask(checked_mask(spec.action, spaces_of_mask(row), f"dataset {name}: its action mask"))


def are_allowed(spec: EnvironmentSpec, observations: Nest, actions: Nest) -> Any:
    """Returns for each row whether its mask allows its action, which is in the agent's form."""
    is_allowed: Any = True
    masks = flatten(spec.action, allowed_actions(spec, observations))
    for allowed, taken in zip(masks, flatten(spec.action, actions), strict=True):
        if allowed is not None:
            is_allowed &= np.take_along_axis(allowed, taken.reshape(len(taken), -1, 1), axis=-1).all(axis=(1, 2))
    return is_allowed

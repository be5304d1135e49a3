"""Action masks that a dataset holds beside its observations."""

import dataclasses

import jax
import numpy as np

from ...environments.specs.masks import allowed_choices, mask_places, spaces_of_mask
from ...environments.specs.reading import IGNORE_MASKS, checked_mask
from ...environments.specs.spaces import MASK, Nest, Space, flatten, map_spaces
from ...environments.specs.spec import EnvironmentSpec
from ...runtime.errors import TroupeError
from ..items import concatenate, select
from .episodes import Dataset


def takes_masks(spec: EnvironmentSpec) -> bool:
    """Whether its actions can be masked, and its observations hold no mask of their own."""
    return dataclasses.replace(spec, masks="observed").may_add_mask


def spec_with_masks(spec: EnvironmentSpec, masks: Nest, name: str) -> EnvironmentSpec:
    """`masks` has a row for each step."""
    row = jax.tree.map(lambda rows: np.zeros(np.shape(rows)[1:]), masks)
    return spec.adding_mask(checked_mask(spec.action, spaces_of_mask(row), f"dataset {name}: its action mask"))


def check_actions_are_allowed(dataset: Dataset) -> None:
    """A forbidden action has no value or probability to learn."""
    spec, episodes = dataset.spec, dataset.episodes
    masks = concatenate([select(episode.observations[MASK], slice(-1)) for episode in episodes])
    actions = map_spaces(Space.from_raw_action, spec.action, concatenate([episode.actions for episode in episodes]))
    all_places = mask_places(spec.action, spec.observation[MASK])
    for places, taken in zip(flatten(spec.action, all_places), flatten(spec.action, actions), strict=True):
        if places is None:
            continue
        allowed = allowed_choices(places, spec.observation[MASK], masks)
        is_allowed = np.take_along_axis(allowed, taken.reshape(len(taken), -1, 1), axis=-1).all(axis=(1, 2))
        if not is_allowed.all():
            starts, row = np.cumsum([0, *(len(episode.rewards) for episode in episodes)]), is_allowed.argmin()
            episode = np.searchsorted(starts, row, "right") - 1
            raise TroupeError(
                f"dataset {dataset.name}, episode {episode}: the action at step {row - starts[episode]} is one that "
                f"its mask forbids. Each mask must be the one that came with the step's observation. {IGNORE_MASKS}"
            )

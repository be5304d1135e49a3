"""Checks what a run requires of its dataset or demonstrations."""

import dataclasses
from typing import Any

import numpy as np

from ...configs.catalog import built_in_base
from ...configs.run import RunConfig
from ...environments.specs.reading import IGNORE_MASKS
from ...environments.specs.spaces import Space, map_spaces
from ...environments.specs.spec import EnvironmentSpec
from ...runtime.errors import TroupeError
from ...runtime.user_instances import using_instance
from ..items import select
from .episodes import Dataset, are_allowed
from .rewards import check_rewards

_VALUE_ONLY_TAKEN_ACTIONS = ("bc", "iql")


def only_clones(run: RunConfig, config: Any) -> bool:
    """Returns whether the run is known to read only observations and actions. A user's loss might read more."""
    return run.agent == "bc" and not config.loss


def check_data(data: Dataset, run: RunConfig, instance: Any = None, is_new: bool = True) -> None:
    """Checks the data's masks and, for a new run, the rewards of demonstrations.

    `instance` is the environment, or only its spec, if the user has passed that to `build`.
    """
    if data.lacks_masks and built_in_base(run.agent) not in _VALUE_ONLY_TAKEN_ACTIONS:
        raise TroupeError(
            f"dataset {data.name} has no action masks, but the environment has, so {run.agent} would take values from "
            "actions that are forbidden. Make it again with `troupe record`, or add the masks: as action_masks and "
            f"next_action_masks in an .npz file, or as infos['action_mask'] in Minari. {IGNORE_MASKS}"
        )
    for index, episode in enumerate(data.episodes if data.spec.adds_mask else ()):
        actions = map_spaces(Space.from_raw_action, data.spec.action, episode.actions)
        if not np.all(is_allowed := are_allowed(data.spec, select(episode.observations, slice(-1)), actions)):
            raise TroupeError(
                f"dataset {data.name}, episode {index}: the action at step {is_allowed.argmin()} is one that "
                f"its mask forbids. Each mask must be the one that came with the step's observation. {IGNORE_MASKS}"
            )
    if is_new and run.demonstrations and not isinstance(instance, EnvironmentSpec):
        with using_instance(run.env if instance is None else instance) as env:
            check_rewards(data, dataclasses.replace(run, env=env))

"""What a run requires of its dataset or demonstrations."""

import dataclasses
from typing import Any

from ...configs.catalog import built_in_base
from ...configs.run import RunConfig
from ...environments.specs.reading import IGNORE_MASKS
from ...environments.specs.spec import EnvironmentSpec
from ...runtime.errors import TroupeError
from ...runtime.lending import lending
from .episodes import Dataset
from .masks import check_actions_are_allowed
from .rewards import check_rewards

_VALUE_ONLY_TAKEN_ACTIONS = ("bc", "iql")


def only_clones(run: RunConfig, config: Any) -> bool:
    """Whether the run is known to read only observations and actions. A loss of the user's might read more."""
    return run.agent == "bc" and not config.loss


def check_data(data: Dataset, run: RunConfig, instance: Any = None, is_new: bool = True) -> None:
    """`instance` is the environment, or only its spec, where the user has passed that to `build`.

    Only a new run steps the environment to check the rewards of its demonstrations.
    """
    if data.lacks_masks and built_in_base(run.agent) not in _VALUE_ONLY_TAKEN_ACTIONS:
        raise TroupeError(
            f"dataset {data.name} has no action masks, but the environment has, so {run.agent} would take values from "
            "actions that are forbidden. Make it again with `troupe record`, or add the masks: as action_masks and "
            f"next_action_masks in an .npz file, or as infos['action_mask'] in Minari. {IGNORE_MASKS}"
        )
    if data.spec.adds_mask and not data.lacks_masks:
        check_actions_are_allowed(data)
    if is_new and run.demonstrations and not isinstance(instance, EnvironmentSpec):
        with lending(run.env if instance is None else instance) as env:
            check_rewards(data, dataclasses.replace(run, env=env))

"""Which parts of an observation are stacks of an episode's latest frames, so that replay can hold each frame once.

No run of steps can show that a part is a stack, since frames that are all alike pass for one. So a stack is either
known from the code that makes it, or declared by the user. Any other part is stored whole.
"""

from collections.abc import Mapping

import numpy as np

from ...runtime.errors import TroupeError
from .spaces import Space, by_path
from .spec import EnvironmentSpec


def may_be_a_stack(space: Space) -> bool:
    """Whether it is an image with several frames or channels. Smaller parts are not worth sharing."""
    return space.dtype == np.uint8 and space.is_image and len(space.shape) > 2 and space.shape[0] > 1


def stack_axes(spec: EnvironmentSpec, declared: Mapping[str, int], images_are_stacks: bool) -> list[int | None]:
    """Returns the axis of frames for each array of an observation, or None where it is no stack.

    `declared` gives axes by the parts' paths. With `images_are_stacks`, every image is a stack along its first axis.
    """
    parts = by_path(spec.observation, "observation")
    axes = {path: 0 if images_are_stacks and may_be_a_stack(space) else None for path, space in parts.items()}
    for path, axis in declared.items():
        if path not in parts:
            raise TroupeError(f"stack_axes: there is no part '{path}'. Choose from {', '.join(parts)}.")
        if not -(count := len(parts[path].shape)) <= axis < count:
            raise TroupeError(f"stack_axes: {path} is {parts[path]}, which has no axis {axis}.")
        axes[path] = axis % count
    return list(axes.values())

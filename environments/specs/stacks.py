"""Find the images that are stacks of an episode's latest frames, so that replay can hold each frame once."""

import itertools
from collections.abc import Iterator

import numpy as np

from .spaces import Nest, flatten
from .spec import EnvironmentSpec

_STEPS_WATCHED = 8


def find_stack_axes(spec: EnvironmentSpec, steps: Iterator[tuple[Nest, Nest]]) -> list[int | None]:
    """For each array of an observation. A wrong guess costs room in replay, and changes no item.

    `steps` gives a batch's observations before and after each step, and is left alone unless there are uint8 images.
    """
    axes = [
        axis if each.dtype == np.uint8 and each.is_image and len(each.shape) > 2 and each.shape[axis] > 1 else None
        for each in flatten(spec.observation, spec.observation)
        for axis in [0 if each.channels_first else 2]
    ]
    watched = list(itertools.islice(steps, _STEPS_WATCHED)) if any(axis is not None for axis in axes) else []
    for pair in watched:
        for index, arrays in enumerate(zip(*(flatten(spec.observation, each) for each in pair), strict=True)):
            if (axis := axes[index]) is not None:
                old, new = (np.moveaxis(np.asarray(each)[0], axis, 0) for each in arrays)
                axes[index] = axis if np.array_equal(old[1:], new[:-1]) else None
    return axes if watched else [None] * len(axes)

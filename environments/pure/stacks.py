"""Find the images that are stacks of an episode's latest frames, so that replay can hold each frame once."""

import jax
import numpy as np

from ..specs.spaces import flatten
from .batch import PureBatch, counted_key
from .traced import TracedEnvironment

_STEPS_WATCHED = 8


def find_stack_axes(env: TracedEnvironment) -> list[int | None]:
    """For each array of an observation. A wrong guess costs room in replay, and changes no item."""
    spaces = flatten(env.spec.observation, env.spec.observation)
    axes = [(0 if each.channels_first else 2) if each.is_image and len(each.shape) > 2 else None for each in spaces]
    # Only uint8 pixels come in stacks often enough to be worth compiling a look at them.
    axes = [
        axis if each.dtype == np.uint8 and axis is not None and each.shape[axis] > 1 else None
        for each, axis in zip(spaces, axes, strict=True)
    ]
    if all(axis is None for axis in axes):
        return axes
    batch = PureBatch(env, 1)
    state, step = jax.jit(batch.reset)(counted_key(np.uint32(0), 0)), jax.jit(batch.step)
    for count in range(_STEPS_WATCHED):
        before = flatten(env.spec.observation, state.observation)
        state, result = step(counted_key(np.uint32(1), count), state, env.spec.blank_action(1))
        for index, after in enumerate(flatten(env.spec.observation, result.observation)):
            if (axis := axes[index]) is not None:
                old, new = (np.moveaxis(np.asarray(each)[0], axis, 0) for each in (before[index], after))
                axes[index] = axis if np.array_equal(old[1:], new[:-1]) else None
    return axes

"""Spaces for a library that declares none, or none that its observations keep to."""

from typing import Any

import jax
import numpy as np

from ...specs.spaces import Nest, Space


def spaces_of(observation: Any) -> Nest:
    """From the shapes of an observation: bytes stay bytes, and all else is read as numbers without bounds."""

    def space(part: jax.ShapeDtypeStruct) -> Space:
        if part.dtype == np.uint8:
            return Space.of("Box", part.shape, np.uint8, 0, 255)
        return Space.of("Box", part.shape, np.float32)

    return jax.tree.map(space, observation)

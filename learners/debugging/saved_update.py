"""Keeps the inputs of an update that failed in one .npz file, whose arrays have readable names."""

import io
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ...runtime.errors import TroupeError
from ...runtime.files import write_atomically
from .watching import named_leaves

FAILED_UPDATE = "failed_update.npz"
_FORMAT = 1


def write_update(path: Path, inputs: dict[str, Any]) -> None:
    np.savez(content := io.BytesIO(), format=_FORMAT, **jax.device_get(named_leaves(inputs)))
    write_atomically(path, content.getvalue())


def read_update(path: Path, like: dict[str, Any]) -> dict[str, Any]:
    """Returns the arrays in the structure of `like`."""
    with np.load(path) as stored:
        if stored["format"] > _FORMAT:
            raise TroupeError(f"{path} has format {stored['format']}, from a newer Troupe. Upgrade Troupe.")
        if missing := named_leaves(like).keys() - stored.keys():
            raise TroupeError(f"{path} does not fit the agent as it is now: it has no {min(missing)}.")
        return jax.tree.unflatten(jax.tree.structure(like), [stored[name] for name in named_leaves(like)])

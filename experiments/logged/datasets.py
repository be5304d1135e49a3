"""Loads a dataset for a user's own code."""

import os

from ...replay.datasets import loading
from ...replay.datasets.episodes import Dataset
from ...runtime.files import PathLike

__all__ = ["Dataset", "load_dataset"]


def load_dataset(name: PathLike) -> Dataset:
    """Load an .npz file, or a Minari id or folder, with the checks that training makes. Missing rewards are 0."""
    return loading.load_dataset(os.fspath(name), None, None, needs_rewards=False)

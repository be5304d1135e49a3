"""The arrays of an `.npz` dataset, under the names that other libraries give them too."""

import contextlib
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ...runtime.errors import TroupeError, warn
from ...runtime.file_formats import format_in_name

_OTHER_NAMES = {
    "observations": ("observation", "obs", "states", "state"),
    "next_observations": ("next_observation", "next_obs", "next_states", "next_state"),
    "actions": ("action", "acts", "act"),
    "action_masks": ("action_mask",),
    "next_action_masks": ("next_action_mask",),
    "rewards": ("reward", "rews", "rew"),
    "terminations": ("terminals", "terminal", "terminated", "terminateds", "termination"),
    "truncations": ("timeouts", "timeout", "truncated", "truncateds", "truncation"),
    "dones": ("done",),
}


class Arrays:
    """An array is read when it is asked for, so one that is not needed may hold anything."""

    def __init__(self, path: Path, file: np.lib.npyio.NpzFile) -> None:
        self.path, self._file, self.names = path, file, file.files
        self._roots = {key.partition("/")[0] for key in file.files}

    def stored_name(self, name: str) -> str:
        """What the file calls `name`, which may be a part such as `observations/arm`."""
        root, slash, part = name.partition("/")
        found = [root] if root in self._roots else [each for each in _OTHER_NAMES.get(root, ()) if each in self._roots]
        if len(found) > 1:
            raise TroupeError(f"dataset {self.path} has both {' and '.join(found[:2])}. Name the right one '{root}'.")
        return found[0] + slash + part if found else name

    def has(self, root: str) -> bool:
        return self.stored_name(root) in self._roots

    def parts(self, name: str) -> set[str]:
        """The keys or indices one level beneath `name`."""
        prefix = f"{self.stored_name(name)}/"
        return {key.removeprefix(prefix).partition("/")[0] for key in self._file.files if key.startswith(prefix)}

    def listing(self) -> str:
        return f"It has {', '.join(sorted(self._file.files)[:20]) or 'no arrays'}."

    def warn(self, text: str) -> None:
        warn(f"dataset {self.path}: {text}")

    def read(self, name: str) -> np.ndarray:
        stored = self.stored_name(name)
        if stored not in self._file.files:
            raise TroupeError(f"dataset {self.path} has no array '{name}'. {self.listing()}")
        with _naming_damage(self.path, f" at {stored}"):
            if self._holds_objects(stored):
                raise TroupeError(
                    f"dataset {self.path}: {stored} is ragged or holds objects. Store plain arrays with a row for "
                    f"each step, and the parts of a dict as '{stored}/KEY'."
                )
            return np.asarray(self._file[stored])

    def numbers(self, name: str) -> np.ndarray:
        values = self.read(name)
        if values.dtype.kind not in "biuf" or not values.ndim:
            raise TroupeError(
                f"dataset {self.path}: {self.stored_name(name)} must be numbers with a row per step, "
                f"not {values.dtype} of shape {values.shape}."
            )
        return values

    def _holds_objects(self, stored: str) -> bool:
        with self._file.zip.open(f"{stored}.npy") as member:  # type: ignore[union-attr]
            is_first_version = np.lib.format.read_magic(member) == (1, 0)
            read = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
            return read(member)[2].hasobject


@contextlib.contextmanager
def open_arrays(path: Path) -> Iterator[Arrays]:
    if not path.exists():
        raise TroupeError(f"dataset {path} does not exist.")
    if not path.stat().st_size:
        raise TroupeError(f"dataset {path} is empty.")
    if (ending := format_in_name(path)) not in (None, ".npz") and not zipfile.is_zipfile(path):
        raise TroupeError(
            f"dataset {path} is a {ending} file, and Troupe reads only .npz files and Minari datasets. Convert it with "
            "numpy.savez, to arrays with a row for each step: observations, actions, rewards, next_observations, "
            "terminations and truncations. BC needs only the first two."
        )
    with path.open("rb") as source:
        with _naming_damage(path, ""):
            file = np.lib.npyio.NpzFile(source, allow_pickle=False)
        with file:
            yield Arrays(path, file)


@contextlib.contextmanager
def _naming_damage(path: Path, where: str) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise TroupeError(f"dataset {path} does not fit in memory{where} ({error}).") from None
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise TroupeError(f"dataset {path} is cut short, damaged or no .npz file{where} ({error}).") from None

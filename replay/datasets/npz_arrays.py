"""Reads the arrays of an `.npz` dataset, also under the names that other libraries give them."""

import contextlib
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ...runtime.errors import TroupeError
from ...runtime.files import format_in_name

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
    """The arrays of one file. Each is read only when it is asked for, so the others may hold anything."""

    def __init__(self, path: Path, file: np.lib.npyio.NpzFile) -> None:
        self.path, self._file, self.names = path, file, file.files
        self._roots = {key.partition("/")[0] for key in self.names}
        self.listing = f"It has {', '.join(sorted(self.names)[:20]) or 'no arrays'}."

    def error(self, problem: str) -> TroupeError:
        return TroupeError(f"dataset {self.path}: {problem}")

    def stored_name(self, name: str) -> str:
        """Returns what the file calls `name`, which may be a part such as `observations/arm`."""
        root, slash, part = name.partition("/")
        found = [root] if root in self._roots else [each for each in _OTHER_NAMES.get(root, ()) if each in self._roots]
        if len(found) > 1:
            raise self.error(f"it has both {' and '.join(found[:2])}. Name the right one '{root}'.")
        return found[0] + slash + part if found else name

    def has(self, root: str) -> bool:
        return self.stored_name(root) in self._roots

    def parts(self, name: str) -> set[str]:
        """Returns the keys or indices one level beneath `name`."""
        prefix = f"{self.stored_name(name)}/"
        return {key.removeprefix(prefix).partition("/")[0] for key in self.names if key.startswith(prefix)}

    def names_under(self, name: str) -> Any:
        """Returns the names of all arrays beneath `name`, nested in dicts, or in tuples where the keys count from 0."""
        parts = self.parts(name)
        if parts and parts == set(map(str, range(len(parts)))):
            return tuple(self.names_under(f"{name}/{index}") for index in range(len(parts)))
        return {part: self.names_under(f"{name}/{part}") for part in sorted(parts)} or name

    def read(self, name: str) -> np.ndarray:
        if (stored := self.stored_name(name)) not in self.names:
            raise self.error(f"it has no array '{name}'. {self.listing}")
        with _naming_damage(self.path, stored):
            return np.asarray(self._file[stored])

    def numbers(self, name: str) -> np.ndarray:
        if (values := self.read(name)).dtype.kind not in "biuf" or not values.ndim:
            found = f"{values.dtype} of shape {values.shape}"
            raise self.error(f"{self.stored_name(name)} must be numbers with a row per step, not {found}.")
        return values

    def flags(self, name: str) -> np.ndarray:
        if (values := self.numbers(name)).size != len(values) or not np.isin(values, (0, 1)).all():
            raise self.error(f"{self.stored_name(name)} must be true or false for each step.")
        return values.reshape(-1).astype(bool)


@contextlib.contextmanager
def open_arrays(path: Path) -> Iterator[Arrays]:
    if not path.exists() or not path.stat().st_size:
        raise TroupeError(f"dataset {path} {'is empty' if path.exists() else 'does not exist'}.")
    if (ending := format_in_name(path)) not in (None, ".npz") and not zipfile.is_zipfile(path):
        raise TroupeError(
            f"dataset {path} is a {ending} file, and Troupe reads only .npz files and Minari datasets. `troupe import` "
            "makes one from a CSV, TSV or Parquet table. Save arrays of any other format with numpy.savez."
        )
    with path.open("rb") as source:
        with _naming_damage(path, "its list of arrays"):
            file = np.lib.npyio.NpzFile(source, allow_pickle=False)
        with file:
            yield Arrays(path, file)


@contextlib.contextmanager
def _naming_damage(path: Path, part: str) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise TroupeError(f"dataset {path} does not fit in memory at {part} ({error}).") from None
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if "allow_pickle" in str(error):
            cure = f"Store plain arrays with a row for each step, and the parts of a dict as '{part}/KEY'."
            raise TroupeError(f"dataset {path}: {part} is ragged or holds objects. {cure}") from None
        raise TroupeError(f"dataset {path} is cut short, damaged or no .npz file, at {part} ({error}).") from None

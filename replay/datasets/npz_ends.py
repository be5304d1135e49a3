"""Where the episodes of an `.npz` dataset end, and whether each terminated."""

from dataclasses import dataclass

import numpy as np

from ...runtime.errors import TroupeError
from .npz_arrays import Arrays


@dataclass(frozen=True)
class Ends:
    last_rows: np.ndarray  # of each episode
    terminations: np.ndarray  # of each row
    has_truncations: bool  # whether the file marks time limits

    @property
    def steps(self) -> int:
        return len(self.terminations)

    @property
    def terminated(self) -> list[bool]:
        return self.terminations[self.last_rows].tolist()

    def slices(self) -> list[slice]:
        stops = (self.last_rows + 1).tolist()
        return list(map(slice, [0, *stops[:-1]], stops))

    def episode_of(self, row: int) -> int:
        return min(int(np.searchsorted(self.last_rows, row)), len(self.last_rows) - 1)

    def step_of(self, row: int) -> int:
        return row - self.slices()[self.episode_of(row)].start

    def truncated_at(self, rows: np.ndarray) -> "Ends":
        return Ends(np.union1d(self.last_rows, rows), self.terminations, self.has_truncations)


def read_ends(arrays: Arrays) -> Ends:
    """Any two of terminations, truncations and dones give the third. The last row always ends an episode."""
    present = [name for name in ("terminations", "truncations", "dones") if arrays.has(name)][:2]
    if not present:
        raise TroupeError(
            f"dataset {arrays.path} does not say where its episodes end. Add terminations and truncations. "
            + arrays.listing()
        )
    flags = {name: _read_flags(arrays, name) for name in present}
    steps = len(flags[present[0]])
    if len(flags[present[-1]]) != steps:
        lengths = " and ".join(f"{arrays.stored_name(name)} has {len(values)}" for name, values in flags.items())
        raise TroupeError(f"dataset {arrays.path}: each step needs one row, but {lengths}.")
    if not steps:
        raise TroupeError(f"dataset {arrays.path} is empty: it has no steps.")
    if present == ["dones"]:
        raise TroupeError(
            f"dataset {arrays.path}: {arrays.stored_name('dones')} does not say whether an episode terminated or met "
            "a time limit, and values are learned differently for the two. Add truncations, true at time limits; "
            "if there were none, rename it to terminations."
        )
    if present == ["truncations"]:
        raise TroupeError(
            f"dataset {arrays.path} does not say which episodes terminated, and values are learned differently for "
            f"those. Add terminations, which may be all false. {arrays.listing()}"
        )
    never = np.zeros(steps, bool)
    terminations = flags.get("terminations", flags.get("dones", never) & ~flags.get("truncations", never))
    last_rows = np.flatnonzero(np.any(list(flags.values()), axis=0))
    return Ends(np.union1d(last_rows, [steps - 1]), terminations, present != ["terminations"])


def _read_flags(arrays: Arrays, name: str) -> np.ndarray:
    values = arrays.numbers(name)
    if values.size != len(values) or not np.isin(values, (0, 1)).all():
        raise TroupeError(f"dataset {arrays.path}: {arrays.stored_name(name)} must be true or false for each step.")
    return values.reshape(-1).astype(bool)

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


def read_ends(arrays: Arrays, for_cloning: bool = False) -> Ends:
    """Any two of terminations, truncations and dones give the third. The last row always ends an episode.

    Cloning learns no values, so `for_cloning` accepts a file that does not say how its episodes end, or where.
    """
    present = [name for name in ("terminations", "truncations", "dones") if arrays.has(name)][:2]
    flags = {name: _read_flags(arrays, name) for name in present + _ogbench_names(arrays)}
    if len({len(values) for values in flags.values()}) > 1:
        lengths = " and ".join(f"{arrays.stored_name(name)} has {len(values)}" for name, values in flags.items())
        raise TroupeError(f"dataset {arrays.path}: each step needs one row, but {lengths}.")
    if for_cloning and not flags:
        present, flags = ["terminations"], {"terminations": np.zeros(_count_steps(arrays), bool)}
    if not present:
        raise TroupeError(
            f"dataset {arrays.path} does not say where its episodes end. Add terminations and truncations. "
            + arrays.listing()
        )
    if not (steps := len(flags[present[0]])):
        raise TroupeError(f"dataset {arrays.path} is empty: it has no steps.")
    is_last = np.any([flags[name] for name in present], axis=0)
    never, has_truncations = np.zeros(steps, bool), present != ["terminations"]
    terminations = flags.get("terminations", flags.get("dones", never) & ~flags.get("truncations", never))
    is_ogbench = len(present) == 1 and arrays.stored_name(present[0]) != "terminations" and flags.keys() - present
    if is_ogbench:  # its `terminals` only ends a recording
        is_valid = flags.get("valids", ~never)  # false at a row that holds only a recording's last observation
        terminations, has_truncations = ~flags.get("masks", ~never) & is_valid, not arrays.has("next_observations")
        is_last = terminations | (~is_valid if "valids" in flags else is_last)
    elif "masks" in flags and len(rows := np.flatnonzero(flags["masks"] == terminations)):
        raise TroupeError(
            f"dataset {arrays.path}: masks, which is 0 at a termination, and {arrays.stored_name(present[0])} disagree "
            f"at row {rows[0]}. Remove the array that does not mark terminations."
        )
    elif present == ["dones"] and not for_cloning:
        raise TroupeError(
            f"dataset {arrays.path}: {arrays.stored_name('dones')} does not say whether an episode terminated or met "
            "a time limit, and values are learned differently for the two. Add truncations, true at time limits; "
            "if there were none, rename it to terminations."
        )
    elif present == ["truncations"] and not for_cloning:
        raise TroupeError(
            f"dataset {arrays.path} does not say which episodes terminated, and values are learned differently for "
            f"those. Add terminations, which may be all false. {arrays.listing()}"
        )
    return Ends(np.union1d(np.flatnonzero(is_last), [steps - 1]), terminations, has_truncations)


def masks_overrule_terminals(arrays: Arrays) -> bool:
    """Whether the file's `masks` give other terminations than its `terminals` would alone."""
    if not (arrays.has("terminations") and "masks" in _ogbench_names(arrays)):
        return False
    return not np.array_equal(_read_flags(arrays, "terminations"), ~_read_flags(arrays, "masks"))


def _ogbench_names(arrays: Arrays) -> list[str]:
    """Those of OGBench's flags that the file has. An array of such a name with longer rows is something else."""
    found = {name: arrays.numbers(name) for name in ("masks", "valids") if name in arrays.names}
    return [name for name, values in found.items() if values.size == len(values)]


def _count_steps(arrays: Arrays) -> int:
    name = "actions"
    while parts := arrays.parts(name):
        name += f"/{min(parts)}"
    return len(arrays.numbers(name))


def _read_flags(arrays: Arrays, name: str) -> np.ndarray:
    values = arrays.numbers(name)
    if values.size != len(values) or not np.isin(values, (0, 1)).all():
        raise TroupeError(f"dataset {arrays.path}: {arrays.stored_name(name)} must be true or false for each step.")
    return values.reshape(-1).astype(bool)

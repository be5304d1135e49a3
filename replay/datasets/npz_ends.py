"""Works out where the episodes of an `.npz` dataset end, and whether each terminated."""

from typing import NamedTuple

import numpy as np

from .npz_arrays import Arrays


class Ends(NamedTuple):
    is_last: np.ndarray  # for each row: whether it ends an episode
    terminations: np.ndarray  # for each row
    has_truncations: bool  # whether the file marks time limits

    def episodes(self) -> list[tuple[int, int, bool]]:
        """Returns each episode's first row, the row after its last, and whether it terminated."""
        stops = (np.flatnonzero(self.is_last) + 1).tolist()
        return list(zip([0, *stops[:-1]], stops, self.terminations[self.is_last].tolist(), strict=True))

    def episode_of(self, row: int) -> int:
        return int(self.is_last[:-1][:row].sum())


def read_ends(arrays: Arrays, steps_if_unmarked: int | None = None) -> Ends:
    """Reads any two of terminations, truncations and dones, or OGBench's flags. The last row always ends an episode.

    Cloning learns no values, so it accepts a file that does not say how or where its episodes end. It shows this by
    giving `steps_if_unmarked`.
    """
    present = [name for name in ("terminations", "truncations", "dones") if arrays.has(name)][:2]
    flags = {name: arrays.flags(name) for name in present + _ogbench_names(arrays)}
    if len({len(values) for values in flags.values()}) > 1:
        lengths = " and ".join(f"{arrays.stored_name(name)} has {len(values)}" for name, values in flags.items())
        raise arrays.error(f"each step needs one row, but {lengths}.")
    if steps_if_unmarked is not None and not flags:
        present, flags = ["terminations"], {"terminations": np.zeros(steps_if_unmarked, bool)}
    if not present:
        raise arrays.error(f"nothing says where its episodes end. Add terminations and truncations. {arrays.listing}")
    is_last, first_name = np.any([flags[name] for name in present], axis=0), arrays.stored_name(present[0])
    if not len(is_last):
        raise arrays.error("it is empty, with no steps.")
    never, has_truncations = np.zeros_like(is_last), present != ["terminations"]
    terminations = flags.get("terminations", flags.get("dones", never) & ~flags.get("truncations", never))
    if len(present) == 1 and first_name != "terminations" and len(flags) > 1:  # OGBench's `terminals` ends a recording.
        is_valid = flags.get("valids", ~never)  # false at a row that holds only a recording's last observation
        terminations, has_truncations = ~flags.get("masks", ~never) & is_valid, not arrays.has("next_observations")
        is_last = terminations | (~is_valid if "valids" in flags else is_last)
    elif "masks" in flags and len(rows := np.flatnonzero(flags["masks"] == terminations)):
        raise arrays.error(
            f"masks, which is 0 at a termination, and {first_name} disagree at row {rows[0]}. "
            "Remove the array that does not mark terminations."
        )
    elif present == ["dones"] and steps_if_unmarked is None:
        raise arrays.error(
            f"{first_name} does not say whether an episode terminated or met a time limit, and values are learned "
            "differently for the two. Add truncations, true at time limits; "
            "if there were none, rename it to terminations."
        )
    elif present == ["truncations"] and steps_if_unmarked is None:
        raise arrays.error(
            "nothing says which episodes terminated, and values are learned differently for those. "
            f"Add terminations, which may be all false. {arrays.listing}"
        )
    return Ends(np.append(is_last[:-1], True), terminations, has_truncations)


def masks_overrule_terminals(arrays: Arrays) -> bool:
    """Returns whether the file's `masks` give other terminations than its `terminals` would alone."""
    has_both = arrays.has("terminations") and "masks" in _ogbench_names(arrays)
    return has_both and not np.array_equal(arrays.flags("terminations"), ~arrays.flags("masks"))


def _ogbench_names(arrays: Arrays) -> list[str]:
    """Returns those of OGBench's flags that the file has. An array of such a name with longer rows is no flag."""
    found = {name: arrays.numbers(name) for name in ("masks", "valids") if name in arrays.names}
    return [name for name, values in found.items() if values.size == len(values)]

"""The table that actors fill and a learner samples. Each back end subclasses it."""

import abc
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self, cast

import jax
import numpy as np

from ..runtime.archives import open_saved, write_tree, writing
from ..runtime.errors import TroupeError, suggestion
from ..runtime.files import PathLike
from .items import Item
from .packing import Packer
from .table_specs import MAIN, SMALLEST_PRIORITY, TableSpec, Uniform

_COUNTS = ("inserted", "sampled", "env_steps", "max_priority")


class Sample(NamedTuple):
    """Items, with the keys that `update_priorities` takes and the chance that each had of being drawn."""

    items: Item
    keys: np.ndarray  # uint64, so they stay on the host
    probabilities: np.ndarray


class Draw(NamedTuple):
    """The batches of one call of `sgd_step`. Every array starts with [batches, rows]."""

    items: Item
    weights: Any  # importance weights, or None unless replay is prioritised
    slots: Any  # where the items' priorities go; after `mix`, a dict by table

    @staticmethod
    def mix(by_table: Mapping[str, "Draw"], xp: Any) -> "Draw":
        """Joins the tables' draws, so that each batch has rows from every table in turn."""
        first, *others = (draw[:2] for draw in by_table.values())
        items, weights = jax.tree.map(lambda *rows: xp.concatenate(rows, axis=1), first, *others) if others else first
        return Draw(items, weights, {name: draw.slots for name, draw in by_table.items()})


def split_by_table(priorities: Any, rows: Mapping[str, int]) -> dict[str, Any]:
    """Splits the priorities [batches, rows] of a mixed draw among its tables."""
    stops = itertools.accumulate(rows.values())
    return {name: priorities[:, stop - rows[name] : stop] for name, stop in zip(rows, stops, strict=True)}


def in_batches(tree: Any, shape: tuple[int, int]) -> Any:
    return jax.tree.map(lambda leaf: leaf.reshape(*shape, *leaf.shape[1:]), tree)


class Table(abc.ABC):
    """Holds the items that actors insert and a learner samples. `Parts.table` makes one.

    Close it, or use it in a `with` block. `address` is where other processes reach it, or None in memory.
    `inserted` and `sampled` count items, and `env_steps` the steps behind them. `table[name]` is a side table.
    """

    address: str | None = None

    def __init__(self, spec: TableSpec, packer: Packer, sides: Mapping[str, Any] | None = None) -> None:
        self.spec, self.pace, self.packer = spec, spec.sampling.pace, packer
        self.by_name: dict[str, Self] = {MAIN: cast(Self, self), **(sides or {})}
        self.inserted = self.sampled = self.env_steps = 0
        self.max_priority = 1.0
        self._is_closed = False

    def __getitem__(self, name: str) -> "Table":
        if name not in self.by_name:
            raise TroupeError(f"this agent has no table '{name}'.{suggestion(name, self.by_name)}")
        return self.by_name[name]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def insert(self, items: Item, priority: float | None = None) -> None:
        """Checks a batch of items and adds it, by default at the largest priority so far."""
        items = self.packer.checked(items, copy=self.pace.consumes)  # A queue keeps the arrays that it is given.
        if priority is not None:
            _check_priorities(np.asarray(priority))
        if self.spec.holds_dataset:
            self._refuse_overflow(items.size)
        self.insert_trusted(items, items.size * self.spec.items.period, priority)

    def insert_trusted(self, items: Item, env_steps: int, priority: float | None = None) -> None:
        # Adds an adder's items, which were made from `env_steps` steps, without checking their values.
        self._refuse_if_closed()
        if items.size:
            self._insert(items, max(self.max_priority if priority is None else priority, SMALLEST_PRIORITY))
        self.inserted += items.size
        self.env_steps += env_steps

    def inserts_missing(self, count: int) -> int:
        """Returns how many more items must be inserted before the agent's pace allows `count` samples."""
        return max(self.pace.inserts_needed(self.sampled + count) - self.inserted, 0)

    def can_sample(self, count: int, wait: float = 0.0) -> bool:
        """Returns whether the pace allows `count` samples. It waits up to `wait` seconds for remote actors."""
        self._refuse_if_closed()
        return not self.inserts_missing(count)

    def has_min_size(self) -> bool:
        """Returns whether it holds as many items as learning needs to start."""
        return self.inserted >= self.pace.min_size

    def sample(self, count: int) -> Sample:
        """Draws `count` items, whatever the pace. A queue gives its oldest, once."""
        self._refuse_if_closed()
        sample = self._sample(count)
        self.sampled += count
        return sample

    def update_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> None:
        """Sets the priorities of sampled items. Keys whose items have left the table are ignored."""
        self._refuse_if_closed()
        keys, priorities = np.asarray(keys), np.asarray(priorities)
        if keys.shape != priorities.shape:
            raise TroupeError(f"there are keys of shape {keys.shape}, but priorities of {priorities.shape}.")
        _check_priorities(priorities)
        if len(keys):
            self.max_priority = max(self.max_priority, float(priorities.max()))
            self._update_priorities(keys, priorities)

    @abc.abstractmethod
    def size(self) -> int:
        """Returns the number of items that it holds."""

    def save(self, folder: PathLike) -> None:
        """Writes the items, priorities and pace, with those of the side tables, in place of an earlier save."""
        self._refuse_if_closed()
        with writing(folder, "table") as partial:
            described = {"item": self.packer.describe(), "made_by": repr(self.spec.items)}
            counts = {name: table._counts() for name, table in self.by_name.items()}
            write_tree(partial, "table", described | {"counts": counts, **self._save(partial)})

    def restore(self, folder: PathLike) -> None:
        """Replaces its items with those saved there. Reverb can also restore items that were saved from memory."""
        self._refuse_if_closed()
        archive = open_saved(folder, "table")
        state = archive.read("table")
        if state["item"] != self.packer.describe() or state["counts"].keys() != self.by_name.keys():
            raise TroupeError(f"{folder} holds the table of another agent, or of other spaces.")
        if state["made_by"] not in (None, repr(self.spec.items)) and not self._cuts_anew(state):
            raise TroupeError(f"{folder} holds {state['made_by']}, and this table takes {self.spec.items}.")
        self._restore(state, archive.path)
        for name, table in self.by_name.items():
            table._restore_counts(state["counts"][name])

    def close(self) -> None:
        """Frees the items, and stops the server if this table started one."""
        for table in reversed(self.by_name.values()):
            if not table._is_closed:
                table._is_closed = True
                table._close()

    # A back end may override these, so that callers need not know which one they have.

    def prefetch(self, count: int) -> None:  # noqa: B027
        pass

    def confirm(self, wait: float) -> bool:
        return True

    def publish(self, parameters: bytes) -> None:  # noqa: B027
        pass

    def saves_quickly(self) -> bool:
        return False

    def _update_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> None:  # noqa: B027
        pass

    def _cuts_anew(self, state: dict[str, Any]) -> bool:
        """Returns whether the save holds only steps, from which this table makes its own kind of item."""
        return False

    @abc.abstractmethod
    def _insert(self, items: Item, priority: float) -> None: ...

    @abc.abstractmethod
    def _sample(self, count: int) -> Sample: ...

    @abc.abstractmethod
    def _save(self, folder: Path) -> dict[str, Any]:
        """Writes the items of this table and its side tables, and returns what `_restore` needs beside them."""

    @abc.abstractmethod
    def _restore(self, state: dict[str, Any], folder: Path) -> None: ...

    @abc.abstractmethod
    def _close(self) -> None: ...

    def _counts(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _COUNTS}

    def _restore_counts(self, counts: dict[str, Any]) -> None:
        self.inserted, self.sampled, self.env_steps, self.max_priority = (counts[name] for name in _COUNTS)
        size = self.size()
        if self.inserted is None or self.pace.consumes or not size:
            self.inserted, self.sampled = size, self.pace.samples_settled(size)

    def _refuse_overflow(self, count: int) -> None:
        assert isinstance(self.spec.sampling, Uniform)
        is_sharded = "," in (self.address or "")  # Shards fill unevenly, which takes up the spare room.
        room = 0 if is_sharded else self.spec.sampling.capacity - self.size()
        if count > room:
            raise TroupeError(
                f"this table holds a dataset, and has room for {room:,} more items, so {count:,} would push some of "
                "that out. Add these steps to the dataset's file, and build again. The table is unchanged."
            )

    def _refuse_too_few(self, count: int, held: int) -> None:
        if held < (count if self.pace.consumes else 1):
            raise TroupeError(f"cannot sample {count} items from a table of {held}. Wait until can_sample is true.")

    def _refuse_if_closed(self) -> None:
        if self._is_closed:
            raise TroupeError("this table has been closed. Use its actors and learner inside the `with` block.")


def _check_priorities(priorities: np.ndarray) -> None:
    if not (np.isfinite(priorities) & (priorities >= 0)).all():
        raise TroupeError("a priority must be a finite number, and at least 0. The table is unchanged.")

"""`import_table` writes a table of logs as a dataset, and reports what it has read."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from ...configs.settings import Setting
from ...replay.datasets.npz import write_arrays
from ...runtime.errors import TroupeError, import_extra
from ...runtime.files import PathLike
from ..results.comparison import text_table

Names = str | Sequence[str]


class Column(NamedTuple):
    name: str
    role: str  # observation, action or reward
    kind: str  # quantity or category
    low: float
    high: float
    labels: list[str]  # of the categories 0, 1 and so on, unless the table gives them as whole numbers


@dataclasses.dataclass(frozen=True)
class Imported:
    """What `import_table` has read. Its text is a report, and it can stand for the dataset's path."""

    path: Path
    rows: int
    lengths: np.ndarray = dataclasses.field(repr=False)  # of each episode, in steps
    returns: np.ndarray | None = dataclasses.field(repr=False)  # of each episode; None without rewards
    terminations: int
    columns: list[Column]

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        lengths, returns, steps = self.lengths, self.returns, self.lengths.sum()
        lines = [
            f"episodes: {len(lengths):,}, of which {self.terminations:,} terminated",
            f"steps: {steps:,}, from {lengths.min():,} to {lengths.max():,} in an episode",
            "returns: none, so this dataset is for imitation"
            if returns is None
            else f"returns: {returns.mean():.6g} on average, from {returns.min():.6g} to {returns.max():.6g}",
        ]
        if left_out := self.rows - steps:
            lines.append(
                f"{left_out:,} rows end an episode that did not terminate. They give its last observation, and their "
                "actions and rewards are left out."
            )
        cells = [["column", "role", "kind", "range"]]
        for name, role, kind, low, high, labels in self.columns:
            named = ", ".join(f"{code} = {label}" for code, label in enumerate(labels))
            cells.append([name, role, kind, named or f"{low:.6g} to {high:.6g}"])
        return "\n".join([*lines, "", text_table(cells), "", f"Written to {self.path}"])


def import_table(
    table: Any,
    out: PathLike,
    *,
    observations: Names,
    actions: Names,
    reward: str | None = None,
    episode: Names = (),
    terminated: str | None = None,
    categories: Names = (),
    decimal: Literal[".", ","] | None = None,
    encoding: str | None = None,
) -> Imported:
    """Write a table with one row for each step as the `.npz` dataset `out`. It needs the `tables` extra.

    `table` is a CSV, TSV or Parquet file, a data frame, or a dict of columns. The other arguments name its columns.
    A row holds what was observed, the action that was then taken, and the reward for it. Rows that agree in `episode`
    form one episode, in their order in the table. Numbers are quantities, except in the columns of `categories`.
    """
    import_extra("pyarrow", "tables", "importing a table")
    from ...replay.datasets.tables.log import Log, Roles
    from ...replay.datasets.tables.reading import open_table

    given = (observations, actions, reward or (), terminated or (), episode or (), categories or ())
    roles, path = Roles(*([each] if isinstance(each, str) else list(map(str, each)) for each in given)), Path(out)
    decimal = Setting("decimal", Literal[".", ","] | None, None).convert(decimal, "decimal")
    if not (roles.observations and roles.actions):
        raise TroupeError("name the columns of both --observations and --actions.")
    if unused := [name for name in roles.categories if name not in (*roles.observations, *roles.actions)]:
        raise TroupeError(f"--categories names '{unused[0]}', which is among neither --observations nor --actions.")
    if both := [name for name in roles.actions if name in roles.observations]:
        raise TroupeError(f"'{both[0]}' is named as an action and as an observation, so a policy would only copy it.")
    if path.suffix.lower() != ".npz":
        raise TroupeError(f"the dataset's name must end in .npz, and {path.name} does not.")
    if path.exists():
        raise TroupeError(f"{path} already exists, and is never overwritten. Choose another --out.")

    names = list(dict.fromkeys([*roles.with_values, *roles.episode]))
    log = Log.read(lambda: open_table(table, names, encoding), roles, decimal)
    write_arrays(path, log.arrays())

    stops = np.flatnonzero(log.ends_episode) + 1
    starts, returns = np.append(0, stops[:-1]), None
    for name in roles.reward:
        returns = np.add.reduceat(log.values[name][log.is_step], starts, dtype=np.float64)
    by_role = {"observation": roles.observations, "action": roles.actions, "reward": roles.reward}
    kinds = dict.fromkeys(roles.categories, "category")
    columns = [
        Column(name, role, kinds.get(name, "quantity"), *log.range_of(name), log.labels.get(name, []))
        for role, own in by_role.items()
        for name in own
    ]
    return Imported(path, len(log.is_last), stops - starts, returns, int(log.terminates.sum()), columns)

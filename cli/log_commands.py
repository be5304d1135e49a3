"""Defines the commands that work from logs alone: `import` and `estimate`."""

import contextlib
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from .. import experiments
from ..configs.layers import Layer
from ..configs.run import Which
from ..configs.settings import setting
from .run_commands import Command


@dataclass(frozen=True, kw_only=True)
class Import(Command):
    """Turn a CSV, TSV or Parquet table, with a row for each step, into a dataset."""

    usage = "TABLE"
    observations: list[str] = setting([], "The columns that the policy may read.")
    actions: list[str] = setting([], "The columns that hold what was done after that observation.")
    reward: str | None = setting(None, "The column that holds the action's reward. Imitation needs none.")
    episode: list[str] = setting([], "The columns that are the same throughout an episode; by default there is one.")
    terminated: str | None = setting(None, "The column that is true where nothing could follow the step.")
    categories: list[str] = setting([], "Those of the observations and actions that are categories, not quantities.")
    decimal: Literal[".", ","] | None = setting(None, "The mark before decimals, if the numbers leave it in doubt.")
    encoding: str | None = setting(None, "Of a file that is not UTF-8 and has no byte-order mark, as in cp1252.")
    out: str | None = setting(None, "The .npz file to write; by default the table's name with that ending.")

    def __call__(self, words: list[str], settings: Layer) -> None:
        table, columns = Path(words[0]), {key: each for key, each in vars(self).items() if key != "out"}
        print(experiments.import_table(table, self.out or table.parent / f"{table.stem}.npz", **columns))


@dataclass(frozen=True, kw_only=True)
class Estimate(Command):
    """Estimate the return of a run's policy, or of MODULE:FUNCTION, from a dataset alone."""

    usage = "DIR"
    dataset: str | None = setting(None, "An .npz file, or a Minari id or folder; by default the run's.")
    discount: float | None = setting(None, "The discount of the return; by default the run's.", at_least=0, at_most=1)
    checkpoint: Which = setting("last", "The run's policy: last, best, or the step of a kept checkpoint.")
    seed: int = setting(0, "Seed of the fits.", at_least=0)
    json: bool = setting(False, "Print one JSON object and nothing else.")

    def __call__(self, words: list[str], settings: Layer) -> None:
        with contextlib.redirect_stdout(sys.stderr):  # a function may print too
            found = experiments.estimate(words[0], **{key: each for key, each in vars(self).items() if key != "json"})
        print(found.json() if self.json else found)

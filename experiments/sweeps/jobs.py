"""One run of a sweep, and the ways to carry out several."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from ...configs.layers import Layer
from ...runtime.errors import TroupeError
from ..invocation import Invocation
from ..launch import restart, settle_run, start
from ..sharing import Sharing
from ..storage.data_records import DATA_FIELDS
from ..storage.run_folder import RunFolder

Outcome = float | TroupeError  # the final return, or why there is none


class Job(NamedTuple):
    trial: int
    seed: int
    agent: str
    layers: Sequence[Layer]
    folder: Path

    def carry_out(self, invocation: Invocation) -> Outcome:
        """From the start, or from where it stopped."""
        run, invocation = RunFolder(self.folder), dataclasses.replace(invocation, keeps_failed=True)
        try:
            if run.config_file.exists():
                result = run.read_summary() or restart(run.path, self._data(), invocation)
            else:
                result = start(self.agent, [*self.layers, Layer({"seed": self.seed})], run.path, invocation)
        except TroupeError as error:
            return error
        if result.eval_return is None or not math.isfinite(result.eval_return):
            return TroupeError(f"a sweep ranks runs by their final evaluation, and this one's is {result.eval_return}.")
        return result.eval_return

    def _data(self) -> Layer:
        """Where its data lies now."""
        run, _ = settle_run(self.agent, self.layers)
        return Layer({field: getattr(run, field) for field in DATA_FIELDS if getattr(run, field)})


class Runner(Protocol):
    shows_progress: bool

    @property
    def room(self) -> int:
        """How many jobs must be waiting for it to be busy."""

    def advance(self, waiting: list[Job]) -> list[tuple[Job, Outcome]]:
        """Take jobs from the front, and return once some have ended. None have only if none were left."""

    def close(self) -> None: ...


class InTurn:
    """One after another, in this process."""

    room, shows_progress = 1, True

    def __init__(self, quiet: bool) -> None:
        self._invocation = Invocation(quiet, sharing=Sharing())

    def advance(self, waiting: list[Job]) -> list[tuple[Job, Outcome]]:
        return [(job := waiting.pop(0), job.carry_out(self._invocation))] if waiting else []

    def close(self) -> None:
        """Nothing outlasts a job."""

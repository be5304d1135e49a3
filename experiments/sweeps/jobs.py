"""One run of a sweep, and the ways to carry out several."""

import dataclasses
import math
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from ...configs.layers import Layer
from ...configs.numbers import Numbers
from ...configs.run import RunConfig
from ...runtime.errors import TroupeError
from ...runtime.interrupts import Interrupted, Interrupts
from ..loops.compiled.cohort import Cohort, PopulationTooLargeError
from ..storage.data_records import DATA_FIELDS
from ..storage.run_folder import RunFolder
from ..training.invocation import Invocation
from ..training.launch import restart_in_turns, settle_resumed, settle_run, start_in_turns
from ..training.turns import Turns, to_the_end
from .ranking import ONLY_IN_THE_SUMMARY

Outcome = TroupeError | None  # why it failed, if it did


class Job(NamedTuple):
    """Take a run to its end, or to `pause_at`. A job that is done already does nothing."""

    trial: int
    seed: int
    agent: str
    layers: Sequence[Layer]
    place: str  # its folder, within `root`
    earlier_steps: Sequence[int] = ()  # every run ends at these first, as older ones did, so that their schedules agree
    pause_at: float = math.inf
    metric: str | None = None  # that no run has yet been seen to log
    numbers: Numbers | None = None  # with which to go on
    root: Path = Path()

    @property
    def folder(self) -> Path:
        return self.root / self.place

    def carry_out(self, invocation: Invocation) -> Outcome:
        return to_the_end(self.turns(invocation))

    def turns(self, invocation: Invocation) -> Turns[Outcome]:
        metric = None if self.metric in ONLY_IN_THE_SUMMARY else self.metric
        invocation = dataclasses.replace(invocation, is_in_a_sweep=True, pause_at=self.pause_at, metric=metric)
        try:
            wanted, _ = settle_run(self.agent, self.layers)
            for steps in (*self.earlier_steps, wanted.steps):
                yield from self._go_on(steps, wanted, invocation)
                if self.pause_at <= steps:
                    break
        except PopulationTooLargeError:
            raise
        except TroupeError as error:
            return error
        return None

    def _go_on(self, steps: int, wanted: RunConfig, invocation: Invocation) -> Turns[None]:
        """From the start, or from where it stopped."""
        folder = RunFolder(self.folder)
        if not folder.config_file.exists():
            layers = [*self.layers, Layer({"seed": self.seed, "steps": steps})]
            yield from start_in_turns(self.agent, layers, folder.path, invocation)
            return
        data = {field: getattr(wanted, field) for field in DATA_FIELDS if getattr(wanted, field)}  # where it lies now
        found, _ = settle_resumed(folder, Layer(data))
        if found.steps < steps or (found.steps == steps and not folder.read_summary()):
            yield from restart_in_turns(
                folder.path, Layer({**data, **(self.numbers or {}), "steps": steps}), invocation
            )


class Runner(Protocol):
    shows_progress: bool
    manner: str

    @property
    def room(self) -> int:
        """How many jobs must be waiting for it to be busy."""

    def advance(self, waiting: list[Job]) -> list[tuple[Job, Outcome]]:
        """Take jobs from the front, and return once some have ended. None have only if none were left."""

    def close(self) -> None: ...


class InTurn:
    """One after another, in this process."""

    room, manner = 1, "in turn"

    def __init__(self, quiet: bool, searched: Collection[str]) -> None:
        self._invocation, self.shows_progress = Invocation(quiet, cohort=Cohort(searched)), not quiet

    def advance(self, waiting: list[Job]) -> list[tuple[Job, Outcome]]:
        if not waiting:
            return []
        job = waiting.pop(0)
        with Interrupts() as interrupts:
            outcome = job.carry_out(dataclasses.replace(self._invocation, interrupts=interrupts))
        if interrupts.received:  # it came during the run's last row or save, so the run has ended as usual
            raise outcome or Interrupted(interrupts.received, "the same command goes on from here.")
        return [(job, outcome)]

    def close(self) -> None:
        """Nothing outlasts a job."""

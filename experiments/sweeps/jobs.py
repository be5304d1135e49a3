"""A job takes one run of a sweep to its end or to its next pause. A runner gets jobs done."""

import bisect
import contextlib
import dataclasses
import math
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ...configs.hyperparameters import Hyperparameters
from ...configs.layers import Layer
from ...configs.run import RunConfig
from ...runtime.errors import RunsDoNotFitError, SaveError, SweepError, TroupeError
from ...runtime.interrupts import Interrupted, Interrupts
from ..loops.compiled.program_cache import ProgramCache
from ..storage.data_records import DATA_FIELDS
from ..storage.logs import read_rows
from ..storage.run_folder import RunFolder
from ..training.invocation import Invocation
from ..training.launch import Launch, launched, relaunched
from ..training.settings import settle_resumed, settle_run
from .expected_metric import ExpectedMetric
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
    hyperparameters: Hyperparameters | None = None  # with which to go on
    root: Path = Path()

    @property
    def folder(self) -> Path:
        return self.root / self.place

    def run(self, invocation: Invocation) -> Outcome:
        opened = OpenJob(self, invocation)
        opened.advance()
        return opened.outcome


class OpenJob:
    """A job that is under way. It launches its run once for each number of steps at which that must end."""

    def __init__(self, job: Job, invocation: Invocation) -> None:
        self._job, self._invocation = job, invocation
        self._ends: list[int] | None = None
        self._closing = contextlib.ExitStack()
        self.launch: Launch | None = None
        self.outcome: Outcome = None

    def advance(self, one_round: bool = False) -> bool:
        """Returns whether the job is done. If it has failed, `outcome` says why."""
        try:
            while True:
                with self._closing:  # which closes the run if it fails or ends
                    if not (launch := self.launch or self._launch_next()):
                        return True
                    self.launch = None
                    if not launch.advance(self._job.pause_at, one_round):
                        self.launch, self._closing = launch, self._closing.pop_all()
                        return False
        except RunsDoNotFitError:
            raise
        except TroupeError as error:
            self.outcome = error
            return True

    def close(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        """Saves and closes a run that is still open, unless the user will not wait for that."""
        if isinstance(error, Interrupted) and error.is_urgent:
            self._closing.__exit__(kind, error, traceback)
        self._closing.close()

    def _launch_next(self) -> Launch | None:
        """Launches the run toward the next end that it has not reached, from the start or from where it stopped."""
        job, folder = self._job, RunFolder(self._job.folder)
        wanted, _ = settle_run(job.agent, job.layers)
        if self._ends is None:
            ends = [*job.earlier_steps, wanted.steps]
            self._ends = ends[: bisect.bisect_left(ends, job.pause_at) + 1]
        while self._ends:
            steps = self._ends.pop(0)
            if not folder.config_file.exists():
                layers = [*job.layers, Layer({"seed": job.seed, "steps": steps})]
                return self._closing.enter_context(launched(job.agent, layers, folder.path, self._in_a_sweep(wanted)))
            data = {field: getattr(wanted, field) for field in DATA_FIELDS if getattr(wanted, field)}  # it may move
            found, _ = settle_resumed(folder, Layer(data))
            if found.steps < steps or (found.steps == steps and not folder.read_summary()):
                changes = Layer({**data, **(job.hyperparameters or {}), "steps": steps})
                return self._closing.enter_context(relaunched(folder.path, changes, self._in_a_sweep(wanted)))
        return None

    def _in_a_sweep(self, run: RunConfig) -> Invocation:
        """A sweep reads scores from rows, so these must not depend on the clock. It counts every seed that fails."""
        invocation = dataclasses.replace(
            self._invocation,
            resumed_by="sweep",
            logs_early=False,
            counts_as_failed=lambda error, has_begun: fails_only_its_run(error),
        )
        if (metric := self._job.metric) is None or metric in ONLY_IN_THE_SUMMARY:
            return invocation
        earlier_rows = read_rows(RunFolder(self._job.folder).metrics_file)
        return dataclasses.replace(invocation, on_row=ExpectedMetric(metric, run, earlier_rows).see)


def fails_only_its_run(error: Exception) -> bool:
    """Whether a sweep counts this error against the run and goes on. Any other, such as a full disk, stops it."""
    return isinstance(error, TroupeError) and not isinstance(error, SaveError | SweepError)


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
        self._invocation, self.shows_progress = Invocation(quiet, programs=ProgramCache(searched)), not quiet

    def advance(self, waiting: list[Job]) -> list[tuple[Job, Outcome]]:
        if not waiting:
            return []
        job = waiting.pop(0)
        with Interrupts() as interrupts:
            outcome = job.run(dataclasses.replace(self._invocation, interrupts=interrupts))
        if interrupts.received:  # it came during the run's last row or save, so the run has ended as usual
            raise outcome or Interrupted(interrupts.received, "the same command goes on from here.")
        return [(job, outcome)]

    def close(self) -> None:
        """Nothing outlasts a job."""

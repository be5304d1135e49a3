"""One run of a sweep, and the ways to carry out several."""

import dataclasses
import math
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from ...configs.layers import Layer
from ...runtime.errors import TroupeError
from ..loops.compiled.cohort import Cohort, PopulationTooLargeError
from ..storage.data_records import DATA_FIELDS
from ..storage.run_folder import RunFolder
from ..training.invocation import Invocation
from ..training.launch import restart_in_turns, settle_resumed, settle_run, start_in_turns
from ..training.turns import Turns, to_the_end

Outcome = float | TroupeError  # the final return, or why there is none
_SHAPING_A_SCORE = ("steps", "target_return", "eval_env_args", "eval_max_steps", "eval_sample")


class Job(NamedTuple):
    trial: int
    seed: int
    agent: str
    layers: Sequence[Layer]
    folder: Path

    def carry_out(self, invocation: Invocation) -> Outcome:
        return to_the_end(self.turns(invocation))

    def turns(self, invocation: Invocation) -> Turns[Outcome]:
        """From the start, or from where it stopped."""
        run, invocation = RunFolder(self.folder), dataclasses.replace(invocation, keeps_failed=True)
        try:
            if run.config_file.exists():
                self._refuse_if_changed(run)
                result = run.read_summary() or (yield from restart_in_turns(run.path, self._data(), invocation))
            else:
                layers = [*self.layers, Layer({"seed": self.seed})]
                result = yield from start_in_turns(self.agent, layers, run.path, invocation)
        except PopulationTooLargeError:
            raise
        except TroupeError as error:
            return error
        if result.eval_return is None or not math.isfinite(result.eval_return):
            return TroupeError(f"a sweep ranks runs by their final evaluation, and this one's is {result.eval_return}.")
        return result.eval_return

    def _refuse_if_changed(self, folder: RunFolder) -> None:
        """`troupe resume` can change a seed's settings, and its score is then not the trial's."""
        (wanted, _), (found, _) = settle_run(self.agent, self.layers), settle_resumed(folder, self._data())
        for name in _SHAPING_A_SCORE:
            if getattr(found, name) != getattr(wanted, name):
                raise TroupeError(
                    f"it was resumed with {name} {getattr(found, name)}, and the sweep has {getattr(wanted, name)}. "
                    "Move it out of the sweep to run that seed again, or start a sweep with other settings."
                )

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

    def __init__(self, quiet: bool, searched: Collection[str]) -> None:
        self._invocation = Invocation(quiet, cohort=Cohort(searched))

    def advance(self, waiting: list[Job]) -> list[tuple[Job, Outcome]]:
        return [(job := waiting.pop(0), job.carry_out(self._invocation))] if waiting else []

    def close(self) -> None:
        """Nothing outlasts a job."""

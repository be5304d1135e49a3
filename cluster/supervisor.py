"""Starts the actors and the evaluator, restarts those that fail, and stops the run when one keeps failing."""

import time
from collections.abc import Callable, Sequence

from ..configs.run import RunConfig
from ..replay.reverb.messages import EVALUATOR, TICK_SECONDS
from ..runtime.errors import warn
from .coordinator import Coordinator
from .jobs import Job, Restarts
from .ray_cluster import RayRole

_SECONDS_TO_START = 600.0
_SECONDS_FOR_A_LAST_REPORT = 1.0  # it holds the role's error, and may arrive just after the process has ended


class Supervisor:
    """Keeps a process running in each slot. `start` starts one, on this machine or on Ray."""

    def __init__(
        self, start: Callable[[str], Job | RayRole], slots: Sequence[str], run: RunConfig, coordinator: Coordinator
    ) -> None:
        self._start, self._run, self._coordinator = start, run, coordinator
        self._jobs = {slot: start(slot) for slot in slots}
        self._started_at = dict.fromkeys(slots, coordinator.clock.now())
        self._restarts = {slot: Restarts(run.max_restarts) for slot in slots}
        self._errors: dict[str, str] = {}
        self._ended_at: dict[str, float] = {}

    @property
    def restarts(self) -> int:
        return sum(each.total for each in self._restarts.values())

    def note_error(self, slot: str, error: str) -> None:
        if slot in self._jobs:
            self._errors[slot] = error
        else:
            warn(f"{_title(slot)} has left: {error}")

    def check(self) -> None:
        now = self._coordinator.clock.now()
        for slot, job in self._jobs.items():
            started_at, latest = self._started_at[slot], self._coordinator.latest.get(slot)
            is_up = latest and not latest.has_left and latest.heard_at > started_at + _SECONDS_FOR_A_LAST_REPORT
            silence, worked = now - started_at, 0.0
            if latest:
                silence, worked = now - max(started_at, latest.heard_at), latest.worked_at - started_at
            if death := job.death():
                if slot in self._errors or now - self._ended_at.setdefault(slot, now) > _SECONDS_FOR_A_LAST_REPORT:
                    self._fail(slot, worked, self._errors.get(slot, f"it {death}."))
            elif silence > (self._run.timeout if is_up else _SECONDS_TO_START):
                self._fail(slot, worked, f"it was silent for {silence:.0f} s.")

    def excuse_all(self) -> None:
        """Call this when a server is back. Roles that ended or fell silent while it was away are not to blame."""
        for slot, job in self._jobs.items():
            self._started_at[slot] = self._coordinator.clock.now()
            if job.death():
                self._restart(slot)

    def close(self) -> None:
        """Ends every role. Those that have been heard from get time to close their environments."""
        clock = self._coordinator.clock
        busy = [job for slot, job in self._jobs.items() if slot in self._coordinator.latest]
        try:
            for job in busy:
                job.terminate()
            deadline = clock.now() + self._run.env_timeout
            while not all(job.death() for job in busy) and clock.now() < deadline:
                time.sleep(TICK_SECONDS / 10)
        finally:
            for job in self._jobs.values():
                job.close()

    def _fail(self, slot: str, seconds_worked: float, cause: str) -> None:
        self._restarts[slot].count(seconds_worked, f"{_title(slot)} failed", f": {cause}")
        summary = cause.splitlines()[-1 if cause.startswith("Traceback") else 0]
        warn(f"restarting {_title(slot)} with a new seed: {summary}")
        self._restart(slot)

    def _restart(self, slot: str) -> None:
        self._jobs[slot].close()
        self._errors.pop(slot, None)
        self._ended_at.pop(slot, None)
        self._jobs[slot], self._started_at[slot] = self._start(slot), self._coordinator.clock.now()


def _title(slot: str) -> str:
    return "the evaluator" if slot == EVALUATOR else f"actor {slot}"

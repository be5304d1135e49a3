"""Watch the roles that a launcher started, and stop the run when one keeps failing."""

import sys
import time

from ..configs.run import RunConfig
from ..runtime.errors import TroupeError
from .coordinator import Coordinator
from .launchers import Launcher
from .roles import EVALUATOR

_SECONDS_TO_START = 600.0


class Supervisor:
    def __init__(self, launcher: Launcher, slots: list[str], run: RunConfig, coordinator: Coordinator) -> None:
        self._launcher, self._run, self._coordinator = launcher, run, coordinator
        self._started_at = dict.fromkeys(slots, time.monotonic())
        self._errors: dict[str, str] = {}
        self._ended: list[tuple[float, str, str, bool]] = []
        self.restarts = 0

    def note_error(self, slot: str, error: str) -> None:
        if slot in self._started_at:
            self._errors[slot] = error
        else:
            print(f"warning: {_title(slot)} has left: {error}", file=sys.stderr, flush=True)

    def check(self) -> None:
        now = time.monotonic()
        for slot, how, is_restarted in self._launcher.failures():
            self._ended.append((now, slot, how, is_restarted))
            self._started_at[slot] = now
        # A role's last report, which holds its error, may arrive just after its end is seen.
        while self._ended and (self._ended[0][1] in self._errors or now - self._ended[0][0] > 1.0):
            self._announce(*self._ended.pop(0)[1:])
        for slot, started_at in self._started_at.items():
            heard = [
                each.heard_at
                for each in self._coordinator.in_slot(slot)
                if not each.has_left and each.heard_at > started_at + 1
            ]
            silence = now - max(heard, default=started_at)
            if silence > (self._run.timeout if heard else _SECONDS_TO_START):
                self._errors[slot] = f"it was silent for {silence:.0f} s."
                self._started_at[slot] = now
                self._launcher.kill(slot)

    def _announce(self, slot: str, how: str, is_restarted: bool) -> None:
        cause = self._errors.pop(slot, f"it {how}.")
        if not is_restarted:
            raise TroupeError(f"{_title(slot)} failed after {self._run.max_restarts} restarts (max_restarts): {cause}")
        self.restarts += 1
        summary = cause.splitlines()[-1 if cause.startswith("Traceback") else 0]
        print(f"warning: restarting {_title(slot)} with a new seed: {summary}", file=sys.stderr, flush=True)


def _title(slot: str) -> str:
    return "the evaluator" if slot == EVALUATOR else f"actor {slot}"

"""Watch the roles that a launcher started, and stop the run when one keeps failing."""

from ..configs.run import RunConfig
from ..runtime.errors import TroupeError, warn
from .control import EVALUATOR
from .coordinator import Coordinator, Member
from .launchers import Launcher

_SECONDS_TO_START = 600.0
SECONDS_THAT_CLEAR_A_RECORD = 300.0  # of work, so that rare faults never add up to end a long run


class Supervisor:
    def __init__(self, launcher: Launcher, slots: list[str], run: RunConfig, coordinator: Coordinator) -> None:
        self._launcher, self._run, self._coordinator = launcher, run, coordinator
        self._started_at = dict.fromkeys(slots, coordinator.clock.now())
        self._restarts_in_a_row = dict.fromkeys(slots, 0)
        self._errors: dict[str, str] = {}
        self._ended: list[tuple[float, str, str, bool]] = []
        self.restarts = 0

    def note_error(self, slot: str, error: str) -> None:
        if slot in self._started_at:
            self._errors[slot] = error
        else:
            warn(f"{_title(slot)} has left: {error}")

    def excuse_all(self) -> None:
        """Roles that have ended or fallen silent while a server was away are not to blame."""
        self._launcher.failures()
        self._started_at = dict.fromkeys(self._started_at, self._coordinator.clock.now())

    def check(self) -> None:
        now = self._coordinator.clock.now()
        for slot in self._started_at:
            self._check_on(slot, now)
        for slot, how, is_restarted in self._launcher.failures():
            self._ended.append((now, slot, how, is_restarted))
            self._started_at[slot] = now
        # A role's last report, which holds its error, may arrive just after its end is seen.
        while self._ended and (self._ended[0][1] in self._errors or now - self._ended[0][0] > 1.0):
            self._announce(*self._ended.pop(0)[1:])

    def _check_on(self, slot: str, now: float) -> None:
        started_at, members = self._started_at[slot], self._current(slot)
        if any(each.worked_at - started_at > SECONDS_THAT_CLEAR_A_RECORD for each in members):
            self._restarts_in_a_row[slot] = 0
        silence = now - max((each.heard_at for each in members), default=started_at)
        if silence > (self._run.timeout if members else _SECONDS_TO_START):
            self._errors[slot] = f"it was silent for {silence:.0f} s."
            self._started_at[slot] = now
            self._launcher.kill(slot)

    def _current(self, slot: str) -> list[Member]:
        since = self._started_at[slot] + 1
        return [each for each in self._coordinator.in_slot(slot) if not each.has_left and each.heard_at > since]

    def _announce(self, slot: str, how: str, is_restarted: bool) -> None:
        cause, before = self._errors.pop(slot, f"it {how}."), self._restarts_in_a_row[slot]
        if not is_restarted or before >= self._run.max_restarts:
            raise TroupeError(f"{_title(slot)} failed after {before} restarts in a row (max_restarts): {cause}")
        self.restarts += 1
        self._restarts_in_a_row[slot] += 1
        summary = cause.splitlines()[-1 if cause.startswith("Traceback") else 0]
        warn(f"restarting {_title(slot)} with a new seed: {summary}")


def _title(slot: str) -> str:
    return "the evaluator" if slot == EVALUATOR else f"actor {slot}"

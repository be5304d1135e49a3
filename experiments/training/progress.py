"""Shows progress as a bar on a terminal, as one changing line in a notebook, and as plain lines elsewhere."""

import datetime
import sys
import time
from collections.abc import Mapping

from ...runtime.notebooks import in_a_notebook, say

_SECONDS_BETWEEN_LINES = 5.0
_BAR_WIDTH = 20
_SHOWN = {"episode_return": "return", "eval_return": "eval", "validation/loss": "validation loss"}


class Progress:
    def __init__(self, done: int, total: int, quiet: bool, is_plain: bool = False) -> None:
        self._first, self._total, self._quiet = done, total, quiet
        self._is_under_way = False
        self._latest: dict[str, float] = {}
        self._started = self._shown_at = time.monotonic()
        self._bar = None
        self._output = None
        if not quiet and in_a_notebook():
            self._output = sys.modules["IPython"].display.DisplayHandle()
            self._has_shown = False
        elif not (quiet or is_plain) and sys.stderr.isatty():
            import rich.console  # Only a terminal needs these.
            import rich.progress

            columns = (
                rich.progress.BarColumn(_BAR_WIDTH),
                rich.progress.TextColumn("{task.description}", markup=False),
            )
            console = rich.console.Console(stderr=True)
            self._bar = rich.progress.Progress(*columns, console=console, refresh_per_second=4, redirect_stdout=False)
            self._task = self._bar.add_task("starting", completed=done, total=total)
            self._bar.start()

    def say(self, message: str) -> None:
        if not self._quiet:
            say(message)

    def note(self, row: Mapping[str, float]) -> None:
        self._latest |= {name: row[name] for name in _SHOWN if name in row}

    def show(self, done: int, is_final: bool = False) -> None:
        now = time.monotonic()
        if not self._is_under_way and not is_final:  # loading and compiling say nothing of the time left
            self._is_under_way, self._first, self._started = done > self._first, done, now
        if now - self._shown_at < (0.2 if self._bar or self._output else _SECONDS_BETWEEN_LINES) and not is_final:
            return
        self._shown_at, speed = now, (done - self._first) / max(now - self._started, 1e-9)
        parts = [f"{done:,}/{self._total:,}"]
        parts += [f"{label} {self._latest[name]:.4g}" for name, label in _SHOWN.items() if name in self._latest]
        parts += [f"{speed:,.0f} steps/s"] if speed else []
        if speed and not is_final:
            parts.append(f"{datetime.timedelta(seconds=round(min(max(self._total - done, 0) / speed, 1e9)))} left")
        if self._bar:
            self._bar.update(self._task, completed=done, description="  ".join(parts))
        elif self._output:
            filled = round(_BAR_WIDTH * min(done / self._total, 1))
            show = self._output.update if self._has_shown else self._output.display
            show({"text/plain": "  ".join(["█" * filled + "░" * (_BAR_WIDTH - filled), *parts])}, raw=True)
            self._has_shown = True
        else:
            self.say("  ".join(parts))

    def close(self) -> None:
        if self._bar:
            self._bar.stop()

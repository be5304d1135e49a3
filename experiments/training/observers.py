"""What watches a run: callbacks, loggers and the progress bar. They outlast its other parts at a change."""

import contextlib
import functools
import secrets
from collections.abc import Callable

from ...configs.run import RunConfig
from ..storage.logs import Logs
from ..storage.run_folder import RunFolder
from .callbacks import Callbacks
from .progress import Progress


class Observers(contextlib.ExitStack):
    """Each is opened when it is first asked for."""

    def __init__(self, folder: RunFolder, run: RunConfig, quiet: bool) -> None:
        super().__init__()
        self._folder, self._run, self._quiet = folder, run, quiet
        self._logs: Logs | None = None
        self._display: Progress | None = None

    @functools.cached_property
    def callbacks(self) -> Callbacks:
        return Callbacks(self._run.callbacks)

    def logs(self, devices: str, keep_until: int, will_pause: bool) -> Logs:
        """A sweep may pause a run hundreds of times, and `run.json` must not grow with each pause."""
        if self._logs is None:
            self._folder.record_start(self._folder.manifest().get("id") or secrets.token_hex(8), devices, will_pause)
            self._logs = self.enter_context(Logs(self._folder, self._run.loggers, keep_until))
        return self._logs

    def display(self, steps: int, announce: Callable[[Progress], None]) -> Progress:
        if self._display is None:
            self._display = self.enter_context(contextlib.closing(Progress(steps, self._run.steps, self._quiet)))
            announce(self._display)
        return self._display

"""Holds what watches a run: its callbacks, its loggers and its progress bar. They stay open through a change."""

import contextlib
import functools
import secrets

from ...configs.run import RunConfig
from ..storage.logs import Logs
from ..storage.run_folder import RunFolder
from .callbacks import Callbacks
from .progress import Progress


class Observers(contextlib.ExitStack):
    def __init__(self, folder: RunFolder, run: RunConfig, quiet: bool) -> None:
        super().__init__()
        self._folder, self._run, self._quiet = folder, run, quiet
        self.have_started = False

    @functools.cached_property
    def callbacks(self) -> Callbacks:
        """These are imported late, since a user's module may start JAX, whose devices must be chosen first."""
        return Callbacks(self._run.callbacks)

    def start(self, devices: str, steps: int, logged_at: int, will_pause: bool) -> None:
        """Opens the logs, and drops their rows after `logged_at`.

        A run may pause hundreds of times, so a start that `will_pause` is recorded only if its versions are new.
        """
        self._folder.record_start(self._folder.manifest().get("id") or secrets.token_hex(8), devices, will_pause)
        self.logs = self.enter_context(Logs(self._folder, self._run.loggers, logged_at))
        self.display = self.enter_context(contextlib.closing(Progress(steps, self._run.steps, self._quiet)))
        self.have_started = True

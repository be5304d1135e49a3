"""Defines the commands that say why a task may not be learned. They import JAX only when they run."""

import contextlib
import faulthandler
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from .. import experiments
from ..configs.layers import Layer
from ..configs.settings import setting
from ..runtime.errors import TroupeError
from .run_commands import Command


@dataclass(frozen=True, kw_only=True)
class Check(Command):
    """Play an environment at random, describe it, and find what would hinder learning."""

    env: str | None = setting(None, "A gymnasium or suite id, MODULE:ID, or MODULE:FACTORY.")
    env_args: dict[str, Any] = setting({}, "Keyword arguments of the environment.")
    observation_keys: tuple[str, ...] = setting((), "Parts of the observation to keep, as in image or arm/angle.")
    seed: int = setting(0, "Seed of the episodes and actions.", at_least=0)
    seconds: float = setting(10.0, "About how long to play, unless 50,000 steps take less.", above=0, at_most=86_400)
    timeout: float = setting(30.0, "Seconds without an answer after which it counts as hung.", above=0, at_most=86_400)
    json: bool = setting(False, "Print one JSON object and nothing else.")

    def __call__(self, words: list[str], settings: Layer) -> None:
        if self.env is None:
            raise TroupeError("which environment? Add --env, as in --env my_module:MyEnv.")
        with contextlib.redirect_stdout(sys.stderr), self._ending_at_last():  # environments print too
            found = experiments.check(**{key: each for key, each in vars(self).items() if key != "json"})
        print(found.json() if self.json else found, flush=True)
        if not found.was_played:
            raise TroupeError(f"{self.env} could not be played to the end.")

    @contextlib.contextmanager
    def _ending_at_last(self) -> Iterator[None]:
        """Native code that hangs can stop all of Python's threads. This then shows where, and ends the process."""
        longest = 60 + self.seconds + 16 * self.timeout  # Each of three plays is made, reset, stepped and closed.
        faulthandler.dump_traceback_later(longest, exit=True, file=2)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()


@dataclass(frozen=True, kw_only=True)
class Diagnose(Command):
    """Say why a run may not be learning, and what to try."""

    usage = "DIR"
    plays: bool = setting(True, "Also play the run's environment for a few seconds, with its policy and at random.")
    json: bool = setting(False, "Print one JSON object and nothing else.")

    def __call__(self, words: list[str], settings: Layer) -> None:
        with contextlib.redirect_stdout(sys.stderr):  # environments print too
            found = experiments.diagnose(words[0], plays=self.plays)
        print(found.json() if self.json else found)

"""Holds what watches a run: its callbacks, its loggers and its progress bar. They stay open through a change."""

import contextlib
import functools
import secrets
from collections.abc import Iterable, Iterator

from ...agents.building.plan import Plan
from ...configs.layers import preset_for
from ...configs.run import RunConfig
from ...environments.games.teams import describe_teams
from ...networks.precision import cpu_has_bfloat16
from ...replay import Table
from ...replay.device.table import DeviceTable
from ...runtime.errors import warn
from ...runtime.xla.compiling import is_asked_of_jax
from ..storage.logs import Logs
from ..storage.run_folder import RunFolder
from .callbacks import Callbacks
from .invocation import Invocation
from .progress import Progress


class Observers(contextlib.ExitStack):
    def __init__(self, folder: RunFolder, run: RunConfig, invocation: Invocation) -> None:
        super().__init__()
        self._folder, self._run, self._invocation = folder, run, invocation
        self.have_started = False

    @functools.cached_property
    def callbacks(self) -> Callbacks:
        """These are imported late, since a user's module may start JAX, whose devices must be chosen first."""
        return Callbacks(self._run.callbacks)

    def open_logs(self, devices: str, logged_at: int, will_pause: bool) -> None:
        """Opens the logs, and drops their rows after `logged_at`.

        A run may pause hundreds of times, so a start that `will_pause` is recorded only if its versions are new.
        """
        self._folder.record_start(self._folder.manifest().get("id") or secrets.token_hex(8), devices, will_pause)
        self.logs = self.enter_context(Logs(self._folder, self._run.loggers, logged_at))

    def open_display(self, steps: int, lines: Iterable[str]) -> None:
        is_plain = self._run.debug or is_asked_of_jax()  # A bar would draw over a debugger's prompt.
        progress = Progress(steps, self._run.steps, self._invocation.quiet, is_plain)
        self.display = self.enter_context(contextlib.closing(progress))
        for line in lines:
            self.display.say(line)
        self.have_started = True

    def write(self, row: dict[str, float]) -> None:
        self.logs.write(row)
        self.display.note(row)
        self._invocation.on_row(row)


def announcement(
    plan: Plan, folder: RunFolder, table: Table, resumed_at: int | None, warm_start: str | None, starts_actors: bool
) -> Iterator[str]:
    """Yields the lines that tell the user where and how a run is about to train."""
    run = plan.run
    verb = "Training" if resumed_at is None else f"Resuming at step {resumed_at:,}:"
    yield f"{verb} {run.agent} on {run.dataset or run.env}, in {folder.path}"
    yield f"The learner runs on {plan.step.devices.describe()}"
    if plan.config.products == "bfloat16" and not (plan.step.devices.are_accelerators or cpu_has_bfloat16()):
        warn("this CPU has no instructions for bfloat16 (avx512_bf16), so the run uses float32 products.")
    if resumed_at is None and (preset := preset_for(run.agent, run.env, run.preset).file):
        yield f"Defaults are from {preset}" + (", which is not measured" if run.preset != "cpu" else "")
    if (game := plan.spec.game) and len(game.agents) > 1:
        yield f"Teams: {describe_teams(game.teams)}"
    if plan.debug:
        yield "Debugging: the losses and the policy run without compiling, which is very slow"
    elif plan.traced_environment and plan.is_compiled:
        yield "Compiling the environment, replay and the learner into one program"
    elif plan.traced_environment:
        warn(f"{run.env} is written in JAX, but {plan.why_not_compiled} needs the host loop, which is slower.")
    if warm_start:
        yield warm_start
    if run.actor_threads or (isinstance(table, DeviceTable) and not plan.is_compiled):
        place = "on the learner's device" if isinstance(table, DeviceTable) else "in the host's memory"
        yield f"Replay is {place}" + (f". Actor threads: {run.actors}" if run.actors else "")
    elif run.actors:
        yield "Starting the actors" if starts_actors else f"Waiting for `troupe actor --replay {run.replay}`"

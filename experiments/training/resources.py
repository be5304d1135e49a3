"""Opens the replay and the loop that a plan asks for, and restores them from the checkpoint."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

from ...agents import Parts
from ...environments.host.calls import Call
from ...learners import Learner
from ...replay import Table
from ...replay.device.table import DeviceTable
from ...replay.reverb.hosts import Host
from ...runtime.errors import RoleLostError, TroupeError
from ...runtime.interrupts import Interrupts
from ..distributed.services import ServerRestarter, Services
from ..loops.compiled.design import check_runs_fit, compiled_table
from ..loops.compiled.loop import Compiled
from ..loops.compiled.program_cache import ProgramCache
from ..loops.distributed import Distributed
from ..loops.environments import TrainingEnvironments
from ..loops.host_rounds import table_on_devices
from ..loops.loop import Loop
from ..loops.offline import Offline
from ..loops.single_process import SingleProcess
from ..storage.checkpoints import Checkpoint
from ..storage.run_folder import CHECKPOINTS, RunFolder
from .changing import Changes


@dataclasses.dataclass
class Resources:
    """Holds what a run starts from and what it runs on. `closing` ends all that is opened here."""

    checkpoint: Checkpoint | None
    saved: dict[str, Any]  # the checkpoint's training state, or nothing
    changes: Changes
    environments: TrainingEnvironments
    services: Services
    interrupts: Interrupts
    closing: contextlib.ExitStack
    host: Host | None = None  # of Reverb's servers
    restarter: ServerRestarter | None = None

    def open_table(self, parts: Parts, folder: RunFolder, runs_at_once: int) -> Table:
        """Opens replay on the device, on Reverb or in the host's memory, with the checkpoint's items in it."""
        plan, checkpoint, is_distributed = parts.plan, self.checkpoint, parts.plan.run.actor_processes > 0
        table: Table
        if plan.is_compiled:
            table = compiled_table(plan)
            check_runs_fit(plan, table, runs_at_once)
        elif self.host:
            items_per_call = plan.step.items_per_call * plan.peers.count if is_distributed else None
            table = plan.tables.on(self.host, items_per_call=items_per_call)
            self.restarter = ServerRestarter(self.host, table, plan.run, folder.handle / CHECKPOINTS, parts.fill)
        else:
            on_devices = not plan.data and table_on_devices(plan, checkpoint, self.environments.may_open_others)
            table = on_devices or parts.table()
        self.closing.enter_context(table)
        is_too_old = is_distributed and table.pace.consumes  # by the time that actors are up
        is_cut_anew = plan.data and "discount" in self.changes.names()
        if checkpoint and not (is_too_old or is_cut_anew):
            checkpoint.path = folder.check() / CHECKPOINTS / checkpoint.path.name  # the folder may have been moved
            checkpoint.restore_replay(table, folder.manifest().get("id"))
            if "samples_per_insert" in self.changes.names(table.env_steps):  # the new ratio holds only for new items
                table.sampled = table.pace.samples_settled(table.inserted)
        return parts.fill(table)

    def start_loop(
        self,
        parts: Parts,
        learner: Learner,
        table: Table,
        env_steps: int,
        calls: Sequence[Call],
        programs: ProgramCache,
    ) -> Loop:
        """Starts the loop that suits the plan, with the episodes that were under way at the checkpoint."""
        plan, interrupts, saved = parts.plan, self.interrupts, self.saved.get("loop")
        if plan.is_compiled and isinstance(table, DeviceTable):
            shape = self.checkpoint.replay_shape() if self.checkpoint and self.changes.names() else None
            if shape and shape.inheriting() != table.store.shape.inheriting():  # a new ring lacks their first steps
                saved = None
            with parts.stopwatch.timing("compiling"):
                loop = Compiled(parts, learner, table, interrupts, programs, env_steps, saved)
            self.closing.callback(loop.close)
            for call in calls:
                loop.call_environments(call)
            return loop
        if plan.data:
            return Offline(learner, plan.data.validation, interrupts)
        if self.restarter and plan.run.actors:
            distributed = Distributed(parts, learner, self.restarter, self.services, interrupts, env_steps, calls)
            return self.closing.enter_context(distributed)
        with parts.stopwatch.timing("environment"):
            return SingleProcess(
                parts, learner, table, self.environments, interrupts, self.closing, env_steps, saved, self.restarter
            )

    def explain(self, error: TroupeError) -> None:
        """Puts the death of a server first in the message, since it says more than the call that failed on it."""
        with contextlib.suppress(RoleLostError):
            for shard, how in self.host.losses().items() if self.host else ():
                if self.host and how not in str(error):
                    error.args = (f"{self.host.servers.name(shard)} {how}. So the run ended: {error}",)

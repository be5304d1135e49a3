"""Reads a run's last checkpoint, plans the run, and opens the replay and the loop that the plan asks for."""

import contextlib
import dataclasses
from typing import Any

from ...agents import Parts
from ...agents.addons.extra_experience import HINDSIGHT
from ...agents.building.plan import Plan, plan_run
from ...configs.run import RunConfig
from ...environments import EnvironmentSpec
from ...environments.opening import probe_spec
from ...environments.pure.opening import open_pure
from ...environments.pure.pool import PurePool
from ...learners import Learner
from ...learners.peers import ALONE
from ...replay import Table
from ...replay.device.table import DeviceTable
from ...runtime.errors import RoleLostError, TroupeError
from ...runtime.interrupts import Interrupts
from ...runtime.xla.compilation_cache import caching_compilations
from ...runtime.xla.process import prepare_jax
from ...runtime.xla.threads import leave_cores, use_one_thread
from ..distributed.services import ServerRestarter, Services
from ..loops.compiled.design import check_runs_fit, compiled_table, needs_the_host
from ..loops.compiled.loop import Compiled
from ..loops.compiled.sharing import with_shared_step
from ..loops.distributed import Distributed
from ..loops.environments import TrainingEnvironments
from ..loops.host_rounds import table_on_devices
from ..loops.loop import Loop
from ..loops.offline import Offline
from ..loops.single_process import SingleProcess
from ..storage.checkpoints import Checkpoint, newest_checkpoint
from ..storage.run_folder import CHECKPOINTS, RunFolder
from .callbacks import ASKED
from .changing import Changes
from .invocation import Invocation
from .observers import Observers


class Resources:
    """Holds what a run starts from and what it runs on. `closing` ends every process that is started here."""

    def __init__(
        self,
        folder: RunFolder,
        run: RunConfig,
        config: Any,
        interrupts: Interrupts,
        invocation: Invocation,
        observers: Observers,
        closing: contextlib.ExitStack,
    ) -> None:
        self._folder, self._invocation, self.interrupts, self.closing = folder, invocation, interrupts, closing
        is_local = run.devices == run.learners == 1 and not run.ray_address
        if invocation.owns_process and invocation.starts_actors and run.actors and is_local:
            leave_cores(run.actors)
        self._services = Services(folder, run, config, invocation, closing)  # learners must join before JAX computes
        prepare_jax(run.devices, run.deterministic)
        closing.enter_context(caching_compilations())

        self.checkpoint = checkpoint = newest_checkpoint(folder.checkpoints)
        self.saved = saved = checkpoint.read("training") if checkpoint else {}
        if checkpoint and run.replay is None and checkpoint.replay_back_end() not in (None, "memory"):
            run = dataclasses.replace(run, replay="reverb")
        steps = (saved["learner"]["counts"][0] if run.dataset else saved["counters"]["env_steps"]) if saved else 0
        self.changes = changes = Changes(folder, run, config, int(steps), invocation.resumed_by)
        if saved:
            observers.callbacks.restore(saved["callbacks"])
            changes.grant(saved["callbacks"].get(ASKED, {}), invocation.given)
        invocation.programs.vary([name for each in changes.all if each.by == "callback" for name in each.after])

        stored = EnvironmentSpec.from_json(checkpoint.read("policy")["spec"]) if checkpoint else None
        self._calls = observers.callbacks.calls
        self._environments = TrainingEnvironments(run, changes.config, stored, saved, self._calls, closing)
        plan = self._plan(run, changes.config, stored)
        if invocation.owns_process and run.devices == 1 and plan.has_small_updates:
            use_one_thread()
        plan = _with_its_loop(plan, checkpoint)
        self.plan = with_shared_step(plan, invocation.programs) if plan.is_compiled else plan
        self._host = self._services.start_host(run)  # its server loads while the run traces its step
        self._restarter: ServerRestarter | None = None

    def open_table(self, parts: Parts) -> Table:
        """Opens replay on the device, on Reverb or in the host's memory, with the checkpoint's items in it."""
        plan, folder, checkpoint = self.plan, self._folder, self.checkpoint
        table: Table
        if plan.is_compiled:
            table = compiled_table(plan)
            check_runs_fit(plan, table, self._invocation.runs_at_once)
        elif self._host:
            items_per_call = plan.step.items_per_call * plan.peers.count if plan.run.actor_processes else None
            table = plan.tables.on(self._host, items_per_call=items_per_call)
            self._restarter = ServerRestarter(self._host, table, plan.run, folder.handle / CHECKPOINTS, parts.fill)
        else:
            on_devices = not plan.data and table_on_devices(plan, checkpoint, self._environments.may_open_others)
            table = on_devices or parts.table()
        self.closing.enter_context(table)
        is_too_old = plan.run.actor_processes and table.pace.consumes  # by the time that actors are up
        is_cut_anew = plan.data and "discount" in self.changes.names()
        if checkpoint and not (is_too_old or is_cut_anew):
            checkpoint.path = folder.check() / CHECKPOINTS / checkpoint.path.name  # the folder may have been moved
            checkpoint.restore_replay(table, folder.manifest().get("id"))
            if "samples_per_insert" in self.changes.names(table.env_steps):  # the new ratio holds only for new items
                table.sampled = table.pace.samples_settled(table.inserted)
        return parts.fill(table)

    def start_loop(self, parts: Parts, learner: Learner, table: Table, env_steps: int) -> Loop:
        """Starts the loop that suits the plan, with the episodes that were under way at the checkpoint."""
        plan, interrupts, restarter, saved = self.plan, self.interrupts, self._restarter, self.saved.get("loop")
        if plan.is_compiled and isinstance(table, DeviceTable):
            shape = self.checkpoint.replay_shape() if self.checkpoint and self.changes.names() else None
            if shape and shape.inheriting() != table.store.shape.inheriting():  # a new ring lacks their first steps
                saved = None
            with parts.stopwatch.timing("compiling"):
                loop = Compiled(parts, learner, table, interrupts, self._invocation.programs, env_steps, saved)
            self.closing.callback(loop.close)
            for call in self._calls:
                loop.call_environments(call)
            return loop
        if plan.data:
            return Offline(learner, plan.data.validation, interrupts)
        if restarter and plan.run.actors:
            distributed = Distributed(parts, learner, restarter, self._services, interrupts, env_steps, self._calls)
            return self.closing.enter_context(distributed)
        with parts.stopwatch.timing("environment"):
            return SingleProcess(
                parts, learner, table, self._environments, interrupts, self.closing, env_steps, saved, restarter
            )

    def explain(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Puts the death of a server first in an error's message, since it says more than the call that failed."""
        if self._host and isinstance(error, TroupeError):
            with contextlib.suppress(RoleLostError):
                for shard, how in self._host.losses().items():
                    if how not in str(error):
                        error.args = (f"{self._host.servers.name(shard)} {how}. So the run ended: {error}",)

    def _plan(self, run: RunConfig, config: Any, stored: EnvironmentSpec | None) -> Plan:
        """Takes the spec from an environment that training needs anyway, so that no other has to be made."""
        first, programs, traced = self._environments.first, self._invocation.programs, None
        if first:
            traced = first.pool.env if isinstance(first.pool, PurePool) else None
        elif not (run.dataset or run.actors):
            key = (programs.key_of(run, config), stored and stored.to_json())
            traced = programs.get("environment", key, lambda: open_pure(run, stored))
        source = traced or first
        plan = plan_run(run, config, source.spec if source else None, stored, self._services.learner_group or ALONE)
        if first and first.is_simulator and run.demonstrations:  # checking them has played in it
            first.restart()
        if run.eval_env_args and run.evaluates:  # now, and not at the first evaluation
            try:
                probe_spec(run.for_evaluation(), plan.spec)
            except TroupeError as error:
                raise TroupeError(f"with eval_env_args, {error}") from None
        return dataclasses.replace(plan, traced_environment=traced, starts_anew=not self.checkpoint)


def _with_its_loop(plan: Plan, checkpoint: Checkpoint | None) -> Plan:
    """Decides whether the run is compiled, and refuses settings that its kind of loop cannot follow."""
    run = plan.run
    if plan.traced_environment or run.dataset:
        obstacle = needs_the_host(plan)
        if plan.traced_environment and checkpoint and checkpoint.has_items_in(HINDSIGHT):
            obstacle = obstacle or "the hindsight table that the host loop has saved"
        plan = dataclasses.replace(plan, is_compiled=not obstacle, why_not_compiled=obstacle)
    if plan.policy_lag and plan.is_compiled:
        raise TroupeError(f"policy_lag lets the host act beside the learner, but {run.env} is compiled. Leave it out.")
    if plan.policy_lag and run.actor_processes:
        raise TroupeError("policy_lag needs actors in the learner's process. Add --replay memory, or leave it out.")
    if plan.policy_lag and not run.overlap:
        raise TroupeError("policy_lag overlaps acting and learning, which --no-overlap forbids. Leave one out.")
    if not plan.is_compiled:
        plan.tables.check_fits(run.uses_reverb)
    return plan

"""Reads a run's last checkpoint, plans the run, and opens it."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from ...agents.addons.extra_experience import HINDSIGHT
from ...agents.building.plan import Plan, plan_run
from ...configs.run import RunConfig
from ...environments import EnvironmentSpec
from ...environments.opening import probe_spec
from ...environments.pure.opening import open_pure
from ...environments.pure.pool import PurePool
from ...learners.peers import ALONE, Peers
from ...runtime.errors import TroupeError
from ...runtime.interrupts import Interrupts
from ...runtime.xla.compilation_cache import caching_compilations
from ...runtime.xla.process import prepare_jax
from ...runtime.xla.threads import leave_cores, use_one_thread
from ..distributed.services import Services
from ..loops.compiled.design import needs_the_host
from ..loops.compiled.program_cache import ProgramCache
from ..loops.environments import TrainingEnvironments
from ..storage.checkpoints import Checkpoint, newest_checkpoint
from ..storage.run_folder import RunFolder
from .callbacks import ASKED
from .changing import Changes
from .invocation import Invocation
from .observers import Observers
from .resources import Resources
from .run import Run


@contextlib.contextmanager
def open_run(
    folder: RunFolder, run: RunConfig, config: Any, interrupts: Interrupts, invocation: Invocation, observers: Observers
) -> Iterator[Run]:
    """Yields the run at its last checkpoint, or at step 0. Leaving the block ends every process that it started."""
    is_one_device = run.devices == run.learners == 1
    if invocation.owns_process and invocation.starts_actors and run.actors and is_one_device and not run.ray_address:
        leave_cores(run.actors)
    with contextlib.ExitStack() as closing:
        services = Services(folder, run, config, invocation, closing)  # learners must join before JAX computes
        prepare_jax(run.devices, run.deterministic)
        closing.enter_context(caching_compilations())

        checkpoint = newest_checkpoint(folder.checkpoints)
        saved = checkpoint.read("training") if checkpoint else {}
        if checkpoint and run.replay is None and checkpoint.replay_back_end() not in (None, "memory"):
            run = dataclasses.replace(run, replay="reverb")
        steps = (saved["learner"]["counts"][0] if run.dataset else saved["counters"]["env_steps"]) if saved else 0
        changes = Changes(folder, run, config, int(steps), invocation.resumed_by)
        if saved:
            observers.callbacks.restore(saved["callbacks"])
            changes.grant(saved["callbacks"].get(ASKED, {}), invocation.given)
        invocation.programs.vary([name for each in changes.all if each.by == "callback" for name in each.after])

        stored = EnvironmentSpec.from_json(checkpoint.read("policy")["spec"]) if checkpoint else None
        environments = TrainingEnvironments(run, changes.config, stored, saved, observers.callbacks.calls, closing)
        peers = services.learner_group or ALONE
        plan = _plan(run, changes.config, stored, environments, peers, invocation.programs)
        if invocation.owns_process and run.devices == 1 and plan.has_small_updates:
            use_one_thread()
        plan = _with_its_loop(plan, checkpoint)
        resources = Resources(checkpoint, saved, changes, environments, services, interrupts, closing)
        yield Run(plan, folder, resources, observers, invocation)


def _plan(
    run: RunConfig,
    config: Any,
    stored: EnvironmentSpec | None,
    environments: TrainingEnvironments,
    peers: Peers,
    programs: ProgramCache,
) -> Plan:
    """Takes the spec from an environment that training needs anyway, so that no other has to be made."""
    first, traced = environments.first, None
    if first:
        traced = first.pool.env if isinstance(first.pool, PurePool) else None
    elif not (run.dataset or run.actors):
        key = (programs.key_of(run, config), stored and stored.to_json())
        traced = programs.get("environment", key, lambda: open_pure(run, stored))
    source = traced or first
    plan = plan_run(run, config, source.spec if source else None, stored, peers)
    if first and first.is_simulator and run.demonstrations:  # checking them has played in it
        first.restart()
    if run.eval_env_args and run.evaluates:  # now, and not at the first evaluation
        try:
            probe_spec(run.for_evaluation(), plan.spec)
        except TroupeError as error:
            raise TroupeError(f"with eval_env_args, {error}") from None
    return dataclasses.replace(plan, traced_environment=traced)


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

"""Put a run together from its config and last checkpoint, and carry it out."""

import contextlib
import dataclasses
import secrets
import time
from typing import Any

from ..agents.parts import Blueprint
from ..configs.run import RunConfig
from ..environments.opening import open_environment
from ..learners.devices import configure_jax, use_one_thread
from ..replay.datasets.loading import load_dataset
from ..replay.footprint import check_fits
from ..replay.tables import Queue, TableSpec
from ..runtime.errors import TroupeError
from ..runtime.seeds import Stream
from .interrupts import Interrupts
from .invocation import Invocation
from .loops.distributed import Distributed
from .loops.offline import Offline, OfflineData
from .loops.single_process import SingleProcess
from .progress import Progress
from .replay_service import ReplayService
from .storage.checkpoints import newest_checkpoint, set_aside_newer
from .storage.logs import Logs
from .storage.run_folder import Result, RunFolder
from .training import Loop, Training


def carry_out(folder: RunFolder, run: RunConfig, config: Any, interrupts: Interrupts, invocation: Invocation) -> Result:
    starts_actors = invocation.starts_actors
    configure_jax(run.devices, cores_taken=run.actors if starts_actors and not run.ray_address else 0)
    checkpoint = newest_checkpoint(folder.checkpoints)
    saved = checkpoint.read("training") if checkpoint else None
    saved_replay = saved and saved["replay"]
    if saved_replay and saved_replay["back_end"] != "memory" and run.replay is None:
        run = dataclasses.replace(run, replay="reverb")

    with contextlib.ExitStack() as closing:
        blueprint, data = _plan(run, config)
        if invocation.owns_process and blueprint.has_small_updates:
            use_one_thread()
        packer = blueprint.packer(data.training if data else None)
        sampling = data.sampling if data else blueprint.agent.table.sampling
        check_fits(TableSpec(blueprint.agent.table.items, sampling), packer, run.uses_reverb)

        tracing_began = time.monotonic()
        learner = blueprint.learner(packer)
        tracing_seconds = time.monotonic() - tracing_began
        run_id = folder.manifest().get("id") or secrets.token_hex(8)
        service = ReplayService(run, folder.path, run_id, closing)
        if not checkpoint:
            learner.initialize()
        if run.actors and isinstance(sampling, Queue):
            saved_replay = None  # too old by the time actors are up
        table = service.open(
            sampling, packer, learner.items_per_call, saved_replay, checkpoint.path if checkpoint else None
        )
        training = Training(blueprint, learner, table, folder, interrupts)
        if checkpoint and saved:
            training.restore(checkpoint, saved)
            if _is_over(training, folder):
                folder.write_summary(training.result())
                return training.result()
            set_aside_newer(checkpoint)

        folder.record_start(run_id)
        logs = closing.enter_context(contextlib.closing(Logs(folder, run.loggers, training.counters.logged_at)))
        loop: Loop
        if data:
            loop = Offline(training, data)
        elif run.actors:
            loop = closing.enter_context(Distributed(training, packer, service.server, starts_actors))
        else:
            loop = SingleProcess(training, saved, closing)
        del saved, saved_replay  # as large as replay itself
        folder.write_config(run, config)
        folder.summary_file.unlink(missing_ok=True)
        display = closing.enter_context(contextlib.closing(Progress(training.steps, run.steps, invocation.quiet)))
        verb = f"Resuming at step {training.steps:,}:" if checkpoint else "Training"
        display.say(f"{verb} {run.agent} on {run.dataset or run.env}, in {folder.path}")
        if run.actors:
            display.say("Starting the actors" if starts_actors else f"Waiting for `troupe actor --replay {run.replay}`")
        try:
            training.drive(loop, logs, display, tracing_seconds)
        except TroupeError:
            if service.server:
                service.server.check()  # its death says more than the failed call
            raise
        folder.write_summary(training.result())
        return training.result()


def _plan(run: RunConfig, config: Any) -> tuple[Blueprint, OfflineData | None]:
    spec = None
    if run.env:
        with contextlib.closing(open_environment(run, 1, (run.seed, Stream.ENVIRONMENT))) as probe:
            spec = probe.spec
    if run.dataset:
        dataset = load_dataset(run.dataset, spec, run.env)
        blueprint = Blueprint(run, config, dataset.spec)
        return blueprint, OfflineData.of(dataset, blueprint)
    assert spec
    return Blueprint(run, config, spec), None


def _is_over(training: Training, folder: RunFolder) -> bool:
    """Whether the run has ended and is not asked for more. If it is asked, it is made ready to go on."""
    counters, run = training.counters, training.run
    target_holds = counters.reached_target and run.target_return is not None
    target_holds = target_holds and (counters.best_eval_return or 0.0) >= (run.target_return or 0.0)
    if counters.finished and (training.steps >= run.steps or target_holds):
        return True
    counters.finished, counters.reached_target = False, target_holds
    return False

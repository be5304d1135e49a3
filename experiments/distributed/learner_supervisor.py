"""Start a run's learners as processes of their own, and start them again from the last checkpoint if one is lost.

`jax.distributed` takes over a process, and cannot be joined twice. So the caller's own process never joins it.
"""

import contextlib
import signal
import sys
import time
from typing import Any

from ...cluster.control import TICK_SECONDS
from ...cluster.jobs import Job, JobStatus, LocalJob
from ...cluster.ray_cluster import RayCluster, key_of
from ...cluster.ray_placement import RayJob
from ...cluster.supervisor import SECONDS_THAT_CLEAR_A_RECORD
from ...configs.run import RunConfig
from ...configs.settings import values_of
from ...configs.yaml_text import plain
from ...runtime.errors import RoleLostError, TroupeError, warn
from ...runtime.interrupts import Interrupted, Interrupts
from ...runtime.references import import_module, references_in
from ...runtime.xla.threads import for_one_of
from ..storage.run_folder import Result, RunFolder, saved_in
from .follower_process import LEARNER

_SECONDS_TO_SAVE = 3600


def supervise_learners(folder: RunFolder, run: RunConfig, config: Any, interrupts: Interrupts, quiet: bool) -> Result:
    values = plain(values_of(run, config))
    key = key_of(run)
    orders = {"config": values, "quiet": quiet, "key": key and key.pem}
    with contextlib.ExitStack() as closing:
        cluster = None
        if run.launcher == "ray":
            for reference in references_in(values):  # Ray ships what this process has imported
                import_module(reference.partition(":")[0])
            cluster = closing.enter_context(contextlib.closing(RayCluster(run, run.ray_address)))
            orders["ray_address"] = cluster.ray.get_runtime_context().gcs_address
        in_a_row = 0
        while True:
            began, path = time.monotonic(), folder.check()  # it may have been moved since the last start
            orders["folder"] = str(path.absolute() if cluster else path)
            try:
                with contextlib.closing(_Learners(folder, run, orders, cluster)) as learners:
                    learners.see_to_the_end(interrupts)
                break
            except RoleLostError as loss:
                in_a_row = 0 if time.monotonic() - began > SECONDS_THAT_CLEAR_A_RECORD else in_a_row
                if interrupts.received:
                    raise
                if in_a_row >= run.max_restarts:
                    raise TroupeError(f"after {in_a_row} restarts in a row (max_restarts), {loss}") from None
                in_a_row += 1
                has_saved = saved_in(folder.checkpoints)
                source = "the last checkpoint" if has_saved else "step 0, since there is no checkpoint yet"
                warn(f"{str(loss).splitlines()[0]} The learners start again from {source}.")
    result = folder.read_summary()
    assert result
    return result


class _Learners:
    """One start of them all."""

    def __init__(self, folder: RunFolder, run: RunConfig, orders: dict[str, Any], cluster: RayCluster | None) -> None:
        self._folder, self._run, self._orders, self._cluster = folder, run, orders, cluster
        self._jobs: list[Job] = []
        self._said = [""] * run.learners

    def see_to_the_end(self, interrupts: Interrupts) -> None:
        self._start(0, coordinator=None)
        deadline = float("inf")
        with interrupts.deferred(), interrupts.patient():
            while not (status := self._hear(0)).end:
                if len(self._jobs) < self._run.learners and "coordinator" in status.notes:
                    self._start(len(self._jobs), status.notes["coordinator"])
                if deadline == float("inf") and (interrupts.received or self._has_lost_a_follower(status)):
                    deadline = time.monotonic() + _SECONDS_TO_SAVE
                    if interrupts.received:
                        self._jobs[0].terminate()
                if time.monotonic() > deadline:
                    raise RoleLostError(f"learner 0 did not stop within {_SECONDS_TO_SAVE} s.")
                time.sleep(TICK_SECONDS)
        _raise_unless_finished(status, interrupts)

    def close(self) -> None:
        for job in self._jobs:
            job.close()

    def _start(self, index: int, coordinator: str | None) -> None:
        run, orders = self._run, self._orders | {"index": index}
        if self._cluster is None:
            orders["coordinator"] = coordinator or "127.0.0.1:0"
            share = for_one_of(run.learners, splits_batches=True)
            self._jobs.append(LocalJob(LEARNER, orders, share, is_captured=index > 0))
            return
        job = RayJob(self._cluster, f"learner {index}", stays_here=not index and "learner" not in run.ray_resources)
        self._jobs.append(job)
        orders["coordinator"] = coordinator or f"{job.host}:0"
        job.start(LEARNER, orders, must_see=None if index else self._folder.config_file.absolute())

    def _hear(self, index: int) -> JobStatus:
        """A follower's output is shown only if the leader cannot say what became of it."""
        status = self._jobs[index].status()
        if index:
            self._said[index] = (self._said[index] + status.output)[-4000:]
        else:
            print(status.output, end="", file=sys.stderr, flush=True)
        return status

    def _has_lost_a_follower(self, leaders: JobStatus) -> bool:
        ended = [(index, status) for index in range(1, len(self._jobs)) if (status := self._hear(index)).end]
        for index, status in ended:
            if status.notes.get("leader_is_silent"):
                raise RoleLostError(status.notes["lost_leader"])
            if not leaders.notes.get("has_joined"):
                cause = status.notes.get("error") or f"it {status.end}."
                raise TroupeError(f"learner {index} could not start: {cause}\n{self._said[index]}".rstrip())
        return bool(ended)


def _raise_unless_finished(status: JobStatus, interrupts: Interrupts) -> None:
    notes = status.notes
    if "stopped" in notes:
        raise Interrupted(interrupts.received or signal.SIGTERM, notes["stopped"])
    if "error" in notes:
        raise (RoleLostError if notes["is_loss"] else TroupeError)(notes["error"])
    if not notes.get("has_finished"):
        raise RoleLostError(f"learner 0 {status.end}.")

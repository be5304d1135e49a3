"""Trains a sweep's runs as Ray tasks. One whose worker is lost goes on elsewhere, from its last checkpoint."""

import collections
import dataclasses
import math
import os
import sys
import tempfile
import time
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from ...cluster.ray_connection import connect
from ...configs.layers import Layer
from ...configs.run import RunConfig
from ...configs.settings import settings_of
from ...runtime.errors import FolderBusyError, SweepError, TroupeError, warn
from ...runtime.processes import describe_exit, end_child, start_reaper
from ...runtime.xla.process import CPU_ONLY
from ...runtime.xla.threads import for_one_of, usable_cores
from ..storage.run_folder import SWEEP
from .job_process import SECONDS_TO_SAVE, JobProcess, portable
from .jobs import Job, Outcome

_RAY_FIELDS = ("launcher", "ray_address", "ray_resources")
_SECONDS_TO_BE_PLACED = 1200  # an autoscaler may have to start a node first
_SECONDS_FOR_A_LOCK = 120  # a shared file system takes a while to free that of a lost host


class RayRequest(NamedTuple):
    address: str | None
    needs: dict[str, float]  # the resources of each run


def without_ray(agent: str, layers: Sequence[Layer]) -> tuple[Sequence[Layer], RayRequest | None]:
    """Take Ray's settings out of the layers if they are the sweep's, as they are where runs have no actors."""
    given, others = dict[str, Any](), []
    for layer in layers:
        fields = {key: key.partition(".")[0].replace("-", "_") for key in layer.values}
        own = {key: layer.values[key] for key in fields if fields[key] in (*_RAY_FIELDS, "actors")}
        rest = {key: layer.values[key] for key in fields if fields[key] not in _RAY_FIELDS}
        given |= dataclasses.replace(layer, values=own).convert(settings_of(RunConfig), agent)
        others.append(dataclasses.replace(layer, values=rest))
    if given.get("launcher") != "ray" or given.get("actors"):
        return layers, None
    if roles := (resources := given.get("ray_resources", {})).keys() - {"trial"}:
        raise TroupeError(f"ray_resources has {min(roles)}, but without actors a sweep has one role: trial.")
    return others, RayRequest(given.get("ray_address"), {"CPU": 1.0} | resources.get("trial", {}))


class OnRay:
    """A runner with up to `most` tasks at once, or as many as the cluster has room for as it grows and shrinks."""

    shows_progress, manner = False, "on Ray"

    def __init__(self, request: RayRequest, most: int | None, searched: Collection[str], max_restarts: int) -> None:
        self._needs, self._most, self._searched, self._max_restarts = request.needs, most, list(searched), max_restarts
        self._ray, self._owns_connection = connect(request.address, request.needs["CPU"] * (most or 1))
        self._reaper = start_reaper() if self._owns_connection and request.address is None else None
        others = dict(request.needs)
        cpus, gpus, memory = others.pop("CPU"), others.pop("GPU", 0), others.pop("memory", None)
        task = self._ray.remote(_train)
        self._task = task.options(num_cpus=cpus, num_gpus=gpus, memory=memory, resources=others, max_retries=0)
        self._busy: dict[Any, Job] = {}  # by Ray's reference to the result
        self._losses = collections.Counter[str]()  # in a row, by run
        if request.address is None and not self._capacity():
            self.close()
            raise TroupeError(f"Ray has no room for a run that needs {request.needs}. See ray_resources.")

    @property
    def room(self) -> int:
        return max((self._most or self._capacity() or 1) - len(self._busy), 0)

    def advance(self, waiting: list[Job]) -> list[tuple[Job, Outcome]]:
        deadline = time.monotonic() + _SECONDS_TO_BE_PLACED
        while waiting or self._busy:
            while waiting and self.room:
                job = waiting.pop(0)
                sent = portable(job)._replace(root=job.root.absolute())
                self._busy[self._task.remote(sent, self._searched, self._needs)] = job
            for call in self._ray.wait(list(self._busy), timeout=1)[0]:
                job = self._busy.pop(call)
                try:
                    outcome, printed = self._ray.get(call)
                except self._ray.exceptions.RayTaskError:
                    raise
                except self._ray.exceptions.RayError:
                    outcome, printed = "has lost its Ray worker", ""
                print(printed, end="", file=sys.stderr, flush=True)
                if not isinstance(outcome, str):
                    del self._losses[job.place]
                    return [(job, outcome)]
                self._count_loss(job, outcome)
                waiting.insert(0, job)
            if self._capacity():
                deadline = time.monotonic() + _SECONDS_TO_BE_PLACED
            elif time.monotonic() > deadline:
                raise TroupeError(f"for {_SECONDS_TO_BE_PLACED} s, no Ray node has had the {self._needs} of one run.")
        return []

    def close(self) -> None:
        """Let the runs that are under way save, unless another Ctrl-C comes."""
        try:
            for call in self._busy:
                self._ray.cancel(call)
            if self._busy:
                self._ray.wait(list(self._busy), num_returns=len(self._busy), timeout=SECONDS_TO_SAVE)
        finally:
            if self._owns_connection:
                self._ray.shutdown()
            if self._reaper:
                end_child(self._reaper)

    def _capacity(self) -> int:
        """Return how many runs the living nodes can hold at once."""
        nodes = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
        needs = {name: amount for name, amount in self._needs.items() if amount}
        return sum(min((int(node.get(name, 0) / needs[name]) for name in needs), default=1) for node in nodes)

    def _count_loss(self, job: Job, cause: str) -> None:
        self._losses[job.place] += 1
        if self._losses[job.place] > self._max_restarts:
            raise TroupeError(
                f"after {self._max_restarts} restarts in a row (max_restarts), {job.folder} {cause}. "
                "The same command goes on from the runs' checkpoints."
            )
        warn(f"{job.folder} {cause}, and goes on from its last checkpoint.")


class _WorkerProcess(JobProcess):
    """The process in which a Ray worker trains. It is kept for the worker's next task, and dies with the worker."""

    current: "_WorkerProcess | None" = None

    def __init__(self, searched: list[str], variables: dict[str, str]) -> None:
        self.made_for = searched, variables
        self.output = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        super().__init__(searched, variables, self.output)

    def train(self, job: Job) -> Outcome | int:
        self.send(job)
        try:
            while not self.connection.poll(0.2):  # Ray's cancelling interrupts no call that blocks
                pass
        except KeyboardInterrupt:
            self.child.terminate()
            self.connection.poll(SECONDS_TO_SAVE)
            self.close()
            raise
        return self.receive()


def _train(job: Job, searched: list[str], needs: dict[str, float]) -> tuple[Outcome | str, str]:
    """Train in a Ray worker. Return the outcome, or else how the process was lost; and what it has printed."""
    if not (job.root / SWEEP).exists():
        return SweepError(
            f"Ray has placed a run on a node that does not have {job.root}. Put --out on a file system that the nodes "
            "share, under the same path."
        ), ""
    # Ray gives each task its accelerators through these variables, which a process reads only when it starts.
    variables = {name: value for name, value in os.environ.items() if "_VISIBLE_" in name}
    variables |= for_one_of(max(usable_cores() // max(math.ceil(needs["CPU"]), 1), 1), splits_batches=False)
    variables |= {} if needs.get("GPU") or needs.get("TPU") else CPU_ONLY
    if (process := _WorkerProcess.current) and process.made_for != (searched, variables):
        process.close()
    if not process or process.child.poll() is not None:
        process = _WorkerProcess.current = _WorkerProcess(searched, variables)
    deadline = time.monotonic() + _SECONDS_FOR_A_LOCK
    while isinstance(outcome := process.train(job), FolderBusyError) and time.monotonic() < deadline:
        time.sleep(1)
    process.output.seek(0)
    printed = process.output.read()
    process.output.truncate(0)
    if isinstance(outcome, int) and outcome > 0:  # the process could not even start its job, which would happen again
        return SweepError(f"a run's process {describe_exit(outcome)}."), printed
    return describe_exit(outcome) if isinstance(outcome, int) else outcome, printed

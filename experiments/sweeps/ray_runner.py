"""A sweep's runs as Ray tasks. One whose worker is lost goes on elsewhere, from its last checkpoint."""

import collections
import dataclasses
import math
import os
import sys
import tempfile
import time
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...cluster.ray_connection import connect
from ...configs.catalog import config_type
from ...configs.layers import Layer, all_settings
from ...runtime.errors import FolderBusyError, SweepError, TroupeError, warn
from ...runtime.processes import describe_exit, end_child, start_reaper
from ...runtime.xla.process import CPU_ONLY
from ...runtime.xla.threads import for_one_of, usable_cores
from ..storage.run_folder import SWEEP
from .job_process import SECONDS_TO_SAVE, JobProcess, as_message, as_outcome
from .jobs import Job, Outcome

_RAY_FIELDS = ("launcher", "ray_address", "ray_resources")
_SECONDS_TO_BE_PLACED = 1200  # an autoscaler may have to start a node first
_SECONDS_FOR_A_LOCK = 120  # a shared file system takes a while to free that of a lost host


class RayOrder(NamedTuple):
    address: str | None
    needs: dict[str, float]  # of each run


def without_ray(agent: str, layers: Sequence[Layer]) -> tuple[Sequence[Layer], RayOrder | None]:
    """Where runs have no actors for Ray to start, its settings are the sweep's and not theirs."""
    known = all_settings(config_type(agent))
    given = {name: value for layer in layers for name, value in layer.convert(known, agent).items()}
    if given.get("launcher") != "ray" or given.get("actors"):
        return layers, None
    if other := given.get("ray_resources", {}).keys() - {"trial"}:
        raise TroupeError(f"ray_resources has {min(other)}, but without actors a sweep has one role: trial.")

    def kept(layer: Layer) -> dict[str, Any]:
        return {key: each for key, each in layer.values.items() if not key.replace("-", "_").startswith(_RAY_FIELDS)}

    order = RayOrder(given.get("ray_address"), {"CPU": 1.0} | given.get("ray_resources", {}).get("trial", {}))
    return [dataclasses.replace(layer, values=kept(layer)) for layer in layers], order


class OnRay:
    shows_progress, manner = False, "on Ray"

    def __init__(self, order: RayOrder, most: int | None, searched: Collection[str], max_restarts: int) -> None:
        self._needs, self._most, self._searched, self._max_restarts = order.needs, most, tuple(searched), max_restarts
        self._ray, self._owns_connection = connect(order.address, order.needs["CPU"] * (most or 1))
        self._reaper = start_reaper() if self._owns_connection and order.address is None else None
        own = dict(order.needs)
        self._task = self._ray.remote(_carry_out).options(
            num_cpus=own.pop("CPU"),
            num_gpus=own.pop("GPU", 0),
            memory=own.pop("memory", None),
            resources=own,
            max_retries=0,
        )
        self._busy: dict[Any, Job] = {}  # by Ray's reference to the result
        self._losses = collections.Counter[str]()  # in a row, by run
        if order.address is None and not self._fitting():
            self.close()
            raise TroupeError(f"Ray has no room for a run that needs {order.needs}. See ray_resources.")

    @property
    def room(self) -> int:
        """It follows the cluster as that grows and shrinks."""
        return max((self._most or self._fitting() or 1) - len(self._busy), 0)

    def advance(self, waiting: list[Job]) -> list[tuple[Job, Outcome]]:
        had_room_at = time.monotonic()
        while True:
            while waiting and self.room:
                job = waiting.pop(0)
                root = job.root.absolute()
                try:
                    message = as_message(job._replace(root=root))
                except TroupeError as error:  # a searched value that is refused
                    return [(job, error)]
                self._busy[self._task.remote(message, root, self._searched, self._needs)] = job
            if not self._busy:
                return []
            for call in self._ray.wait(list(self._busy), timeout=1)[0]:
                job = self._busy.pop(call)
                if (answer := self._answer(call, job)) is not None:
                    return [(job, as_outcome(answer))]
                waiting.insert(0, job)
            had_room_at = time.monotonic() if self._fitting() else had_room_at
            if time.monotonic() - had_room_at > _SECONDS_TO_BE_PLACED:
                raise TroupeError(
                    f"for {_SECONDS_TO_BE_PLACED} s, no node of Ray has had the {self._needs} of one run."
                )

    def close(self) -> None:
        """Runs that are under way save first, unless another Ctrl-C comes."""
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

    def _fitting(self) -> int:
        nodes = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
        needs = {name: amount for name, amount in self._needs.items() if amount}
        return sum(min((int(node.get(name, 0) / needs[name]) for name in needs), default=1) for node in nodes)

    def _answer(self, call: Any, job: Job) -> bytes | None:
        """None if the job must start again."""
        try:
            answer, end, said = self._ray.get(call)
        except self._ray.exceptions.RayTaskError as error:
            if not isinstance(error.cause, TroupeError):
                raise
            raise SweepError(str(error.cause)) from None
        except self._ray.exceptions.RayError:
            answer, end, said = None, "has lost its Ray worker", ""
        print(said, end="", file=sys.stderr, flush=True)
        self._losses[job.place] = 0 if answer else self._losses[job.place] + 1
        if self._losses[job.place] > self._max_restarts:
            raise TroupeError(
                f"after {self._max_restarts} restarts in a row (max_restarts), {job.folder} {end}. "
                "The same command goes on from the runs' checkpoints."
            )
        if not answer:
            warn(f"{job.folder} {end}, and goes on from its last checkpoint.")
        return answer


class _Worker:
    """A Ray worker's process for jobs, which dies with it."""

    current: "_Worker | None" = None

    def __init__(self, searched: tuple[str, ...], needs: dict[str, float]) -> None:
        share = for_one_of(max(usable_cores() // max(math.ceil(needs["CPU"]), 1), 1), splits_batches=False)
        self.said = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        self.process = JobProcess(
            searched, share | ({} if needs.get("GPU") or needs.get("TPU") else CPU_ONLY), self.said
        )
        self.made_for = searched, needs, _assigned_devices()

    def ask(self, message: bytes) -> bytes | None:
        self.process.send(message)
        try:
            while not self.process.connection.poll(0.2):  # Ray's cancelling interrupts no call that blocks
                pass
        except KeyboardInterrupt:
            self.process.child.terminate()
            self.process.connection.poll(SECONDS_TO_SAVE)
            self.process.close()
            raise
        return self.process.receive()

    def take_output(self) -> str:
        self.said.seek(0)
        text = self.said.read()
        self.said.truncate(0)
        return text


def _assigned_devices() -> dict[str, str]:
    """The variables with which Ray gives each task its accelerators. A process reads them only when it starts."""
    return {name: value for name, value in os.environ.items() if "_VISIBLE_" in name}


def _carry_out(
    message: bytes, root: Path, searched: tuple[str, ...], needs: dict[str, float]
) -> tuple[bytes | None, str, str]:
    """In a Ray worker. Return the answer, or else how the process ended; and what it printed."""
    if not (root / SWEEP).exists():
        raise TroupeError(
            f"Ray has placed a run on a node that does not have {root}. Put --out on a file system that the nodes "
            "share, under the same path."
        )
    worker = _Worker.current
    if worker and worker.made_for != (searched, needs, _assigned_devices()):
        worker.process.close()
    if not worker or worker.process.child.poll() is not None:
        worker = _Worker.current = _Worker(searched, needs)
    deadline = time.monotonic() + _SECONDS_FOR_A_LOCK
    while (answer := worker.ask(message)) and isinstance(as_outcome(answer), FolderBusyError):
        if time.monotonic() > deadline:
            break
        time.sleep(1)
    code = worker.process.child.returncode
    if not answer and code > 0:  # it could not even start its job, which would happen again
        raise TroupeError(f"{worker.take_output()}a run's process {describe_exit(code)}.")
    return answer, "" if answer else describe_exit(code), worker.take_output()

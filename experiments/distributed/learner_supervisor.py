"""Starts a run's learners as processes of their own, and restarts all from the last checkpoint if one is lost.

`jax.distributed` takes over a process, and cannot be joined twice. So the caller's own process never joins it.
"""

import contextlib
import math
import signal
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, cast

from ...cluster.jobs import Job, Restarts
from ...cluster.learner_rank import LearnerRank
from ...cluster.ray_cluster import RayCluster, key_of
from ...configs.run import RunConfig
from ...configs.settings import values_of
from ...configs.yaml_text import plain
from ...replay.reverb.messages import TICK_SECONDS
from ...runtime.errors import RoleLostError, TroupeError, warn
from ...runtime.interrupts import Interrupted, Interrupts
from ...runtime.keys import Key
from ...runtime.references import import_module, references_in
from ...runtime.xla.threads import for_one_of
from ..storage.run_folder import Result, RunFolder, saved_in
from ..training.invocation import Invocation

_LEARNER = f"{__package__}.learner_process"
_SECONDS_TO_SAVE = 3600


def supervise_learners(
    folder: RunFolder, run: RunConfig, config: Any, interrupts: Interrupts, invocation: Invocation
) -> Result:
    orders = _orders(run, config, key_of(run), quiet=invocation.quiet, plays_at_random=invocation.plays_at_random)
    cluster = None

    def start(index: int, coordinator: str | None) -> Job:
        path = folder.check()  # it may have been moved since the last start
        own = orders | {"index": index, "folder": str(path.absolute() if cluster else path)}
        variables, captures = ({}, True) if cluster else (for_one_of(run.learners, splits_batches=True), index > 0)

        def make(host: str) -> Job:
            return Job(_LEARNER, str(index), own | {"coordinator": coordinator or f"{host}:0"}, variables, captures)

        if cluster is None:
            return make("127.0.0.1")
        must_see, stays = None if index else folder.config_file.absolute(), "learner" not in run.ray_resources
        return cluster.place("learner", f"learner {index}", make, must_see, here=stays and index == 0)

    with contextlib.ExitStack() as closing:
        if run.launcher == "ray":
            for reference in references_in(orders["config"]):  # Ray ships what this process has imported
                import_module(reference.partition(":")[0])
            cluster = closing.enter_context(contextlib.closing(RayCluster(run, run.ray_address)))
            orders["ray_address"] = cluster.ray.get_runtime_context().gcs_address
        restarts = Restarts(run.max_restarts)
        while True:
            began = time.monotonic()
            try:
                _run_learners(start, range(run.learners), interrupts)
                return cast(Result, folder.read_summary())
            except RoleLostError as loss:
                if interrupts.received:
                    raise
                restarts.count(time.monotonic() - began, "a learner was lost", f": {loss}")
                has_saved = saved_in(folder.checkpoints)
                source = "the last checkpoint" if has_saved else "step 0, since there is no checkpoint yet"
                warn(f"{str(loss).splitlines()[0]} The learners start again from {source}.")


def follow_by_hand(run: RunConfig, config: Any, rank: LearnerRank) -> str:
    """Runs `troupe learner --index N` for N above 0. The learner is a child, since JAX may abort it and say nothing."""
    orders = _orders(run, config, Key.read(run.key), index=rank.index, coordinator=rank.coordinator)
    with Interrupts() as interrupts:
        return _run_learners(lambda *_: Job(_LEARNER, str(rank.index), orders, {}), [rank.index], interrupts)


def _orders(run: RunConfig, config: Any, key: Key | None, **more: Any) -> dict[str, Any]:
    return {"config": plain(values_of(run, config)), "key": key and key.pem, **more}


def _run_learners(start: Callable[[int, str | None], Job], indices: Sequence[int], interrupts: Interrupts) -> str:
    """Starts the first of these learners, and the rest once it listens for them. Returns its summary when it ends."""
    with contextlib.ExitStack() as closing:
        first, followers = closing.enter_context(contextlib.closing(start(indices[0], None))), list[Job]()
        death, notes, deadline = first.death(), first.notes(), math.inf  # Ctrl-C works while Ray places it
        with interrupts.deferred(), interrupts.patient():
            while not death:
                for index in indices[1 + len(followers) :] if "coordinator" in notes else ():
                    followers.append(closing.enter_context(contextlib.closing(start(index, notes["coordinator"]))))
                if deadline == math.inf and (interrupts.received or _has_lost_one(followers, notes)):
                    deadline = time.monotonic() + _SECONDS_TO_SAVE
                    if interrupts.received:
                        first.terminate()
                if time.monotonic() > deadline:
                    raise RoleLostError(f"learner {indices[0]} did not stop within {_SECONDS_TO_SAVE} s.")
                time.sleep(TICK_SECONDS)
                death, notes = first.death(), first.notes()
                print(first.output(), end="", file=sys.stderr, flush=True)
    hint = ", as JAX does to a follower once learner 0 has died" if indices[0] and "SIGABRT" in death else ""
    end, message = notes.get("end"), notes.get("message", f"learner {indices[0]} {death}{hint}.")
    if end == "stopped":
        raise Interrupted(interrupts.received or signal.SIGTERM, message)
    if end != "finished":
        raise (TroupeError if end == "failed" else RoleLostError)(message)
    return message


def _has_lost_one(followers: list[Job], leaders_notes: dict[str, Any]) -> bool:
    """Returns whether a follower has ended, after which the leader saves and ends. Raises if the leader will not."""
    for index, job in enumerate(followers, start=1):
        try:
            if not (death := job.death()):
                continue
            notes, output = job.notes(), job.output()
        except RoleLostError:
            death, notes, output = "has lost its Ray worker", {}, ""
        if notes.get("end") == "silent":
            raise RoleLostError(notes["message"])
        if not leaders_notes.get("has_joined"):
            cause = notes.get("message") or f"it {death}."
            raise TroupeError(f"learner {index} could not start: {cause}\n{output[-4000:]}".rstrip())
        return True
    return False

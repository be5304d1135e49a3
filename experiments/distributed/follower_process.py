"""`troupe learner --index N`, for N above 0. JAX may abort a follower whose leader has died, and say nothing.

So the follower is a child of the command, which outlives it and names the cause.
"""

import contextlib
import signal
import time
from typing import Any

from ...cluster.jobs import LocalJob
from ...cluster.learner_rank import LearnerRank
from ...configs.run import RunConfig
from ...configs.settings import values_of
from ...configs.yaml_text import plain
from ...runtime.errors import TroupeError
from ...runtime.interrupts import Interrupted, Interrupts
from ...runtime.keys import Key

LEARNER = f"{__package__}.learner_process"
_SECONDS_BETWEEN_LOOKS = 0.1


def follow_by_hand(run: RunConfig, config: Any, rank: LearnerRank) -> str:
    key = Key.read(run.key)
    orders = {"config": plain(values_of(run, config)), "key": key and key.pem}
    orders |= {"index": rank.index, "coordinator": rank.coordinator}
    job = LocalJob(LEARNER, orders, {}, is_captured=False)
    with contextlib.closing(job), Interrupts() as interrupts, interrupts.deferred(), interrupts.patient():
        while not (status := job.status()).end:
            if interrupts.received:
                job.terminate()
            time.sleep(_SECONDS_BETWEEN_LOOKS)
    if cause := status.notes.get("lost_leader") or status.notes.get("error"):
        raise TroupeError(cause)
    if "stopped" in status.notes:
        raise Interrupted(interrupts.received or signal.SIGTERM)
    if "SIGABRT" in status.end:
        raise TroupeError("JAX has ended this learner, which it does once learner 0 has died.")
    if "summary" not in status.notes:
        raise TroupeError(f"this learner's process {status.end}.")
    return status.notes["summary"]

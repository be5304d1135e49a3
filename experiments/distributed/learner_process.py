"""The process of one of several learners. Its parent shows its errors, and holds the run folder's lock."""

import os
import sys
from collections.abc import Callable
from typing import Any

from ...cluster.jobs import take_orders
from ...cluster.learner_rank import LearnerRank
from ...configs.layers import load_config
from ...runtime.errors import RoleLostError, TroupeError
from ...runtime.interrupts import Interrupted, Interrupts
from ...runtime.keys import Key
from ...runtime.users_code import describe
from ...runtime.xla.process import claim_process
from ..storage.run_folder import RunFolder
from ..training.invocation import Invocation
from ..training.launch import Launch


def learn(orders: dict[str, Any], tell: Callable[..., None]) -> str | None:
    rank = LearnerRank(orders["index"], orders["coordinator"], tell)
    key = orders["key"] and Key.from_pem(orders["key"])
    if rank.index:
        from ...cluster.followers import follow  # loads JAX, so a signal must be handled by now

        return follow(*load_config(orders["config"], "the run's config"), rank, key)
    invocation = Invocation(
        orders["quiet"],
        owns_process=True,
        plays_at_random=orders["plays_at_random"],
        rank=rank,
        key=key,
        ray_address=orders.get("ray_address"),
    )
    with (folder := RunFolder(orders["folder"])).followed():  # first, since it may be moved while JAX loads
        run, config = load_config(orders["config"], "the run's config")
        with Interrupts() as interrupts, Launch(folder, run, config, interrupts, invocation) as launch:
            launch.advance()
    return None


if __name__ == "__main__":
    claim_process()
    orders, tell = take_orders()
    try:
        with Interrupts():
            tell(end="finished", message=learn(orders, tell))
    except Interrupted as interrupt:
        tell(end="stopped", message=str(interrupt))
    except TroupeError as error:
        tell(end="lost" if isinstance(error, RoleLostError) else "failed", message=str(error))
    except Exception as error:
        tell(end="failed", message=f"learner {orders['index']} failed: {describe(error)}")
    sys.stdout.flush()
    os._exit(0)  # JAX would wait here for learners that may have gone

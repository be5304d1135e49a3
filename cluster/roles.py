"""The actor and the evaluator as processes. Every launcher starts them through `play_role`."""

import contextlib
import os
import secrets
import sys
import traceback
from collections.abc import Sequence

from ..runtime.errors import TroupeError
from ..runtime.references import allow_only

EVALUATOR = "evaluator"
# One thread each, and no accelerator: roles share cores with each other, and the learner owns the device.
ROLE_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "PJRT_NPROC": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
}
_SECONDS_TO_FIND_THE_RUN = 60


def play_role(address: str, slot: str, wait: float = _SECONDS_TO_FIND_THE_RUN) -> str:
    """Act, or evaluate, until the run ends. `slot` is an actor's index, or `EVALUATOR`."""
    from .link import Link

    with contextlib.closing(Link(address, slot, wait)) as link:
        try:
            from .remote_work import act, evaluate  # loads JAX, once the run knows of this process

            evaluate(link) if slot == EVALUATOR else act(link, int(slot))
        except Exception as error:
            link.tell(error=str(error) if isinstance(error, TroupeError) else traceback.format_exc().rstrip())
            raise
        if link.failure:
            raise link.failure
        return f"The run has {link.status['state']}. This actor took {link.env_steps:,} steps."


def act_by_hand(address: str, allowed: Sequence[str], index: int | None, wait: float) -> str:
    os.environ.update(ROLE_ENVIRONMENT | {key: os.environ[key] for key in ROLE_ENVIRONMENT.keys() & os.environ.keys()})
    allow_only(allowed)
    print(f"Joining the run at {address}", file=sys.stderr, flush=True)
    return play_role(address, str(secrets.randbelow(10**6) if index is None else index), wait)


def play_supervised(address: str, slot: str) -> None:
    """For a launcher: the learner shows the error, and the exit code asks for a restart."""
    from ..cli.main import quieten_libraries

    quieten_libraries()
    try:
        play_role(address, slot)
    except Exception:
        os._exit(1)


if __name__ == "__main__":
    play_supervised(*sys.argv[1:])

"""The actor and the evaluator as processes. Every launcher starts them through `play_role`."""

import contextlib
import os
import secrets
import sys
import traceback
from collections.abc import Sequence

from ..runtime.errors import RunLostError, TroupeError
from ..runtime.interrupts import Interrupted, Interrupts
from ..runtime.noise import quieten_libraries
from ..runtime.references import allow_only
from ..runtime.xla import ROLE_ENVIRONMENT, claim_process, leave_accelerators_free

_SECONDS_TO_FIND_THE_RUN = 60


def play_role(address: str, slot: str, wait: float = _SECONDS_TO_FIND_THE_RUN) -> str:
    """Act, or evaluate, until the run ends or a signal comes. `slot` is an actor's index, or `EVALUATOR`."""
    from .link import Link  # loads JAX, which reads this role's variables as it does

    claim_process()
    with Interrupts() as interrupts, contextlib.closing(Link(address, slot, wait, interrupts)) as link:
        try:
            from .remote_work import work  # slow to load, so only once the run knows of this process

            with interrupts.deferred():
                work(link, slot)
        except Interrupted as interrupt:
            if interrupt.is_urgent:
                raise
        except Exception as error:
            link.tell(error=str(error) if isinstance(error, TroupeError) else traceback.format_exc().rstrip())
            raise
        if link.failure:
            raise link.failure
        if link.status["state"] == "running":
            raise Interrupted(interrupts.received or 0, f"this actor took {link.env_steps:,} steps.")
        return f"The run has {link.status['state']}. This actor took {link.env_steps:,} steps."


def act_by_hand(address: str, allowed: Sequence[str], index: int | None, wait: float) -> str:
    os.environ.update(ROLE_ENVIRONMENT | {key: os.environ[key] for key in ROLE_ENVIRONMENT.keys() & os.environ.keys()})
    leave_accelerators_free()
    allow_only(allowed)
    print(f"Joining the run at {address}", file=sys.stderr, flush=True)
    return play_role(address, str(secrets.randbelow(10**6) if index is None else index), wait)


def play_supervised(address: str, slot: str) -> None:
    """For a launcher: the learner shows the error, and the exit code asks for a restart."""
    quieten_libraries()
    try:
        play_role(address, slot)
    except RunLostError:
        return
    except (Exception, Interrupted):
        os._exit(1)


if __name__ == "__main__":
    play_supervised(*sys.argv[1:])
    sys.stdout.flush()
    os._exit(0)  # the learner waits for this, and JAX is slow to unload

"""The entry points of an actor's or the evaluator's process, whether the run, Ray or the user starts it."""

import contextlib
import os
import secrets
import sys
from collections.abc import Sequence

from ..runtime.errors import RunLostError, TroupeError
from ..runtime.interrupts import Interrupted, Interrupts
from ..runtime.keys import Key
from ..runtime.references import allow_only
from ..runtime.users_code import describe
from ..runtime.xla.process import claim_process, leave_accelerators_free, prepare_jax, role_environment
from .jobs import take_orders

_SECONDS_TO_FIND_THE_RUN = 60


def play_role(addresses: Sequence[str], slot: str, key: Key | None, wait: float) -> str:
    """Acts, or evaluates, until the run ends or a signal comes. `slot` is an actor's index, or `EVALUATOR`."""
    from .run_connection import RunConnection  # loads JAX, which reads this role's variables as it does

    claim_process()
    with (
        Interrupts() as interrupts,
        contextlib.closing(RunConnection(addresses, key, slot, wait, interrupts)) as connection,
    ):
        try:
            from .remote_work import work  # slow to load, so only once the run knows of this process

            with interrupts.deferred():
                work(connection, slot)
        except Interrupted as interrupt:
            if interrupt.is_urgent:
                raise
        except Exception as error:
            connection.tell(error=describe(error))
            raise
        if connection.failure:
            raise connection.failure
        if connection.status["state"] == "running":
            raise Interrupted(interrupts.received or 0, f"this actor took {connection.env_steps:,} steps.")
        return f"The run has {connection.status['state']}. This actor took {connection.env_steps:,} steps."


def act_by_hand(
    addresses: Sequence[str],
    key_file: str | None,
    allowed: Sequence[str],
    index: int | None,
    wait: float,
    accelerator: bool,
) -> str:
    """Runs `troupe actor`."""
    os.environ.update(role_environment(accelerator) | os.environ)
    _require_accelerator() if accelerator else leave_accelerators_free()
    allow_only(allowed)
    key = Key.read(key_file)
    print(f"Joining the run at {','.join(addresses)}", file=sys.stderr, flush=True)
    return play_role(addresses, str(secrets.randbelow(10**6) if index is None else index), key, wait)


def _require_accelerator() -> None:
    import jax

    prepare_jax()
    if jax.default_backend() == "cpu":
        raise TroupeError(
            "--accelerator was given, but JAX finds none here. For an NVIDIA GPU, install the `cuda` extra, "
            "and leave JAX_PLATFORMS unset."
        )


def play_supervised(address: str, slot: str, key: Key | None) -> None:
    """Plays a role for the run's supervisor. The learner shows any error, so this only exits."""
    try:
        play_role([address], slot, key, _SECONDS_TO_FIND_THE_RUN)
    except RunLostError:
        return
    except (Exception, Interrupted):
        os._exit(1)


if __name__ == "__main__":
    orders, _ = take_orders()
    play_supervised(orders["address"], sys.argv[1], orders["key"] and Key.from_pem(orders["key"]))
    sys.stdout.flush()
    os._exit(0)  # the learner waits for this, and JAX is slow to unload

"""How many threads XLA computes on, and CPU devices that have their own."""

import functools
import os
import sys
from typing import Any

from ..environment_variables import environment_variables
from ..forks import has_joined_processes, note_use_of_threads
from .process import CPU_ONLY, ROLE_ENVIRONMENT, is_own_process


def use_one_thread() -> None:
    """For the rest of the process, unless JAX has started or the number of threads has been chosen."""
    os.environ.setdefault("PJRT_NPROC", "1")


def cpu_for_learning(one_thread: bool, cores_taken: int) -> Any:
    """For a library call: a device as the command would set it up, beside its caller's. None if there is no need."""
    import jax

    if is_own_process() or jax.default_backend() != "cpu" or has_joined_processes():
        return None
    return _new_cpu(_threads(1 if one_thread else usable_cores() - cores_taken), "learning")


def cpu_for_acting(is_small: bool) -> Any:
    """A device for policies alone. On the learner's, each action would wait for a whole call of updates.

    None where there is an accelerator, unless the policy is small, and so quicker than a round trip to that.
    """
    import jax

    if is_small:
        return _new_cpu("1", "acting")
    return _new_cpu(_threads(), "acting") if jax.default_backend() == "cpu" else None


def _threads(most: int = sys.maxsize) -> str:
    return os.environ.get("PJRT_NPROC") or str(max(min(usable_cores(), most), 1))


@functools.cache
def _new_cpu(threads: str, purpose: str) -> Any:
    from jaxlib import xla_client

    note_use_of_threads()
    with environment_variables({"PJRT_NPROC": threads}):
        client: Any = xla_client.make_cpu_client(asynchronous=False, num_devices=1)
    return client.local_devices()[0]


def leave_cores(taken: int) -> None:
    """Compute on all cores but those that local actors take, unless JAX has started or the threads are chosen."""
    os.environ.setdefault("PJRT_NPROC", str(max(usable_cores() - taken, 1)))


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def for_one_of(processes: int, splits_batches: bool) -> dict[str, str]:
    """The environment variables that give a process its share of this machine, but for those that are set."""
    threads = str(max(usable_cores() // processes, 1))
    share = {name: threads for name in ROLE_ENVIRONMENT if name not in CPU_ONLY}
    if splits_batches:  # `prepare_jax` must choose, or the all-reduce hangs
        del share["PJRT_NPROC"]
    share["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    return {name: value for name, value in share.items() if name not in os.environ}

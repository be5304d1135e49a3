"""Chooses how many threads XLA computes on, and makes CPU devices that have threads of their own."""

import functools
import os
from typing import Any

from ..forks import note_use_of_threads
from ..processes import environment_variables
from .private import new_cpu_device
from .process import THREAD_VARIABLES, has_joined_processes, is_own_process


def use_one_thread() -> None:
    """Computes on one thread from now on, unless JAX has started or the number of threads has been chosen."""
    os.environ.setdefault("PJRT_NPROC", "1")


def leave_cores(taken: int) -> None:
    """Leaves `taken` cores to local actors, unless JAX has started or the number of threads has been chosen."""
    os.environ["PJRT_NPROC"] = _threads(usable_cores() - taken)


def cpu_for_learning(one_thread: bool, cores_taken: int) -> Any:
    """Returns for a library call a device like the command's, beside its caller's devices, or None if it needs none."""
    import jax

    if is_own_process() or jax.default_backend() != "cpu" or has_joined_processes():
        return None
    return _new_cpu(_threads(1 if one_thread else usable_cores() - cores_taken), "learning")


def cpu_for_acting(is_small: bool) -> Any:
    """Returns a device for policies alone. On the learner's device, each action would wait for a call of updates.

    It returns None if there is an accelerator, unless the policy is so small that a round trip would take longer.
    """
    import jax

    if is_small:
        return _new_cpu("1", "acting")
    return _new_cpu(_threads(usable_cores()), "acting") if jax.default_backend() == "cpu" else None


def has_several_threads() -> bool:
    return _threads(usable_cores()) != "1"


def _threads(cores: int) -> str:
    return os.environ.get("PJRT_NPROC") or str(max(cores, 1))


@functools.cache
def _new_cpu(threads: str, purpose: str) -> Any:
    note_use_of_threads()
    with environment_variables({"PJRT_NPROC": threads}):
        return new_cpu_device()


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def for_one_of(processes: int, splits_batches: bool) -> dict[str, str]:
    """Returns the variables that give a process its share of this machine, except those that the user has set."""
    share = dict.fromkeys(THREAD_VARIABLES, str(max(usable_cores() // processes, 1)))
    if splits_batches:  # `prepare_jax` must choose, or the all-reduce hangs
        del share["PJRT_NPROC"]
    share["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    return {name: value for name, value in share.items() if name not in os.environ}

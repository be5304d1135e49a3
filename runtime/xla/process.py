"""Sets up a process for JAX: its devices, memory, flags, logging and garbage collector."""

import contextlib
import gc
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from ..errors import TroupeError
from ..forks import refuse_if_forked
from ..processes import environment_variables
from .compilation_cache import start_caching
from .private import jax_has_started

CPU_ONLY = {"JAX_PLATFORMS": "cpu"}
THREAD_VARIABLES = ("PJRT_NPROC", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
# A role gets one thread and no accelerator, because roles share the cores and the learner owns the device.
ROLE_ENVIRONMENT = CPU_ONLY | dict.fromkeys(THREAD_VARIABLES, "1")
# With its default thresholds, the garbage collector takes a quarter of the time to import and trace.
_GC_THRESHOLDS = (50_000, 20, 100)
# These flags fix the order of sums and scatters, and keep XLA from choosing kernels by timing them.
_DETERMINISTIC = "--xla_gpu_deterministic_ops=true --xla_gpu_autotune_level=0"
_process_is_ours = _is_deterministic = False


def role_environment(has_accelerator: bool) -> dict[str, str]:
    return dict.fromkeys(THREAD_VARIABLES, "1") | ({} if has_accelerator else CPU_ONLY)


def claim_process() -> None:
    """Changes settings of the whole process for good. The `troupe` command and the roles that it starts call this."""
    global _process_is_ours
    _process_is_ours = True
    os.environ.update(_memory_on_demand())
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    gc.set_threshold(*_GC_THRESHOLDS)
    show = warnings.showwarning

    def show_unless_a_librarys(message: Any, category: Any, filename: str, *rest: Any) -> None:
        if "-packages" not in filename and not filename.startswith(("<frozen", os.path.dirname(os.__file__))):
            show(message, category, filename, *rest)

    if not sys.warnoptions:
        warnings.showwarning = show_unless_a_librarys  # type: ignore[assignment]


def is_own_process() -> bool:
    return _process_is_ours


def has_joined_processes() -> bool:
    return jax_has_started() and sys.modules["jax"].distributed.is_initialized()


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """Collects garbage rarely inside the block, and then restores the caller's thresholds."""
    before = gc.get_threshold()
    gc.set_threshold(*(_GC_THRESHOLDS if 0 < before[0] < _GC_THRESHOLDS[0] else before))
    try:
        yield
    finally:
        gc.set_threshold(*before)


def leave_accelerators_free() -> None:
    """Keeps this process on the CPU. Call it before JAX loads."""
    os.environ.update(CPU_ONLY)


def prepare_jax(devices: int = 1, deterministic: bool = False) -> None:
    """Sets up JAX's devices. Call it before JAX first computes."""
    global _is_deterministic
    refuse_if_forked()
    import jax

    if _process_is_ours:
        # Computing on the calling thread spares each action a hand-over, and lets acting overlap with learning.
        jax.config.update("jax_cpu_enable_async_dispatch", False)
        start_caching()
    flags = os.environ.get("XLA_FLAGS", "")
    if jax_has_started():
        if deterministic and jax.default_backend() == "gpu" and not (_is_deterministic or _DETERMINISTIC in flags):
            raise TroupeError(
                "deterministic must be set before JAX first computes. Train first, or start Python with "
                f"XLA_FLAGS='{_DETERMINISTIC}'."
            )
        return
    variables = _memory_on_demand()
    if deterministic:
        variables["XLA_FLAGS"], _is_deterministic = f"{flags} {_DETERMINISTIC}", True
    if devices > 1:
        jax.config.update("jax_num_cpu_devices", max(devices, jax.config.values["jax_num_cpu_devices"]))
        # With fewer threads than it wants, the CPU's all-reduce hangs.
        variables["PJRT_NPROC"] = os.environ.get("PJRT_NPROC") or str(max(4 * devices, os.cpu_count() or 1))
    if variables:  # JAX reads them only as it starts, so the caller's own can be put back
        with environment_variables(variables):
            jax.local_devices()


def _memory_on_demand() -> dict[str, str]:
    """Returns the variable that keeps JAX from taking 75% of a GPU's memory at once, unless the user has chosen."""
    is_chosen = any(name.startswith(("XLA_PYTHON_CLIENT_", "XLA_CLIENT_MEM_FRACTION")) for name in os.environ)
    return {} if is_chosen else {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}

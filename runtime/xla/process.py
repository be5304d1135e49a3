"""How JAX starts in a process: its devices, memory and flags."""

import os

from ..environment_variables import environment_variables
from ..errors import TroupeError
from ..forks import jax_has_started, refuse_if_forked
from ..garbage import collect_rarely
from ..gpus import memory_on_demand
from .compilation_cache import start_caching

CPU_ONLY = {"JAX_PLATFORMS": "cpu"}
# One thread each, and no accelerator: roles share cores with each other, and the learner owns the device.
ROLE_ENVIRONMENT = {
    **CPU_ONLY,
    "PJRT_NPROC": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
}
# Sums and scatters in a fixed order, and no kernels chosen by timing them.
_DETERMINISTIC = "--xla_gpu_deterministic_ops=true --xla_gpu_autotune_level=0"
_process_is_ours = _is_deterministic = False


def role_environment(has_accelerator: bool) -> dict[str, str]:
    """With an accelerator, JAX chooses its platform as it would by itself."""
    return {name: value for name, value in ROLE_ENVIRONMENT.items() if not (has_accelerator and name in CPU_ONLY)}


def claim_process() -> None:
    """For the `troupe` command and the roles that it starts."""
    global _process_is_ours
    _process_is_ours = True
    os.environ.update(memory_on_demand())
    collect_rarely()


def leave_accelerators_free() -> None:
    """For a process of Troupe's own that only plays or converts a policy. Call it before JAX loads."""
    os.environ.update(CPU_ONLY)


def prepare_jax(devices: int = 1, deterministic: bool = False) -> None:
    """Call before JAX first computes."""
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
    variables = memory_on_demand()
    if deterministic:
        variables["XLA_FLAGS"], _is_deterministic = f"{flags} {_DETERMINISTIC}", True
    if devices > 1:
        jax.config.update("jax_num_cpu_devices", max(devices, jax.config.values["jax_num_cpu_devices"]))
        # With fewer threads than it wants, the CPU's all-reduce hangs.
        variables["PJRT_NPROC"] = os.environ.get("PJRT_NPROC") or str(max(4 * devices, os.cpu_count() or 1))
    if variables:  # JAX reads them only as it starts, so the caller's own can be put back
        with environment_variables(variables):
            jax.local_devices()


def is_own_process() -> bool:
    return _process_is_ours

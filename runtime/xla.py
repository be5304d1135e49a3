"""Every setting of XLA and of JAX's devices.

JAX fixes its threads, devices and dispatch for the whole process. So Troupe chooses them only in processes of its
own; a library call leaves its caller's as they were, and computes on a device of its own.
Importing this does not load JAX.
"""

import contextlib
import functools
import gc
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from .cache import cache_folder, trim
from .environment_variables import environment_variables
from .errors import TroupeError
from .forks import jax_has_started, refuse_if_forked
from .gpus import memory_on_demand

CPU_ONLY = {"JAX_PLATFORMS": "cpu"}
# One thread each, and no accelerator: roles share cores with each other, and the learner owns the device.
ROLE_ENVIRONMENT = {
    **CPU_ONLY,
    "PJRT_NPROC": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
}
_YNNPACK = "xla_cpu_experimental_ynn_fusion_type"  # the kinds of work that it does in place of Eigen and LLVM
FOR_UPDATES = {
    # In JAX 0.10, its convolutions take seven times as long as Eigen's, or more.
    _YNNPACK: "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE",
    # Each of these takes about a tenth off an update or its compilation.
    "xla_backend_optimization_level": 1,  # LLVM's higher levels make these kernels no faster
    "xla_cpu_copy_insertion_use_region_analysis": True,  # fewer copies of the state inside the scan
    "xla_cpu_prefer_vector_width": 512,
    "xla_disable_hlo_passes": "tree_reduction_rewriter",  # it makes three kernels of every small sum
}
# Acting multiplies few rows by whole layers, which takes YNNPACK up to three times as long as Eigen.
FOR_ACTING = {_YNNPACK: "", "xla_backend_optimization_level": 1}
FOR_COMPILED_RUNS = FOR_UPDATES | {_YNNPACK: "LIBRARY_FUSION_TYPE_REDUCE"}
ON_THE_CALLING_THREAD = FOR_ACTING | {"xla_cpu_multi_thread_eigen": False}
RUN_ONCE = {"xla_backend_optimization_level": 0}  # optimising would cost more than it saves
KEY_KIND = "threefry2x32"  # whatever the caller's default, since checkpoints hold keys as raw data

_CACHE_BYTES = 1_000_000_000
_SECONDS_FOR_A_HEARTBEAT = 10**7  # JAX would abort a process before it could save, so Troupe keeps its own watch
_GARBAGE_THRESHOLDS = (50_000, 20, 100)  # by default, collecting takes a quarter of the time to import and trace
# Sums and scatters in a fixed order, and no kernels chosen by timing them.
_DETERMINISTIC = "--xla_gpu_deterministic_ops=true --xla_gpu_autotune_level=0"
_process_is_ours = _is_deterministic = False


def claim_process() -> None:
    """For the `troupe` command and the roles that it starts."""
    global _process_is_ours
    _process_is_ours = True
    os.environ.update(memory_on_demand())
    gc.set_threshold(*_GARBAGE_THRESHOLDS)


def leave_accelerators_free() -> None:
    """For a process of Troupe's own that only plays or converts a policy. Call it before JAX loads."""
    os.environ.update(CPU_ONLY)


def is_accelerator(device: Any) -> bool:
    return device.platform != "cpu"


def use_one_thread() -> None:
    """For the rest of the process, unless JAX has started or the number of threads has been chosen."""
    os.environ.setdefault("PJRT_NPROC", "1")


def cpu_for_learning(one_thread: bool, cores_taken: int) -> Any:
    """For a library call: a device as the command would set it up, beside its caller's. None if there is no need."""
    import jax

    if _process_is_ours or jax.default_backend() != "cpu" or has_joined_processes():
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

    with environment_variables({"PJRT_NPROC": threads}):
        client: Any = xla_client.make_cpu_client(asynchronous=False, num_devices=1)
    return client.local_devices()[0]


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """For a library call, as `claim_process` does for good."""
    before = gc.get_threshold()
    if not 0 < before[0] < _GARBAGE_THRESHOLDS[0]:
        yield
        return
    gc.set_threshold(*_GARBAGE_THRESHOLDS)
    try:
        yield
    finally:
        gc.set_threshold(*before)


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


def prepare_jax(devices: int = 1, deterministic: bool = False) -> None:
    """Call before JAX first computes."""
    global _is_deterministic
    refuse_if_forked()
    import jax

    if _process_is_ours:
        # Computing on the calling thread spares each action a hand-over, and lets acting overlap with learning.
        jax.config.update("jax_cpu_enable_async_dispatch", False)
        _set(_cache_settings())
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


def join_processes(
    coordinator: str, own_host: str, count: int, index: int, devices: int, own_accelerators: Sequence[int] | None
) -> None:
    """`jax.distributed`, for a process of Troupe's own, which must then end with `os._exit`."""
    import jax
    import jax.extend
    from jax._src import distributed, lib, xla_bridge

    def cpu_client() -> Any:
        """By default Gloo listens at the host name's address, which the others may have no way to."""
        collectives = lib._jax.make_gloo_tcp_collectives(distributed.global_state.client, hostname=own_host)
        return xla_bridge.make_cpu_client(collectives)

    if jax_has_started():
        raise TroupeError("several learners must join before JAX computes, but importing your code has made it do so.")
    os.environ.setdefault("PJRT_NPROC", str(max(4 * devices, usable_cores())))  # with fewer, the all-reduce hangs
    if jax.__version_info__ < (0, 11):  # for its convolutions, since their step can take no options of its own
        os.environ["XLA_FLAGS"] = f"--{_YNNPACK}=individual_dot,reduce {os.environ.get('XLA_FLAGS', '')}"
    jax.config.update("jax_num_cpu_devices", devices)
    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM
    jax.distributed.initialize(
        coordinator,
        count,
        index,
        local_device_ids=own_accelerators,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator,
        heartbeat_timeout_seconds=_SECONDS_FOR_A_HEARTBEAT,
    )
    jax.extend.backend.register_backend_factory("cpu", cpu_client, priority=0, fail_quietly=False)
    prepare_jax(devices)
    jax.devices()  # all wait for each other here


def has_joined_processes() -> bool:
    return jax_has_started() and sys.modules["jax"].distributed.is_initialized()


@contextlib.contextmanager
def caching_compilations() -> Iterator[None]:
    """Keep compiled programs in Troupe's cache for this long, unless the caller has a cache of their own."""
    before = _set(_cache_settings())
    try:
        yield
    finally:
        _set(before)


def compile_for_cpu(lowered: Any, options: Mapping[str, Any], is_on_cpu: bool = False) -> Any:
    """With these options where they apply: on a CPU, if this version of XLA has them, and XLA_FLAGS does not."""
    import jax

    options = {name: value for name, value in options.items() if f"--{name}=" not in os.environ.get("XLA_FLAGS", "")}
    if options and (is_on_cpu or jax.default_backend() == "cpu") and _are_known(tuple(options.items())):
        return lowered.compile(dict(options))
    return lowered.compile()


@functools.cache
def _are_known(options: tuple[tuple[str, Any], ...]) -> bool:
    import jax

    try:
        with jax.default_device("cpu"):
            jax.jit(lambda: None).lower().compile(dict(options))
    except jax.errors.JaxRuntimeError:
        return False
    return True


def _cache_settings() -> dict[str, Any]:
    import jax

    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return {}
    try:
        folder = _trimmed(cache_folder() / "compiled")
    except OSError:  # as on a node with a read-only home; it only costs time
        return {}
    return {"jax_compilation_cache_dir": str(folder), "jax_persistent_cache_min_compile_time_secs": 0.1}


@functools.cache
def _trimmed(folder: Path) -> Path:
    """Once in a process. JAX's own limit opens a file for every entry at every write, which comes to take seconds."""
    folder.mkdir(parents=True, exist_ok=True)
    trim(folder, _CACHE_BYTES)
    return folder


def _set(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Change the cache's settings, and return what they were."""
    import jax
    from jax.experimental.compilation_cache import compilation_cache

    before = {name: jax.config.values[name] for name in settings}
    for name, value in settings.items():
        jax.config.update(name, value)
    if settings:
        compilation_cache.reset_cache()
    return before

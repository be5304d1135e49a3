"""Join learner processes through `jax.distributed`."""

import os
from collections.abc import Sequence
from typing import Any

from ..errors import TroupeError
from ..forks import jax_has_started
from .compiling import YNNPACK
from .process import prepare_jax
from .threads import usable_cores

_SECONDS_FOR_A_HEARTBEAT = 10**7  # JAX would abort a process before it could save, so Troupe keeps its own watch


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
        os.environ["XLA_FLAGS"] = f"--{YNNPACK}=individual_dot,reduce {os.environ.get('XLA_FLAGS', '')}"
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

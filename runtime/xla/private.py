"""Holds every use of JAX's and jaxlib's private names. None of these jobs has a public interface."""

import sys
from typing import Any


def jax_has_started() -> bool:
    """Whether JAX has made its devices, after which their settings are fixed. Asking does not import JAX."""
    bridge = sys.modules.get("jax._src.xla_bridge")
    return bridge is not None and bridge.backends_are_initialized()


def new_cpu_device() -> Any:
    """Makes a CPU device with a client, and so a thread pool, of its own."""
    from jaxlib import xla_client

    client: Any = xla_client.make_cpu_client(asynchronous=False, num_devices=1)
    return client.local_devices()[0]


def cpu_client_listening_at(host: str) -> Any:
    """Makes the CPU client of a process that has joined others, with Gloo listening at `host`."""
    from jax._src import distributed, lib, xla_bridge

    collectives = lib._jax.make_gloo_tcp_collectives(distributed.global_state.client, hostname=host)
    return xla_bridge.make_cpu_client(collectives)


def lower_with_rule(traced: Any, primitive: Any, rule: Any) -> Any:
    """Lowers a traced program with this rule for one primitive, wherever in the program that is used."""
    from jax.interpreters import mlir

    return traced.lower(_private_parameters=mlir.LoweringParameters(override_lowering_rules=((primitive, rule),)))

"""How processes share a host's GPUs. Importing this does not load JAX."""

import os

_MEMORY_VARIABLES = ("XLA_PYTHON_CLIENT_", "XLA_CLIENT_MEM_FRACTION")


def memory_on_demand() -> dict[str, str]:
    """The variables with which JAX takes memory as it needs it, and not 75% at once. None if the user has set any."""
    is_chosen = any(name.startswith(_MEMORY_VARIABLES) for name in os.environ)
    return {} if is_chosen else {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}

"""JAX and gRPC work on threads of their own. A forked child has none of those, and would wait for them forever."""

import os
import sys

from .errors import TroupeError

_has_library_threads = _is_forked = False


def refuse_if_forked() -> None:
    """Call before anything that computes with JAX or talks to a server."""
    if _is_forked:
        raise TroupeError(
            "this process was forked from one that had used JAX or Reverb, which would hang it. Start it with spawn: "
            "multiprocessing.get_context('spawn')."
        )


def is_forked() -> bool:
    """Whether this process is a fork of one that had used JAX or gRPC."""
    return _is_forked


def note_use_of_threads() -> None:
    """Call this on starting gRPC, or a client of XLA that JAX does not know of."""
    global _has_library_threads
    _has_library_threads = True


def jax_has_started() -> bool:
    bridge = sys.modules.get("jax._src.xla_bridge")  # JAX has no public way to ask
    return bridge is not None and bridge.backends_are_initialized()


def _note_fork() -> None:
    global _is_forked
    _is_forked = _is_forked or _has_library_threads or jax_has_started()


os.register_at_fork(after_in_child=_note_fork)


def has_joined_processes() -> bool:
    return jax_has_started() and sys.modules["jax"].distributed.is_initialized()

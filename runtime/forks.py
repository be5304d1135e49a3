"""Refuses to work in a forked child, which lacks the threads of JAX and gRPC and would wait for them forever."""

import os

from .errors import TroupeError
from .xla.private import jax_has_started

_has_library_threads = _is_forked = False


def refuse_if_forked() -> None:
    """Raises in a forked child. Call it before anything that computes with JAX or talks to a server."""
    if _is_forked:
        raise TroupeError(
            "this process was forked from one that had used JAX or Reverb, which would hang it. Start it with spawn: "
            "multiprocessing.get_context('spawn')."
        )


def is_forked() -> bool:
    """Whether this process is a fork of one that had used JAX or gRPC."""
    return _is_forked


def note_use_of_threads() -> None:
    """Notes that later forks are unsafe. Call it on starting gRPC, or a client of XLA that JAX does not know of."""
    global _has_library_threads
    _has_library_threads = True


def _note_fork() -> None:
    global _is_forked
    _is_forked = _is_forked or _has_library_threads or jax_has_started()


os.register_at_fork(after_in_child=_note_fork)

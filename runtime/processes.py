"""Starts child processes that end with their parent, and changes this process's environment variables."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any


def start_child(
    command: Sequence[str | Path], environment: Mapping[str, str] | None = None, **options: Any
) -> subprocess.Popen[bytes]:
    """Starts `command` in a session of its own, so that Ctrl-C reaches only the parent.

    Linux ends the child when the calling thread ends, so call this from a thread that outlives the child.
    """
    tether = [sys.executable, "-I", "-S", str(Path(__file__).with_name("tether.py")), str(os.getpid())]
    options.setdefault("stdin", subprocess.DEVNULL)
    return subprocess.Popen(
        [*tether, *map(str, command)], env={**os.environ, **(environment or {})}, start_new_session=True, **options
    )


def start_module(
    module: str, *arguments: str, environment: Mapping[str, str] | None = None, orders: str = "", **options: Any
) -> subprocess.Popen[bytes]:
    """Starts `python -m module`, which can import all that this process can. `orders` are its standard input."""
    command = [sys.executable, "-P", "-m", module, *arguments]
    options |= {"stdin": subprocess.PIPE} if orders else {}
    child = start_child(command, {**same_imports(), **(environment or {})}, **options)
    if orders and child.stdin:
        with contextlib.suppress(BrokenPipeError), child.stdin:  # its caller sees that it has ended
            child.stdin.write(orders.encode())
    return child


def same_imports() -> dict[str, str]:
    """Returns the variable with which another process on this host can import all that this one can."""
    return {"PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path)}


def start_reaper() -> subprocess.Popen[bytes]:
    """Starts a process that kills all descendants of this one if this one dies. `end_child` ends it."""
    command = [sys.executable, "-P", str(Path(__file__).with_name("reaper.py")), str(os.getpid())]
    return subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)


def end_child(child: subprocess.Popen[bytes]) -> None:
    """Kills the child and whatever it started."""
    if child.poll() is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(timeout=5)


def describe_exit(code: int) -> str:
    return f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"


@contextlib.contextmanager
def environment_variables(values: Mapping[str, str | None]) -> Iterator[None]:
    """Sets variables inside the block, where None unsets one. What a library sets in the block is undone too."""

    def assign(wanted: Mapping[str, str | None]) -> None:
        for name in {*os.environ, *wanted}:
            if (value := wanted.get(name)) is None:
                os.environ.pop(name, None)
            elif value != os.getenv(name):
                os.environ[name] = value

    before = dict(os.environ)
    assign({**before, **values})
    try:
        yield
    finally:
        assign(before)

"""Keeps other users of this host off a loopback port. Linux says who owns each end of a local connection.

The Reverb server imports this file too, from its own environment, so it uses the standard library alone.
"""

import ctypes
import functools
import ipaddress
import itertools
import mmap
import os
import socket
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_ESTABLISHED, _LISTENING = "01", "0A"
_LIBC = ctypes.CDLL(None, use_errno=True)


def is_own_user(connection: socket.socket) -> bool:
    """Whether the other end of this connection is on this host, and belongs to this process's user."""
    try:
        theirs, ours = connection.getpeername()[:2], connection.getsockname()[:2]
        return any(
            user == os.geteuid() and (_parsed(local), _parsed(remote)) == (_plain(*theirs), _plain(*ours))
            for local, remote, user in _sockets_at(theirs[1], _ESTABLISHED)  # a closed one is listed as root's
        )
    except OSError:  # the connection has already gone, or its owner cannot be known
        return False


def is_another_users(port: int) -> bool:
    """Whether another user listens at this port of this host."""
    return any(user != os.geteuid() for _, _, user in _sockets_at(port, _LISTENING))


def admit_only_own_user(package: Path) -> None:
    """Makes the loaded libraries of this package close every connection that is not from this process's user.

    Reverb and JAX open their ports in C++, with no option for credentials or for a Unix socket. A proxy would copy
    every byte, and leave the port behind it open. So their pointers to libc's `accept` are turned to a function that
    checks first, as LD_PRELOAD would do without needing a compiler. A connection that is let in costs nothing more.
    """
    libraries = {str(path.resolve()) for path in package.rglob("*.so")}
    swaps = {_address_of(getattr(_LIBC, name)): _address_of(checked) for name, checked in _checked_accepts().items()}
    if not sum(_replace_pointers(memory, is_writable, swaps) for memory, is_writable in _data_of(libraries)):
        raise OSError(f"no library in {package} accepts connections through libc")


def _accept(listener: int, address: int | None, length: int | None, flags: int = 0) -> int:
    """Acts as libc's `accept4` does, but closes the connections of other users."""
    while (number := _LIBC.accept4(listener, ctypes.c_void_p(address), ctypes.c_void_p(length), flags)) >= 0:
        connection = socket.socket(fileno=number)
        if connection.family == socket.AF_UNIX or is_own_user(connection):
            return connection.detach()
        connection.close()
    return number


@functools.cache
def _checked_accepts() -> dict[str, Any]:
    """Returns `_accept` as C functions. The cache keeps them alive, since C holds pointers to them for good."""
    number, pointer = ctypes.c_int, ctypes.c_void_p
    return {
        "accept": ctypes.CFUNCTYPE(number, number, pointer, pointer, use_errno=True)(_accept),
        "accept4": ctypes.CFUNCTYPE(number, number, pointer, pointer, number, use_errno=True)(_accept),
    }


def _address_of(function: Any) -> int:
    return ctypes.c_size_t.from_buffer_copy(function).value


def _data_of(libraries: set[str]) -> Iterator[tuple[range, bool]]:
    """Yields where libraries keep pointers to libc, and whether it is writable: their data and the part before it."""
    maps = [line.split(maxsplit=5) for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()]
    own = [fields for fields in maps if fields[-1] in libraries and fields[1] != "---p"]
    for (span, mode, *_), after in itertools.zip_longest(own, own[1:]):
        if mode == "rw-p" or (mode == "r--p" and after and after[1] == "rw-p"):
            yield range(*(int(end, 16) for end in span.split("-"))), mode == "rw-p"


def _replace_pointers(memory: range, is_writable: bool, swaps: dict[int, int]) -> int:
    """Replaces each pointer that is a key of `swaps` by its value, and returns how many there were."""
    words = memoryview((ctypes.c_char * len(memory)).from_address(memory.start)).cast("B").cast("P")
    if found := {place: swaps[word] for place, word in enumerate(words) if word in swaps}:
        _protect(memory, is_writable=True)
        for place, pointer in found.items():
            words[place] = pointer
        _protect(memory, is_writable)
    return len(found)


def _protect(memory: range, is_writable: bool) -> None:
    mode = mmap.PROT_READ | mmap.PROT_WRITE * is_writable
    if _LIBC.mprotect(ctypes.c_void_p(memory.start), ctypes.c_size_t(len(memory)), mode):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _sockets_at(port: int, state: str) -> Iterator[tuple[str, str, int]]:
    """Yields the local address, the remote address and the user of each socket at this port in this state."""
    for table in filter(Path.exists, (Path("/proc/net/tcp6"), Path("/proc/net/tcp"))):
        for fields in map(str.split, table.read_text().splitlines()):
            if fields[1].endswith(f":{port:04X}") and fields[3] == state:
                yield fields[1], fields[2], int(fields[7])


def _parsed(address: str) -> tuple[str, int]:
    """Parses an address from /proc/net, whose host is in hexadecimal words of four bytes in this machine's order."""
    host, port = address.split(":")
    words = [int(host[start : start + 8], 16).to_bytes(4, sys.byteorder) for start in range(0, len(host), 8)]
    return _plain(b"".join(words), int(port, 16))


def _plain(host: str | bytes, port: int) -> tuple[str, int]:
    """Writes an IPv4 address the same way, whether an IPv4 or an IPv6 socket has reported it."""
    address = ipaddress.ip_address(host)
    return str(getattr(address, "ipv4_mapped", None) or address), port

"""Keep other users of this host off a loopback port. Linux says who owns each end of a local connection.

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
from typing import Any, NamedTuple

_ESTABLISHED, _LISTENING = "01", "0A"
_POINTER_BYTES = ctypes.sizeof(ctypes.c_void_p)


class _Socket(NamedTuple):
    """A line of /proc/net/tcp."""

    local: str
    remote: str
    state: str
    user: int


def is_own_user(connection: socket.socket) -> bool:
    """Whether the other end of this connection is on this host, and belongs to this process's user."""
    try:
        theirs, ours = connection.getpeername(), connection.getsockname()
        ends = _plain(theirs[0], theirs[1]), _plain(ours[0], ours[1])
        return any(
            each.user == os.geteuid() and (_parsed(each.local), _parsed(each.remote)) == ends
            for each in _sockets_at(theirs[1])
            if each.state == _ESTABLISHED  # one that has been closed is listed as root's
        )
    except OSError:  # it has gone already, or cannot be known
        return False


def is_another_users(port: int) -> bool:
    """Whether another user listens at this port of this host."""
    return any(each.state == _LISTENING and each.user != os.geteuid() for each in _sockets_at(port))


def admit_only_own_user(package: Path) -> None:
    """Make the loaded libraries of this package close every connection that is not from this process's user.

    Reverb and JAX open their ports in C++, with no option for credentials or for a Unix socket. A proxy would copy
    every byte, and leave the port behind it open. So their pointers to libc's `accept` are turned to a function that
    checks first, as LD_PRELOAD would do without needing a compiler. A connection that is let in costs nothing more.
    """
    libraries = {str(path.resolve()) for path in package.rglob("*.so")}
    replaced = [
        _replace_pointers(memory, is_writable, _address_of(getattr(_libc(), name)), _address_of(checked))
        for memory, is_writable in _data_of(libraries)
        for name, checked in _checked_accepts().items()
    ]
    if not any(replaced):
        raise OSError(f"no library in {package} accepts connections through libc")


def _accept(listener: int, address: int | None, length: int | None, flags: int = 0) -> int:
    """libc's `accept4`, but for the connections that it closes."""
    while (number := _libc().accept4(listener, ctypes.c_void_p(address), ctypes.c_void_p(length), flags)) >= 0:
        connection = socket.socket(fileno=number)
        if connection.family == socket.AF_UNIX or is_own_user(connection):
            return connection.detach()
        connection.close()
    return number


@functools.cache
def _checked_accepts() -> dict[str, Any]:
    """Cached, since C holds pointers to them for good."""
    number, pointer = ctypes.c_int, ctypes.c_void_p
    return {
        "accept": ctypes.CFUNCTYPE(number, number, pointer, pointer, use_errno=True)(_accept),
        "accept4": ctypes.CFUNCTYPE(number, number, pointer, pointer, number, use_errno=True)(_accept),
    }


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _address_of(function: Any) -> bytes:
    return bytes(ctypes.cast(function, ctypes.c_void_p))


def _data_of(libraries: set[str]) -> Iterator[tuple[range, bool]]:
    """Where they keep pointers to libc, and whether that is writable: their data, and the sealed part before it."""
    maps = [line.split(maxsplit=5) for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()]
    own = [fields for fields in maps if fields[-1] in libraries and fields[1] != "---p"]
    for (span, mode, *_), after in itertools.zip_longest(own, own[1:]):
        if mode == "rw-p" or (mode == "r--p" and after and after[1] == "rw-p"):
            yield range(*(int(end, 16) for end in span.split("-"))), mode == "rw-p"


def _replace_pointers(memory: range, is_writable: bool, old: bytes, new: bytes) -> bool:
    content, places = ctypes.string_at(memory.start, len(memory)), [-1]
    while (place := content.find(old, places[-1] + 1)) >= 0:
        places.append(place)
    if pointers := [place for place in places[1:] if place % _POINTER_BYTES == 0]:
        _protect(memory, is_writable=True)
        for place in pointers:
            ctypes.memmove(memory.start + place, new, _POINTER_BYTES)
        _protect(memory, is_writable)
    return bool(pointers)


def _protect(memory: range, is_writable: bool) -> None:
    mode = mmap.PROT_READ | mmap.PROT_WRITE * is_writable
    if _libc().mprotect(ctypes.c_void_p(memory.start), ctypes.c_size_t(len(memory)), mode):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _sockets_at(port: int) -> Iterator[_Socket]:
    for table in filter(Path.exists, (Path("/proc/net/tcp6"), Path("/proc/net/tcp"))):
        for fields in map(str.split, table.read_text().splitlines()):
            if fields[1].endswith(f":{port:04X}"):
                yield _Socket(fields[1], fields[2], fields[3], int(fields[7]))


def _parsed(address: str) -> tuple[str, int]:
    """The kernel writes a host in hexadecimal, as words of four bytes in this machine's order."""
    host, port = address.split(":")
    words = [int(host[start : start + 8], 16).to_bytes(4, sys.byteorder) for start in range(0, len(host), 8)]
    return _plain(b"".join(words), int(port, 16))


def _plain(host: str | bytes, port: int) -> tuple[str, int]:
    """The same for an IPv4 address, and for that address as an IPv6 socket sees it."""
    address = ipaddress.ip_address(host)
    return str(getattr(address, "ipv4_mapped", None) or address), port

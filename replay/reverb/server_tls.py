"""Reverb has no authentication, so a server with a key has this TLS proxy in front of its closed port.

It runs in the server's environment, on a thread of the server's process.
"""

import asyncio
import os
import socket
import ssl
import threading
from typing import Any

_SECONDS_TO_SHAKE_HANDS = 10


class _Pipe(asyncio.Protocol):
    """Writes what one connection reads to the `other` connection, no faster than that one takes it."""

    def __init__(self, other: Any) -> None:
        self._other = other

    def data_received(self, data: bytes) -> None:
        if not self._other.is_closing():
            self._other.write(data)

    def pause_writing(self) -> None:
        self._other.pause_reading()

    def resume_writing(self) -> None:
        self._other.resume_reading()

    def connection_lost(self, _: Exception | None) -> None:
        if self._other:
            self._other.close()


class _Admitted(_Pipe):
    """Connects a client that has shown the key to Reverb's own port."""

    def __init__(self, inner_port: int) -> None:
        self._other, self._inner_port = None, inner_port

    def connection_made(self, client: Any) -> None:
        client.pause_reading()
        self._connecting = asyncio.ensure_future(self._connect(client))

    async def _connect(self, client: Any) -> None:
        loop = asyncio.get_running_loop()
        try:
            self._other, _ = await loop.create_connection(lambda: _Pipe(client), "127.0.0.1", self._inner_port)
        except OSError:  # Reverb is building new tables, and the client will try again
            client.abort()
        else:
            self._other.close() if client.is_closing() else client.resume_reading()


class TLSProxy:
    """Listens at `port`, and passes the bytes of those who hold the key on to `inner_port`."""

    def __init__(self, port: int, pem: str, is_open: bool) -> None:
        both = is_open and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        listener = socket.create_server(("" if is_open else "127.0.0.1", port), family=family, dualstack_ipv6=both)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.port, self.inner_port = listener.getsockname()[1], 0
        loop = asyncio.new_event_loop()
        options: Any = {"ssl": _context(pem), "ssl_handshake_timeout": _SECONDS_TO_SHAKE_HANDS, "backlog": 1024}
        loop.run_until_complete(loop.create_server(lambda: _Admitted(self.inner_port), sock=listener, **options))
        threading.Thread(target=loop.run_forever, daemon=True).start()


def _context(pem: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version, context.verify_mode = ssl.TLSVersion.TLSv1_3, ssl.CERT_REQUIRED
    context.set_alpn_protocols(["h2"])
    with open(os.memfd_create("key"), "w") as file:  # `ssl` takes a key only by path, and this path is on no disk
        print(pem, file=file, flush=True)
        context.load_cert_chain(path := f"/proc/self/fd/{file.fileno()}")
        context.load_verify_locations(path)
    return context

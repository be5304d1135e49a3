"""The server's port when it has a key. Reverb has no credentials, so this stands in front of its closed port.

It runs in the server's environment, on a thread of the server's process.
"""

import asyncio
import os
import socket
import ssl
import threading

_SECONDS_TO_SHAKE_HANDS = 10


class _Pipe(asyncio.Protocol):
    """One side of a connection. It passes on what it reads, no faster than the other side takes it."""

    def __init__(self, other: "_Pipe | None" = None) -> None:
        self.other: _Pipe = other or _Pipe(self)
        self.transport: asyncio.Transport

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = transport  # type: ignore[assignment]

    def data_received(self, data: bytes) -> None:
        if not self.other.transport.is_closing():
            self.other.transport.write(data)

    def pause_writing(self) -> None:
        self.other.transport.pause_reading()

    def resume_writing(self) -> None:
        self.other.transport.resume_reading()

    def connection_lost(self, _: Exception | None) -> None:
        if hasattr(self.other, "transport"):
            self.other.transport.close()


class _Admitted(_Pipe):
    """The side of a client that has shown the key."""

    def __init__(self, proxy: "TLSProxy") -> None:
        super().__init__()
        self._proxy = proxy

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.transport.pause_reading()
        self._connecting = asyncio.ensure_future(self._connect())

    async def _connect(self) -> None:
        try:
            await asyncio.get_running_loop().create_connection(lambda: self.other, "127.0.0.1", self._proxy.inner_port)
        except OSError:  # Reverb is between two sets of tables, and the client will try again
            self.transport.abort()
            return
        self.other.transport.close() if self.transport.is_closing() else self.transport.resume_reading()


class TLSProxy:
    def __init__(self, port: int, pem: str, is_open: bool) -> None:
        self.inner_port = 0
        both = is_open and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        listener = socket.create_server(("" if is_open else "127.0.0.1", port), family=family, dualstack_ipv6=both)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.port = listener.getsockname()[1]
        loop = asyncio.new_event_loop()
        options = {"ssl": _context(pem), "ssl_handshake_timeout": _SECONDS_TO_SHAKE_HANDS, "backlog": 1024}
        loop.run_until_complete(loop.create_server(lambda: _Admitted(self), sock=listener, **options))  # type: ignore
        threading.Thread(target=loop.run_forever, daemon=True).start()


def _context(pem: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version, context.verify_mode = ssl.TLSVersion.TLSv1_3, ssl.CERT_REQUIRED
    context.set_alpn_protocols(["h2"])
    with open(os.memfd_create("key"), "w") as file:  # `ssl` takes a key only by path, and this one is on no disk
        file.write(pem)
        file.flush()
        path = f"/proc/self/fd/{file.fileno()}"
        context.load_cert_chain(path)
        context.load_verify_locations(path)
    return context

"""A connection between two learner processes, on which each notices when the other has gone."""

import collections
import contextlib
import json
import multiprocessing
import socket
import struct
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

from ..runtime.errors import RoleLostError, RoleSilentError, TroupeError
from ..runtime.keys import Key

_SECONDS_BETWEEN_BEATS = 0.25
_JSON, _BYTES = b"J", b"B"


class PeerConnection:
    """Messages are JSON objects, kept by their `kind`, or bytes. With a key, both ends prove that they hold it."""

    def __init__(self, plain: socket.socket, key: Key | None, timeout: float, is_listener: bool) -> None:
        self.own_host, self.other_host = plain.getsockname()[0], plain.getpeername()[0]
        self.title = f"the learner at {self.other_host}"
        self.loss: RoleLostError | None = None
        self.on_loss: Callable[[RoleLostError], None] = lambda _: None
        plain.setblocking(True)
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for limit in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            plain.setsockopt(socket.SOL_SOCKET, limit, struct.pack("ll", round(timeout), 0))
        self._connection, self._timeout = Connection(plain.detach()), timeout
        self._received: dict[str, collections.deque[Any]] = collections.defaultdict(collections.deque)
        self._changed, self._sending = threading.Condition(), threading.Lock()
        self._prove(key, is_listener)
        for work in (self._listen, self._beat):
            threading.Thread(target=work, daemon=True).start()

    def send(self, kind: str, **fields: Any) -> None:
        self._send(_JSON + json.dumps({"kind": kind, **fields}).encode())

    def send_bytes(self, data: bytes) -> None:
        """They arrive under the kind `bytes`."""
        self._send(_BYTES + data)

    def take(self, kind: str, wait: float | None = None) -> Any:
        """The oldest of this kind, or None. Without a `wait`, it waits for as long as the other end lives."""
        with self._changed:
            self._changed.wait_for(lambda: self._received[kind] or self.loss, wait)
            if self._received[kind]:
                return self._received[kind].popleft()
        self.check()
        return None

    def check(self) -> None:
        if self.loss:
            raise self.loss

    def await_end(self, timeout: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.loss, timeout)

    def _prove(self, key: Key | None, is_listener: bool) -> None:
        secret = (key.secret if key else "no key").encode()
        try:
            for step in (deliver_challenge, answer_challenge)[:: 1 if is_listener else -1]:
                step(self._connection, secret)
        except (multiprocessing.AuthenticationError, AssertionError, EOFError, OSError):
            self._connection.close()
            raise TroupeError(f"{self.title} has another key, or is no learner. Give all the same --key.") from None

    def _send(self, data: bytes) -> None:
        with self._sending, contextlib.suppress(OSError):  # `_listen` finds the cause
            self._connection.send_bytes(data)

    def _beat(self) -> None:
        while not self.loss:
            time.sleep(_SECONDS_BETWEEN_BEATS)
            self._send(b"")

    def _listen(self) -> None:
        kind = RoleLostError
        try:
            while (cause := self._keep(self._connection.recv_bytes())) is None:
                pass
        except BlockingIOError:
            kind, cause = RoleSilentError, f"has been silent for {self._timeout:g} s, so it has probably died."
        except (EOFError, OSError):
            cause = "has died."
        except (ValueError, KeyError, TypeError) as error:
            cause = f"sent what Troupe did not write ({error})."
        loss = kind(f"{self.title} {cause}")
        self.on_loss(loss)
        with self._changed:
            self.loss = loss
            self._changed.notify_all()

    def _keep(self, data: bytes) -> str | None:
        """Return how the other end has failed, if it says so."""
        if data:
            message: Any = data[1:] if data[:1] == _BYTES else json.loads(data[1:])
            kind = "bytes" if isinstance(message, bytes) else message["kind"]  # kept, so that no message is falsy
            if kind == "failure":
                return f"failed: {message['cause']}"
            with self._changed:
                self._received[kind].append(message)
                self._changed.notify_all()
        return None

"""A connection between two learner processes, on which each notices when the other has gone."""

import collections
import contextlib
import json
import math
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

_SECONDS_BETWEEN_HEARTBEATS = 0.25


class PeerConnection:
    """Carries messages of JSON and bytes, queued by their `kind`. With a key, both ends prove that they hold it."""

    def __init__(self, plain: socket.socket, key: Key | None, timeout: float, is_listener: bool) -> None:
        self.own_host, self.title = plain.getsockname()[0], f"the learner at {plain.getpeername()[0]}"
        self.loss: RoleLostError | None = None
        self.on_loss: Callable[[RoleLostError], None] = lambda _: None
        plain.setblocking(True)
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for limit in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            plain.setsockopt(socket.SOL_SOCKET, limit, struct.pack("ll", math.ceil(timeout), 0))
        self._connection, self._timeout = Connection(plain.detach()), timeout
        self._received: dict[str, collections.deque[Any]] = collections.defaultdict(collections.deque)
        self._changed, self._sending = threading.Condition(), threading.Lock()
        try:
            for step in (deliver_challenge, answer_challenge)[:: 1 if is_listener else -1]:
                step(self._connection, (key.secret if key else "no key").encode())
        except (multiprocessing.AuthenticationError, AssertionError, EOFError, OSError):
            self._connection.close()
            raise TroupeError(f"{self.title} has another key, or is no learner. Give all the same --key.") from None
        for work in (self._listen, self._beat):
            threading.Thread(target=work, daemon=True).start()

    def send(self, kind: str, data: bytes = b"", **fields: Any) -> None:
        with self._sending, contextlib.suppress(OSError):  # `_listen` finds the cause
            self._connection.send_bytes(json.dumps({"kind": kind, **fields}).encode() + b"\n" + data)

    def take(self, kind: str, wait: float | None = None) -> Any:
        """Return the oldest message of this kind, or None. Without a `wait`, wait while the other end lives."""
        with self._changed:
            self._changed.wait_for(lambda: self._received[kind] or self.loss, wait)
            if self._received[kind]:
                return self._received[kind].popleft()
        if self.loss:
            raise self.loss
        return None

    def _beat(self) -> None:
        while not self.loss:
            time.sleep(_SECONDS_BETWEEN_HEARTBEATS)
            self.send("heartbeat")

    def _listen(self) -> None:
        try:
            while (message := self._receive())["kind"] != "failure":
                if message["kind"] != "heartbeat":
                    with self._changed:
                        self._received[message["kind"]].append(message)
                        self._changed.notify_all()
            loss = RoleLostError(f"{self.title} failed: {message['cause']}")
        except BlockingIOError:
            loss = RoleSilentError(f"{self.title} has been silent for {self._timeout:g} s, so it has probably died.")
        except (EOFError, OSError):
            loss = RoleLostError(f"{self.title} has died.")
        except (ValueError, KeyError, TypeError) as error:
            loss = RoleLostError(f"{self.title} sent what Troupe did not write ({error}).")
        self.on_loss(loss)
        with self._changed:
            self.loss = loss
            self._changed.notify_all()

    def _receive(self) -> dict[str, Any]:
        fields, _, data = self._connection.recv_bytes().partition(b"\n")
        return json.loads(fields) | {"data": data}

"""A connection to a Reverb server. No call on it waits without a limit."""

import atexit
import contextlib
import functools
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from ...runtime.clocks import wait_awake
from ...runtime.errors import TroupeError
from ...runtime.forks import is_forked, note_use_of_threads, refuse_if_forked
from ...runtime.keys import SERVER_NAME, Key, refuse_wrong_key
from .protocol import MESSAGES, SERVICE
from .wire import decompress, encode_rows

os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
import grpc

_OPTIONS = {
    "grpc.max_send_message_length": -1,
    "grpc.max_receive_message_length": -1,
    "grpc.enable_http_proxy": 0,
    "grpc.use_local_subchannel_pool": 1,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
}
_CHECKPOINT_TIMEOUT = 3600


# Any other status is the server's own answer.
_CONNECTION_FAULTS = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.CANCELLED)


class ServerUnreachableError(TroupeError):
    """A call got no answer, and might get one later."""


class TableLostError(ServerUnreachableError):
    """The server that held the table has gone, and another answers in its place."""


class ServerError(TroupeError):
    """The server answered that it could not do what was asked."""


class Tables(dict[str, Any]):
    """What a server says of its tables, by name. `birth` changes whenever it starts anew."""

    birth = b""


class Stream:
    """A two-way call. Its own thread hands each response to `receive`, with `changed` held."""

    def __init__(self, client: "Client", method: str, receive: Callable[[bytes], object]) -> None:
        self.changed = threading.Condition()
        self.error: Exception | None = None
        self._client = client
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        try:
            self._call = client.channel.stream_stream(SERVICE + method)(iter(self._requests.get, None))
        except ValueError as error:  # another thread has just replaced the channel
            raise client.unreachable(str(error)) from None
        self._reader = threading.Thread(target=self._read, args=(receive,), daemon=True)
        self._reader.start()
        _STREAMS.add(self)

    def send(self, request: bytes) -> None:
        refuse_if_forked()
        self._requests.put(request)

    def wait(self, condition: Callable[[], bool], timeout: float) -> bool:
        refuse_if_forked()
        with self.changed:
            wait_awake(functools.partial(self.changed.wait_for, lambda: self.error is not None or condition()), timeout)
            if self.error is not None and not condition():
                raise self.error
            return condition()

    def close(self) -> None:
        if not is_forked():
            self._call.cancel()
            self._reader.join(timeout=5)

    def _read(self, receive: Callable[[bytes], object]) -> None:
        error: Exception = self._client.unreachable("it closed the stream")
        try:
            for response in self._call:
                with self.changed:
                    receive(response)
                    self.changed.notify_all()
        except grpc.RpcError as failure:
            error = self._client.explain(failure)
        except Exception as failure:
            error = failure
        self._requests.put(None)
        with self.changed:
            self.error = error
            self.changed.notify_all()


_STREAMS: weakref.WeakSet[Stream] = weakref.WeakSet()


@atexit.register
def _close_streams() -> None:
    """Python would end their threads in the middle of gRPC's C++, which can abort the process."""
    for stream in list(_STREAMS):
        stream.close()


class Client:
    """Each has a TCP connection of its own, so its calls never wait behind another's data."""

    def __init__(self, address: str, timeout: float, key: Key | None = None) -> None:
        self.address, self.timeout, self.key = address, timeout, key
        self._channel = self._connect()

    @property
    def channel(self) -> grpc.Channel:
        refuse_if_forked()
        return self._channel

    def another(self) -> "Client":
        return Client(self.address, self.timeout, self.key)

    def reconnect(self) -> None:
        """Start afresh, since TCP would wait longer and longer before it tried again. Open streams fail."""
        old, self._channel = self._channel, self._connect()
        old.close()

    def close(self) -> None:
        if not is_forked():  # the connection is still the parent's
            self._channel.close()

    def unreachable(self, cause: str) -> ServerUnreachableError:
        return ServerUnreachableError(f"no answer from the Reverb server at {self.address} ({cause}).")

    def table_lost(self) -> TableLostError:
        return TableLostError(f"the server at {self.address} has restarted, and lost this run's table.")

    def explain(self, failure: grpc.RpcError) -> TroupeError:
        # gRPC also reports a connection that broke in mid-call as UNKNOWN.
        if failure.code() in (*_CONNECTION_FAULTS, grpc.StatusCode.UNKNOWN):
            return self.unreachable(failure.details())
        if failure.code() == grpc.StatusCode.NOT_FOUND:
            return self.table_lost()
        return ServerError(f"the Reverb server at {self.address} answered {failure.code().name}: {failure.details()}.")

    def tables(self, timeout: float | None = None) -> Tables:
        response = MESSAGES["InfoResponse"].FromString(self._call("ServerInfo", b"", timeout))
        tables = Tables({table.name: table for table in response.tables})
        tables.birth = response.birth
        return tables

    def table(self, name: str) -> Any:
        if (found := self.tables().get(name)) is None:
            raise self.table_lost()
        return found

    def wait_for(self, condition: Callable[[Tables], Any], timeout: float, failure: str) -> Tables:
        """The server's tables, once it is up and `condition(tables)` holds."""
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            try:
                if condition(tables := self.tables(timeout=2)):
                    return tables
            except ServerUnreachableError:
                refuse_wrong_key(self.address, self.key)
            time.sleep(0.1)
        raise TroupeError(f"waited {timeout:g} s at {self.address}, but {failure}")

    def update_priorities(self, request: bytes) -> None:
        self._call("MutatePriorities", request)

    def checkpoint(self) -> str:
        """Save every table, and return the folder on the server's machine."""
        # On a connection of its own, which a `reconnect` cannot cut short.
        with contextlib.closing(self.another()) as own:
            saving = own.channel.unary_unary(SERVICE + "Checkpoint").future(b"", timeout=_CHECKPOINT_TIMEOUT)
            while True:
                try:
                    return MESSAGES["CheckpointResponse"].FromString(saving.result(timeout=1)).path
                except grpc.FutureTimeoutError:
                    own.tables()  # a save may take long, but not on a server that has gone silent
                except grpc.RpcError as failure:
                    if failure.code() in _CONNECTION_FAULTS:
                        raise self.explain(failure) from None
                    own.tables()
                    raise ServerError(f"the Reverb server could not save: {failure.details()}.") from None

    def put(self, table: str, message: bytes, timeout: float | None = None, copies: int = 1) -> None:
        """Insert a message of any size."""
        confirmed: list[int] = []

        def receive(response: bytes) -> int:
            confirmed.extend(MESSAGES["InsertResponse"].FromString(response).keys)
            return len(confirmed)

        rows = np.broadcast_to(np.frombuffer(message, np.uint8), (copies, len(message)))
        self._exchange("InsertStream", encode_rows(table, rows, 1.0), copies, receive, timeout)

    def get(self, table: str, count: int = 1, wait: float = 0.2, timeout: float | None = None) -> list[bytes]:
        """Sample `count` messages, or fewer if the table has none for `wait` seconds."""

        found: list[bytes] = []

        def receive(response: bytes) -> int:
            found.extend(MESSAGES["MergedResponse"].FromString(response).entry.chunk.data.tensor.contents)
            return len(found)

        self.sample(table, count, wait, receive, timeout)
        return list(map(decompress, found))

    def sample(
        self, table: str, count: int, wait: float, receive: Callable[[bytes], int], timeout: float | None = None
    ) -> None:
        """The same for any items. `receive` takes a response, and returns how many have come so far."""
        request = MESSAGES["SampleRequest"](table=table, count=count, timeout={"milliseconds": int(wait * 1000)})
        self._exchange("SampleStream", request.SerializeToString(), count, receive, (timeout or self.timeout) + wait)

    def _connect(self) -> grpc.Channel:
        refuse_if_forked()
        note_use_of_threads()
        if self.key is None:
            return grpc.insecure_channel(self.address, list(_OPTIONS.items()))
        certificate = self.key.certificate.encode()
        credentials = grpc.ssl_channel_credentials(certificate, self.key.secret.encode(), certificate)
        options = _OPTIONS | {"grpc.ssl_target_name_override": SERVER_NAME}
        return grpc.secure_channel(self.address, credentials, list(options.items()))

    def _call(self, method: str, request: bytes, timeout: float | None = None) -> bytes:
        timeout, began = timeout or self.timeout, time.monotonic()
        try:
            return self.channel.unary_unary(SERVICE + method)(request, timeout=timeout)
        except grpc.RpcError as error:
            if time.monotonic() - began > timeout + 2:  # this process was suspended, so the server had no fair chance
                return self._call(method, request, timeout)
            raise self.explain(error) from None
        except ValueError as error:  # another thread has just replaced the channel
            raise self.unreachable(str(error)) from None

    def _exchange(
        self, method: str, request: bytes, count: int, receive: Callable[[bytes], int], timeout: float | None
    ) -> None:
        # The server drops pending work once the requests end, so they stay open until the replies are in.
        requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        requests.put(request)
        timeout, began = timeout or self.timeout, time.monotonic()
        try:
            call = self.channel.stream_stream(SERVICE + method)
            for response in call(iter(requests.get, None), timeout=timeout):
                if receive(response) >= count:
                    break
        except grpc.RpcError as error:
            # Before our own deadline, this status is the server's way to say that the table had no more.
            if error.code() != grpc.StatusCode.DEADLINE_EXCEEDED or time.monotonic() - began > timeout - 0.1:
                raise self.explain(error) from None
        except ValueError as error:
            raise self.unreachable(str(error)) from None
        finally:
            requests.put(None)

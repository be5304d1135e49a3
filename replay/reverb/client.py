"""A client for one Reverb server. Every call has a time limit."""

import atexit
import contextlib
import functools
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from ...runtime.clocks import wait_awake
from ...runtime.errors import TroupeError
from ...runtime.forks import is_forked, note_use_of_threads, refuse_if_forked
from ...runtime.imports import deferred
from ...runtime.keys import SERVER_NAME, Key, refuse_wrong_key
from .protocol import MESSAGES, SERVICE, count_confirmed, decompress, encode_rows, sample_request

os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
if TYPE_CHECKING:
    import grpc
else:  # Most runs have no server.
    grpc = deferred("grpc")

_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
]
_SECONDS_TO_SAVE = 3600
_CONNECTION_FAULTS = ("UNAVAILABLE", "DEADLINE_EXCEEDED", "CANCELLED")


class ServerUnreachableError(TroupeError):
    """A call got no answer, but a later call might."""


class TableLostError(ServerUnreachableError):
    """The server has restarted, and no longer has the table."""


class ServerError(TroupeError):
    """The server answered that it could not do what was asked."""


class Tables(dict[str, Any]):
    """Maps a server's table names to their sizes and counts. `birth` changes whenever the server restarts."""

    birth = b""


class Client:
    """Each client has its own TCP connection, so its calls never wait behind another client's data."""

    def __init__(self, address: str, timeout: float, key: Key | None = None) -> None:
        self.address, self.timeout, self.key = address, timeout, key
        self._channel, self._is_closed = self._connect(), False

    def another(self) -> "Client":
        return Client(self.address, self.timeout, self.key)

    def reconnect(self) -> None:
        """Replaces the connection, since TCP waits longer and longer between retries. Open streams fail."""
        old, self._channel = self._channel, self._connect()
        old.close()

    def close(self) -> None:
        if not is_forked():  # in a forked child, the connection is still the parent's
            self._is_closed = True
            self._channel.close()

    def unreachable(self, cause: str) -> ServerUnreachableError:
        return ServerUnreachableError(f"no answer from the Reverb server at {self.address} ({cause}).")

    def table_lost(self) -> TableLostError:
        return TableLostError(f"the server at {self.address} has restarted, and lost this run's table.")

    @contextlib.contextmanager
    def calling(self) -> Iterator["grpc.Channel"]:
        """Gives the channel, and turns gRPC's errors in the block into Troupe's."""
        refuse_if_forked()
        try:
            yield (channel := self._channel)
        except ValueError as error:
            if self._channel is channel and not self._is_closed:
                raise
            raise self.unreachable(str(error)) from None  # another thread has just closed this channel
        except grpc.RpcError as error:
            code, details = error.code(), error.details()
            if code.name in (*_CONNECTION_FAULTS, "UNKNOWN"):  # UNKNOWN: the connection broke in mid-call
                raise self.unreachable(details) from None
            if code == grpc.StatusCode.NOT_FOUND:
                raise self.table_lost() from None
            raise ServerError(f"the Reverb server at {self.address} answered {code.name}: {details}.") from None

    def call(self, method: str, request: bytes, timeout: float | None = None) -> bytes:
        timeout, began = timeout or self.timeout, time.monotonic()
        try:
            with self.calling() as channel:
                return channel.unary_unary(SERVICE + method)(request, timeout=timeout)
        except ServerUnreachableError:
            if time.monotonic() - began > timeout + 2:  # this process was suspended, so the server had no fair chance
                return self.call(method, request, timeout)
            raise

    def tables(self, timeout: float | None = None) -> Tables:
        response = MESSAGES["InfoResponse"].FromString(self.call("ServerInfo", b"", timeout))
        tables = Tables({table.name: table for table in response.tables})
        tables.birth = response.birth
        return tables

    def table(self, name: str) -> Any:
        if (found := self.tables().get(name)) is None:
            raise self.table_lost()
        return found

    def wait_for(self, condition: Callable[[Tables], Any], timeout: float, failure: str) -> Tables:
        """Waits until the server is up and its tables meet the `condition`, and returns them."""
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            try:
                if condition(tables := self.tables(timeout=2)):
                    return tables
            except ServerUnreachableError:
                refuse_wrong_key(self.address, self.key)
            time.sleep(0.1)
        raise TroupeError(f"waited {timeout:g} s at {self.address}, but {failure}")

    def checkpoint(self) -> str:
        """Has the server save every table, and returns the name of the checkpoint in the server's root folder."""
        with contextlib.closing(self.another()) as own, own.calling() as channel:  # `reconnect` cannot cut this one
            saving = channel.unary_unary(SERVICE + "Checkpoint").future(b"", timeout=_SECONDS_TO_SAVE)
            while True:
                try:
                    return os.path.basename(MESSAGES["CheckpointResponse"].FromString(saving.result(timeout=1)).path)
                except grpc.FutureTimeoutError:
                    own.tables()  # raises if the server has gone silent
                except grpc.RpcError as error:
                    if error.code().name in _CONNECTION_FAULTS:
                        raise
                    own.tables()
                    raise ServerError(f"the Reverb server could not save: {error.details()}.") from None

    def put(self, table: str, message: bytes, timeout: float | None = None, copies: int = 1) -> None:
        """Inserts a message of any size."""
        request = encode_rows(table, np.broadcast_to(np.frombuffer(message, np.uint8), (copies, len(message))), 1.0)
        self._exchange("InsertStream", request, copies, count_confirmed, timeout or self.timeout)

    def get(self, table: str, count: int = 1, wait: float = 0.2, timeout: float | None = None) -> list[bytes]:
        """Samples `count` messages, or fewer if the table has none for `wait` seconds."""
        found: list[bytes] = []

        def receive(response: bytes) -> int:
            found.extend(contents := MESSAGES["MergedResponse"].FromString(response).entry.chunk.data.tensor.contents)
            return len(contents)

        self.sample(table, count, wait, receive, timeout)
        return list(map(decompress, found))

    def sample(
        self, table: str, count: int, wait: float, receive: Callable[[bytes], int], timeout: float | None = None
    ) -> None:
        """Samples any kind of item. `receive` takes each response, and returns the number of items in it."""
        request = sample_request(table, count, int(wait * 1000))
        self._exchange("SampleStream", request, count, receive, (timeout or self.timeout) + wait)

    def _connect(self) -> "grpc.Channel":
        refuse_if_forked()
        note_use_of_threads()
        if self.key is None:
            return grpc.insecure_channel(self.address, _OPTIONS)
        certificate, options = (
            self.key.certificate.encode(),
            [*_OPTIONS, ("grpc.ssl_target_name_override", SERVER_NAME)],
        )
        credentials = grpc.ssl_channel_credentials(certificate, self.key.secret.encode(), certificate)
        return grpc.secure_channel(self.address, credentials, options)

    def _exchange(self, method: str, request: bytes, count: int, receive: Callable[[bytes], int], limit: float) -> None:
        """Sends one request on a stream. The stream stays open for the responses, or the server would drop the work."""
        requests, began = queue.SimpleQueue[bytes | None](), time.monotonic()
        requests.put(request)
        with self.calling() as channel:
            try:
                for response in channel.stream_stream(SERVICE + method)(iter(requests.get, None), timeout=limit):
                    if (count := count - receive(response)) <= 0:
                        break
            except grpc.RpcError as error:
                # Before our own deadline, this status is the server's way to say that the table had no more.
                if error.code() != grpc.StatusCode.DEADLINE_EXCEEDED or time.monotonic() - began > limit - 0.1:
                    raise
            finally:
                requests.put(None)


class Stream:
    """A two-way call that stays open. Its own thread passes each response to `receive`, while it holds `changed`."""

    def __init__(self, client: Client, method: str, receive: Callable[[bytes], object]) -> None:
        self.changed, self._requests = threading.Condition(), queue.SimpleQueue[bytes | None]()
        self._error: Exception | None = None
        with client.calling() as channel:
            self._call = channel.stream_stream(SERVICE + method)(iter(self._requests.get, None))
        self._thread = threading.Thread(target=self._read, args=(client, receive), daemon=True)
        self._thread.start()
        _STREAMS.add(self)

    def send(self, request: bytes) -> None:
        refuse_if_forked()
        self._requests.put(request)

    def wait(self, condition: Callable[[], bool], timeout: float) -> bool:
        refuse_if_forked()
        with self.changed:
            wait_awake(functools.partial(self.changed.wait_for, lambda: bool(self._error) or condition()), timeout)
            if self._error and not condition():
                raise self._error
            return condition()

    def close(self) -> None:
        if not is_forked():
            self._call.cancel()
            self._thread.join(timeout=5)

    def _read(self, client: Client, receive: Callable[[bytes], object]) -> None:
        try:
            with client.calling():
                for response in self._call:
                    with self.changed:
                        receive(response)
                        self.changed.notify_all()
            raise client.unreachable("it closed the stream")
        except Exception as error:  # `wait` raises it
            self._requests.put(None)
            with self.changed:
                self._error = error
                self.changed.notify_all()


_STREAMS: weakref.WeakSet[Stream] = weakref.WeakSet()


@atexit.register
def _close_streams() -> None:
    """Python would end the streams' threads in the middle of gRPC's C++ code, which can abort the process."""
    for stream in list(_STREAMS):
        stream.close()

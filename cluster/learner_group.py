"""Joins the learner processes that make each update together. The first is the leader, and the rest are followers.

Gradients travel through `jax.distributed`. All else goes over a connection from each follower to the leader, since a
collective cannot tell a slow peer from a dead one.
"""

import collections
import contextlib
import json
import math
import multiprocessing
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from pathlib import Path
from typing import Any

import jax
import jaxlib

from ..configs.run import RunConfig
from ..configs.settings import values_of
from ..configs.yaml_text import plain
from ..learners.peers import Peers, Result
from ..replay.reverb.messages import TICK_SECONDS, version
from ..runtime.addresses import is_loopback, split_address
from ..runtime.errors import RoleLostError, RoleSilentError, TroupeError, warn
from ..runtime.keys import Key
from ..runtime.own_user import admit_only_own_user, is_own_user
from ..runtime.users_code import describe
from ..runtime.xla.joining import join_processes, own_gpus, view_of_gpus
from .learner_rank import LearnerRank

_SECONDS_TO_GATHER = 600
_SECONDS_TO_LEAVE = 5
_SECONDS_BETWEEN_HEARTBEATS = 0.25


class PeerConnection:
    """Carries messages between two learners, and notices when the other has gone. Both must prove the same key."""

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
        """Returns the oldest message of this kind, or None. Without a `wait`, waits while the other end lives."""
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


class LearnerGroup(Peers):
    """`connections` go to the followers in order, or to the leader alone."""

    def __init__(self, index: int, count: int, connections: list[PeerConnection]) -> None:
        self.index, self.count, self.connections = index, count, connections
        self._thread = ThreadPoolExecutor(1, "updates")

    def gather(self, value: Any) -> list[Any]:
        if self.index:
            self.tell("gathered", value=value)
            return self.connections[0].take("gathered")["values"]
        values = [value, *(connection.take("gathered")["value"] for connection in self.connections)]
        self.tell("gathered", values=values)
        return values

    def compute(self, call: Callable[[], Result]) -> Result:
        """Computes on another thread. If a peer hangs, that thread stays stuck, and this one is free to save."""
        computing = self._thread.submit(lambda: jax.block_until_ready(call()))
        while not wait([computing], TICK_SECONDS).done:
            self.check()
        if computing.exception():  # a peer's death says more than the collective that failed on it
            time.sleep(5 * TICK_SECONDS)
            self.check()
        return computing.result()

    def tell(self, kind: str, **fields: Any) -> None:
        for connection in self.connections:
            connection.send(kind, **fields)

    def check(self) -> None:
        for connection in self.connections:
            if connection.loss:
                raise connection.loss


@contextlib.contextmanager
def joining(run: RunConfig, config: Any, rank: LearnerRank, key: Key | None) -> Iterator[LearnerGroup]:
    """Joins the other learners before JAX first computes. When the block ends, they are told how."""
    settings = {name: getattr(run, name) for name in ("agent", "env", "learners", "devices")}
    settings = plain({"version": version()} | settings | values_of(config))
    group = LearnerGroup(rank.index, run.learners, [])
    try:
        address = (_follow if rank.index else _lead)(group, run, settings, rank, key)
        gpus = own_gpus(group.gather(view_of_gpus()), group.index, run.devices)
        _close_jax_to_other_users(split_address(address)[0])
        join_processes(address, group.connections[0].own_host, group.count, group.index, run.devices, gpus)
        rank.tell(has_joined=True)
        yield group
    except Exception as error:
        group.tell("failure", cause=describe(error))
        raise
    finally:
        if not rank.index:  # JAX would end a follower that outlived the leader
            group.tell("order", is_over=True)
            for connection in group.connections:
                with contextlib.suppress(RoleLostError):  # which shows that it has left
                    connection.take("nothing", _SECONDS_TO_LEAVE)


def _is_on_one_host(coordinator: str) -> bool:
    """Returns whether the learners meet on loopback under Linux, which can say whose a local connection is."""
    return is_loopback(coordinator) and sys.platform == "linux"


def _close_jax_to_other_users(coordinator: str) -> None:
    """JAX's coordinator and Gloo have no authentication."""
    try:
        if _is_on_one_host(coordinator):
            admit_only_own_user(Path(jaxlib.__file__).parent)
    except OSError as error:
        cure = "Use one learner, with --devices."
        raise TroupeError(f"cannot close JAX's ports to other users: {error}. {cure}") from None


def _lead(group: LearnerGroup, run: RunConfig, settings: dict[str, Any], rank: LearnerRank, key: Key | None) -> str:
    """Waits for every follower, and returns the address that JAX's coordinator is to have."""
    host, port = split_address(rank.coordinator)
    try:
        listener = socket.create_server((host if is_loopback(host) else "", port))
    except OSError as error:
        raise TroupeError(f"the first learner cannot listen at {rank.coordinator}: {error.strerror}.") from None
    joined: dict[int, PeerConnection] = {}
    with listener:
        rank.tell(coordinator=f"{host}:{listener.getsockname()[1]}")
        deadline = time.monotonic() + _SECONDS_TO_GATHER
        while missing := sorted(set(range(1, group.count)) - joined.keys()):
            group.check()
            if time.monotonic() > deadline:
                raise TroupeError(f"waited {_SECONDS_TO_GATHER} s for learner {missing[0]} at {rank.coordinator}.")
            if connection := _accept(listener, key, run.timeout):
                group.connections.append(connection)
                hello = connection.take("hello")
                _check_alike(settings, hello["settings"], hello["index"])
                if hello["index"] not in missing:
                    raise TroupeError(f"two learners have --index {hello['index']}. Give each its own.")
                joined[hello["index"]], connection.title = connection, f"learner {hello['index']}"
    group.connections[:] = [joined[index] for index in sorted(joined)]
    with socket.create_server((group.connections[0].own_host, 0)) as probe:
        address = "{}:{}".format(*probe.getsockname())
    group.tell("joining", address=address)
    return address


def _accept(listener: socket.socket, key: Key | None, timeout: float) -> PeerConnection | None:
    listener.settimeout(1)
    try:
        accepted = listener.accept()[0]
        if _is_on_one_host(listener.getsockname()[0]) and not is_own_user(accepted):
            accepted.close()
            raise TroupeError("another user's process has tried to join the learners, and was turned away.")
        return PeerConnection(accepted, key, timeout, is_listener=True)
    except TimeoutError:
        return None
    except TroupeError as stranger:  # a stranger must not be able to end the run
        warn(str(stranger))
        return None


def _follow(group: LearnerGroup, run: RunConfig, settings: dict[str, Any], rank: LearnerRank, key: Key | None) -> str:
    deadline = time.monotonic() + _SECONDS_TO_GATHER
    while not group.connections:
        try:
            connected = socket.create_connection(split_address(rank.coordinator), run.timeout)
        except OSError as error:
            if time.monotonic() > deadline:
                waited = f"waited {_SECONDS_TO_GATHER} s for learner 0 at {rank.coordinator}"
                raise TroupeError(f"{waited}: {error}.") from None
            time.sleep(2 * TICK_SECONDS)
        else:
            group.connections.append(PeerConnection(connected, key, run.timeout, is_listener=False))
    group.connections[0].title = "learner 0"
    group.tell("hello", index=rank.index, settings=settings)
    return group.connections[0].take("joining")["address"]


def _check_alike(ours: dict[str, Any], theirs: dict[str, Any], index: int) -> None:
    if different := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
        name = different[0]
        raise TroupeError(
            f"learner {index} has {name} {theirs.get(name)}, but learner 0 has {ours.get(name)}. "
            "Start every learner with the same command, but for --index."
        )

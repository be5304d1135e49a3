"""Joins the learner processes that make each update together. The first is the leader, and the rest are followers.

Gradients travel through `jax.distributed`. All else goes over a connection from each follower to the leader, since a
collective cannot tell a slow peer from a dead one.
"""

import contextlib
import socket
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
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
from ..runtime.errors import RoleLostError, TroupeError, warn
from ..runtime.gpus import own_gpus, view_of_gpus
from ..runtime.keys import Key
from ..runtime.own_user import admit_only_own_user, is_own_user
from ..runtime.users_code import describe
from ..runtime.xla.joining import join_processes
from .learner_rank import LearnerRank
from .peer_connection import PeerConnection

_SECONDS_TO_GATHER = 600
_SECONDS_TO_LEAVE = 5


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
        """Compute on another thread. If a peer hangs, that thread stays stuck, and this one is free to save."""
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
    """Join the other learners before JAX first computes. When the block ends, they are told how."""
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
    """Return whether the learners meet on loopback under Linux, which can say whose a local connection is."""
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
    """Wait for every follower, and return the address that JAX's coordinator is to have."""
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

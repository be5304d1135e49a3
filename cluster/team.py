"""Learner processes that make each update together. The first leads: it alone says when to update and to stop.

Gradients travel through `jax.distributed`. All else goes over a line from each follower to the leader, since a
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
from ..replay.reverb import messages
from ..runtime import xla
from ..runtime.addresses import is_loopback, split_address
from ..runtime.errors import TroupeError, warn
from ..runtime.gpus import own_gpus, view_of_gpus
from ..runtime.keys import Key
from ..runtime.own_user import admit_only_own_user, is_own_user
from .control import TICK_SECONDS
from .lines import Line
from .seats import Seat

_SECONDS_TO_GATHER = 600
_SECONDS_TO_LEAVE = 5


class Team(Peers):
    """`lines` go to the followers in order, or to the leader alone."""

    def __init__(self, index: int, count: int, lines: list[Line]) -> None:
        self.index, self.count, self.lines = index, count, lines
        self._thread = ThreadPoolExecutor(1, "updates")

    def gather(self, value: Any) -> list[Any]:
        if self.index:
            self.tell("gathered", value=value)
            return self.lines[0].take("gathered")["values"]
        values = [value, *(line.take("gathered")["value"] for line in self.lines)]
        self.tell("gathered", values=values)
        return values

    def compute(self, call: Callable[[], Result]) -> Result:
        """On another thread, which stays stuck if a peer hangs, while this one saves."""
        computing = self._thread.submit(lambda: jax.block_until_ready(call()))
        while not wait([computing], TICK_SECONDS).done:
            self.check()
        if computing.exception():  # a peer's death says more than the collective that failed on it
            time.sleep(5 * TICK_SECONDS)
            self.check()
        return computing.result()

    def tell(self, kind: str, **fields: Any) -> None:
        for line in self.lines:
            line.send(kind, **fields)

    def check(self) -> None:
        for line in self.lines:
            line.check()


@contextlib.contextmanager
def joining(run: RunConfig, config: Any, seat: Seat, key: Key | None) -> Iterator[Team]:
    """Before JAX first computes. When this ends, the others hear how."""
    settings = {name: getattr(run, name) for name in ("agent", "env", "learners", "devices")}
    settings = plain({"version": messages.version()} | settings | values_of(config))
    team = Team(seat.index, run.learners, [])
    try:
        address = (_follow if seat.index else _lead)(team, run, settings, seat, key)
        gpus = own_gpus(team.gather(view_of_gpus()), team.index, run.devices)
        if _is_on_one_host(split_address(address)[0]):
            _close_jax_to_other_users()
        xla.join_processes(address, team.lines[0].own_host, team.count, team.index, run.devices, gpus)
        seat.tell(has_joined=True)
        yield team
    except Exception as error:
        team.tell("failure", cause=str(error) if isinstance(error, TroupeError) else repr(error))
        raise
    finally:
        if not seat.index:  # JAX would end a follower that outlived the leader
            team.tell("order", is_over=True)
            for line in team.lines:
                line.await_end(_SECONDS_TO_LEAVE)


def _is_on_one_host(coordinator: str) -> bool:
    """And under Linux, which says whose a local connection is."""
    return is_loopback(coordinator) and sys.platform == "linux"


def _close_jax_to_other_users() -> None:
    """Its coordinator and Gloo have no authentication."""
    try:
        admit_only_own_user(Path(jaxlib.__file__).parent)
    except OSError as error:
        raise TroupeError(
            f"cannot close JAX's ports to other users: {error}. Use one learner, with --devices."
        ) from None


def _lead(team: Team, run: RunConfig, settings: dict[str, Any], seat: Seat, key: Key | None) -> str:
    host, port = split_address(seat.coordinator)
    try:
        listener = socket.create_server((host if is_loopback(host) else "", port))
    except OSError as error:
        raise TroupeError(f"the first learner cannot listen at {seat.coordinator}: {error.strerror}.") from None
    seated: dict[int, Line] = {}
    with listener:
        seat.tell(coordinator=f"{host}:{listener.getsockname()[1]}")
        deadline = time.monotonic() + _SECONDS_TO_GATHER
        while missing := sorted(set(range(1, team.count)) - seated.keys()):
            team.check()
            if time.monotonic() > deadline:
                raise TroupeError(f"waited {_SECONDS_TO_GATHER} s for learner {missing[0]} at {seat.coordinator}.")
            if line := _accept(listener, key, run.timeout):
                team.lines.append(line)
                hello = line.take("hello")
                _check_alike(settings, hello["settings"], hello["index"])
                if hello["index"] not in missing:
                    raise TroupeError(f"two learners have --index {hello['index']}. Give each its own.")
                seated[hello["index"]], line.title = line, f"learner {hello['index']}"
    team.lines[:] = [seated[index] for index in sorted(seated)]
    with socket.create_server((team.lines[0].own_host, 0)) as probe:
        address = "{}:{}".format(*probe.getsockname())
    team.tell("joining", address=address)
    return address


def _accept(listener: socket.socket, key: Key | None, timeout: float) -> Line | None:
    listener.settimeout(1)
    try:
        connection = listener.accept()[0]
        if _is_on_one_host(listener.getsockname()[0]) and not is_own_user(connection):
            connection.close()
            raise TroupeError("another user's process has tried to join the learners, and was turned away.")
        return Line(connection, key, timeout, is_listener=True)
    except TimeoutError:
        return None
    except TroupeError as stranger:  # who must not be able to end the run
        warn(str(stranger))
        return None


def _follow(team: Team, run: RunConfig, settings: dict[str, Any], seat: Seat, key: Key | None) -> str:
    deadline = time.monotonic() + _SECONDS_TO_GATHER
    while not team.lines:
        try:
            connected = socket.create_connection(split_address(seat.coordinator), run.timeout)
        except OSError as error:
            if time.monotonic() > deadline:
                raise TroupeError(
                    f"waited {_SECONDS_TO_GATHER} s for learner 0 at {seat.coordinator}: {error}."
                ) from None
            time.sleep(2 * TICK_SECONDS)
        else:
            team.lines.append(Line(connected, key, run.timeout, is_listener=False))
    team.lines[0].title = "learner 0"
    team.tell("hello", index=seat.index, settings=settings)
    return team.lines[0].take("joining")["address"]


def _check_alike(ours: dict[str, Any], theirs: dict[str, Any], index: int) -> None:
    if different := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
        name = different[0]
        raise TroupeError(
            f"learner {index} has {name} {theirs.get(name)}, but learner 0 has {ours.get(name)}. "
            "Start every learner with the same command, but for --index."
        )

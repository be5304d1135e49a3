"""The connections to a run's servers, each of which holds one shard of every table.

A server has two empty tables, its labels, whose names say which run it belongs to and which shard it is.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from ...runtime.errors import TroupeError
from ...runtime.forks import refuse_if_forked
from ...runtime.keys import Key
from .client import Client, Tables
from .server_tables import ServerTable

RUN_ID, SHARD = "id-", "shard-"
Result = TypeVar("Result")


class Servers:
    """`shards` carry items. `control` is a second connection to the first server, for messages and parameters."""

    def __init__(self, addresses: Sequence[str], timeout: float, key: Key | None = None) -> None:
        self.shards = [Client(address, timeout, key) for address in addresses]
        self.control = self.shards[0].another()
        self.address, self.timeout = ",".join(addresses), timeout
        self._threads = ThreadPoolExecutor(len(addresses), "shards")

    def __len__(self) -> int:
        return len(self.shards)

    def each(self, call: Callable[[Client], Result]) -> list[Result]:
        """Calls all shards at once, so that the round trips do not add up."""
        refuse_if_forked()
        return list((self._threads.map if len(self) > 1 else map)(call, self.shards))

    def check_labels(self) -> None:
        """Refuses servers that are not all the shards of one run, in the run's order."""
        held = [client.wait_for(bool, self.timeout, "no server answered there.") for client in self.shards]
        for shard, (client, tables) in enumerate(zip(self.shards, held, strict=True)):
            if label_in(tables, RUN_ID) != label_in(held[0], RUN_ID):
                pair = f"{self.control.address} and {client.address}"
                raise TroupeError(f"{pair} are shards of different runs. Check the addresses.")
            if (place := label_in(tables, SHARD)) != f"{shard} of {len(self)}":
                raise TroupeError(
                    f"{client.address} is shard {place}, but was given as {shard} of {len(self)}. "
                    "Give every shard's address, in the order that the run has them."
                )

    def reconnect(self, shard: int) -> None:
        self.shards[shard].reconnect()
        if shard == 0:
            self.control.reconnect()

    def name(self, shard: int) -> str:
        return "the Reverb server" if len(self) == 1 else f"replay shard {shard}"

    def close(self) -> None:
        for client in (self.control, *self.shards):
            client.close()
        self._threads.shutdown(wait=False, cancel_futures=True)


def labels(run_id: str, shard: int, shards: int) -> list[ServerTable]:
    return [ServerTable(RUN_ID + run_id), ServerTable(f"{SHARD}{shard} of {shards}")]


def label_in(tables: Tables, prefix: str) -> str:
    return next((name.removeprefix(prefix) for name in tables if name.startswith(prefix)), "")

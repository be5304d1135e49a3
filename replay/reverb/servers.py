"""The connections to a run's servers, each of which holds one shard of every table."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from ...runtime.forks import refuse_if_forked
from ...runtime.keys import Key
from .client import Client

Result = TypeVar("Result")


class Servers:
    """`shards` carry items. `control` is a second connection to the first server, for messages and parameters."""

    def __init__(self, addresses: Sequence[str], timeout: float, key: Key | None = None) -> None:
        self.shards = [Client(address, timeout, key) for address in addresses]
        self.control = self.shards[0].another()
        self.address, self.timeout, self.key = ",".join(addresses), timeout, key
        self._threads = ThreadPoolExecutor(len(addresses), "shards")

    def __len__(self) -> int:
        return len(self.shards)

    def each(self, call: Callable[[Client], Result]) -> list[Result]:
        """On all shards at once, so that round trips do not add up."""
        refuse_if_forked()
        return list((self._threads.map if len(self) > 1 else map)(call, self.shards))

    def reconnect(self, shard: int) -> None:
        for client in [self.shards[shard], *([] if shard else [self.control])]:
            client.reconnect()

    def name(self, shard: int) -> str:
        return "the Reverb server" if len(self) == 1 else f"replay shard {shard}"

    def close(self) -> None:
        for client in (self.control, *self.shards):
            client.close()
        self._threads.shutdown(wait=False, cancel_futures=True)

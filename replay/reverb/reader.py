"""Sample items from a table on one Reverb server."""

from typing import Protocol

from .client import Client, Stream
from .protocol import MESSAGES
from .responses import Inbox, Received

_ITEMS_PER_REQUEST = 512  # the server is slower per item on larger requests
_NO_TIMEOUT = {"milliseconds": -1}


class Reading(Protocol):
    @property
    def available(self) -> int:
        """The items that have arrived and not been taken."""

    def request(self, count: int) -> None:
        """See that `count` items are here or on their way."""

    def wait_for(self, count: int, timeout: float) -> bool:
        """Whether `count` items arrived in time. Those that did are kept either way."""

    def take(self, count: int) -> Received: ...

    def close(self) -> None: ...


class Reader:
    def __init__(self, client: Client, table: str, inbox: Inbox) -> None:
        self._table, self.inbox = table, inbox
        self.requested = 0
        self._stream = Stream(client, "SampleStream", inbox.receive)

    @property
    def available(self) -> int:
        return self.inbox.available

    def request(self, count: int) -> None:
        while self.requested < count:
            more = min(count - self.requested, _ITEMS_PER_REQUEST)
            self._stream.send(
                MESSAGES["SampleRequest"](table=self._table, count=more, timeout=_NO_TIMEOUT).SerializeToString()
            )
            self.requested += more

    def wait_for(self, count: int, timeout: float) -> bool:
        self.request(count)
        return self._stream.wait(lambda: self.available >= count, timeout)

    def take(self, count: int) -> Received:
        self.requested -= count
        with self._stream.changed:
            return self.inbox.take(count)

    def close(self) -> None:
        self._stream.close()

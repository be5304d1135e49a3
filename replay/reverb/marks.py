"""Empty tables whose names say which run a server belongs to, and which of its shards it is."""

from collections.abc import Sequence

from ...runtime.errors import TroupeError
from .client import Tables
from .server_tables import ServerTable

_RUN, _SHARD = "id-", "shard-"


def marks(id: str, shard: int, shards: int) -> list[ServerTable]:
    return [ServerTable(_RUN + id, 1), ServerTable(f"{_SHARD}{shard} of {shards}", 1)]


def id_of(tables: Tables) -> str | None:
    return _named(tables, _RUN)


def is_later_shard(tables: Tables) -> bool:
    return not (_named(tables, _SHARD) or "0 ").startswith("0 ")


def check_shards(addresses: Sequence[str], held: Sequence[Tables]) -> None:
    """Refuse servers that are not all the shards of one run, in its order."""
    for shard, (address, tables) in enumerate(zip(addresses, held, strict=True)):
        if id_of(tables) != id_of(held[0]):
            raise TroupeError(f"{addresses[0]} and {address} are shards of different runs. Check the addresses.")
        if (place := _named(tables, _SHARD)) != f"{shard} of {len(addresses)}":
            raise TroupeError(
                f"{address} is shard {place}, but was given as {shard} of {len(addresses)}. "
                "Give every shard's address, in the order that the run has them."
            )


def _named(tables: Tables, prefix: str) -> str | None:
    return next((name.removeprefix(prefix) for name in tables if name.startswith(prefix)), None)

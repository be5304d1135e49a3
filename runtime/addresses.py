"""Reads and checks the addresses of servers, and the names of key files."""

import re
from collections.abc import Sequence

from .errors import TroupeError


def addresses_in(given: str | Sequence[str], advice: str = "", name: str = "replay") -> list[str]:
    """Reads one or several HOST:PORT addresses, given as a list or with commas or spaces between them."""
    text = ",".join(map(str, given)) if isinstance(given, list | tuple) else str(given)
    addresses = text.replace(",", " ").split() or [text]
    for address in addresses:
        match = re.fullmatch(r"(?:[\w.-]+|\[[0-9a-fA-F:]+\]):(\d{1,5})", address)
        if not match or not 0 < int(match[1]) < 65536:
            raise TroupeError(f"{name} '{address}' is not a HOST:PORT address.{advice}")
        if addresses.count(address) > 1:
            raise TroupeError(f"{name} names {address} twice. Each shard needs a server of its own.")
    return addresses


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def is_loopback(host: str) -> bool:
    return host in ("localhost", "::1") or host.startswith("127.")


def check_key_file(name: str) -> None:
    """Refuses a key in place of its file's name, since the name is stored with the run and shown in messages."""
    if "PRIVATE KEY" in name:
        raise TroupeError("--key takes the name of a key file, not what it holds.")

"""From the address that a role was given to all of its run's servers."""

from collections.abc import Sequence

from ..replay.reverb.marks import check_shards
from ..replay.reverb.servers import Servers
from ..runtime.addresses import is_loopback, split_address
from ..runtime.keys import Key


def reach_servers(given: Sequence[str], learners_own: Sequence[str], timeout: float, key: Key | None) -> Servers:
    """One address is enough: the rest are where the learner has them. Port 0 stands for the learner's too."""
    host, port = given[0].rsplit(":", 1)
    if len(given) > 1:
        addresses = list(given)
    else:
        addresses = [seen_from_afar(address, host) for address in learners_own]
        addresses[0] = given[0] if int(port) else addresses[0]
    servers = Servers(addresses, timeout, key)
    try:
        held = [client.wait_for(bool, timeout, "no server answered there.") for client in servers.shards]
        check_shards(addresses, held)
    except BaseException:
        servers.close()
        raise
    return servers


def seen_from_afar(address: str, own_host: str) -> str:
    """An address as other hosts see it, if `own_host` is where it was written down."""
    host, port = split_address(address)
    return f"{own_host}:{port}" if is_loopback(host) else address

"""Opens an agent's tables in memory or on Reverb servers."""

import dataclasses
import functools
import hashlib
from collections.abc import Mapping, Sequence

from ..environments.specs.spec import EnvironmentSpec
from .footprint import check_fits
from .items import Item
from .memory import MemoryQueue, MemoryTable
from .packing import Packer
from .reverb.hosts import Host
from .reverb.paced_tables import PacedShards, RateLimitedTable, tokens_table
from .reverb.server_tables import ServerTable, columns_of, items_table
from .reverb.servers import Servers
from .reverb.table import ReverbTable
from .table_specs import MAIN, TableSpec
from .tables import Table


@dataclasses.dataclass(frozen=True)
class TablePlan:
    """The specs of an agent's tables by name, with the main one first. All hold items like `blank`."""

    specs: Mapping[str, TableSpec]
    blank: Item
    environment: EnvironmentSpec

    def packer(self) -> Packer:
        return Packer(self.blank, self.environment)

    def check_fits(self, on_reverb: bool) -> None:
        check_fits(self.specs.values(), self.packer(), on_reverb)

    @property
    def marker(self) -> str:
        """A name that two processes share only if their tables are alike."""
        tables = [(name, spec.items, spec.sampling) for name, spec in self.specs.items()]
        return "plan-" + hashlib.sha256(repr((tables, self.packer().describe())).encode()).hexdigest()[:16]

    def in_memory(self, seed: Sequence[int]) -> Table:
        if self.specs[MAIN].sampling.pace.consumes:
            return MemoryQueue(self.specs[MAIN], self.packer())
        sides = {
            name: MemoryTable(self.specs[name], self.packer(), [*seed, place])
            for place, name in enumerate(self._side_names, start=1)
        }
        return MemoryTable(self.specs[MAIN], self.packer(), seed, sides)

    def on(self, host: Host, *, joinable: bool = False, items_per_call: int | None = None) -> ReverbTable:
        """Has `host` serve the tables, which then own it. With `items_per_call`, its servers enforce the pace."""
        shard_of = functools.partial(items_table, shards=host.count, columns=columns_of(self.packer()))
        served = [shard_of(self.specs[MAIN].sampling, items_per_call)]
        served += [shard_of(self.specs[name].sampling, name=_on_server(name)) for name in self._side_names]
        if items_per_call and self._needs_tokens(host.count):
            served.append(tokens_table(self.specs[MAIN], items_per_call))
        served += [ServerTable(self.marker, capacity=1)] if joinable else []
        try:
            return self.through(host.serve(served), items_per_call is not None, host, served)
        except BaseException:
            host.close()
            raise

    def through(
        self, servers: Servers, rate_limited: bool, host: Host | None = None, served: Sequence[ServerTable] = ()
    ) -> ReverbTable:
        """Connects to tables that the servers have already."""
        sides = {
            name: ReverbTable(self.specs[name], self.packer(), servers, _on_server(name)) for name in self._side_names
        }
        paced = PacedShards if self._needs_tokens(len(servers)) else RateLimitedTable
        kind = paced if rate_limited else ReverbTable
        return kind(self.specs[MAIN], self.packer(), servers, MAIN, sides, host, served)

    def _needs_tokens(self, shards: int) -> bool:
        return shards > 1 and not self.specs[MAIN].sampling.pace.consumes

    @property
    def _side_names(self) -> list[str]:
        return [name for name in self.specs if name != MAIN]


def _on_server(side_name: str) -> str:
    return f"{MAIN}/{side_name}"

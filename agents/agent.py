"""All that an agent supplies."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

from ..actors.policy import Policy
from ..configs.agent import ActorCriticConfig
from ..learners.recipe import Group, LossInputs, Objective, Prepared, Recipe, merge_metrics
from ..replay.table_specs import MAIN, SideTable, TableSpec, side_rows
from ..runtime.errors import TroupeError
from .addons.normalization import STATISTICS, normalizing_prepare


@dataclasses.dataclass(frozen=True, kw_only=True)
class Agent(Recipe):
    """Parameter groups, objectives and a schedule for the learner; a policy for actors; tables for replay.

    `config` and `networks` are passed on to the policy, every loss and the `prepare` step.
    """

    policy: Policy
    table: TableSpec
    side_tables: Mapping[str, SideTable] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        for field, kind in (("groups", Group), ("objectives", Objective), ("side_tables", SideTable)):
            for name, value in getattr(self, field).items():
                if not isinstance(value, kind):
                    raise TroupeError(
                        f"{field}['{name}'] is a {type(value).__name__}. Wrap it in {kind.__name__}(...)."
                    )
        if not self.side_tables:
            return
        if self.table.sampling.pace.consumes:
            raise TroupeError("an agent that learns from a queue of fresh items cannot have side tables.")
        if MAIN in self.side_tables:
            raise TroupeError(f"'{MAIN}' is the main table's name. Give the side table another.")
        if self.main_rows < 1:
            raise TroupeError(
                f"the shares of {' and '.join(self.side_tables)} leave the main table no part of a batch of "
                f"{self.schedule.batch_size}."
            )

    @property
    def main_rows(self) -> int:
        """The rows of a batch that the side tables leave to the main one."""
        size = self.schedule.batch_size
        return size - sum(side_rows(side, size) for side in self.side_tables.values())

    def extend(
        self,
        *,
        groups: Mapping[str, Group] | None = None,
        objectives: Mapping[str, Objective] | None = None,
        side_tables: Mapping[str, SideTable] | None = None,
        prepare: Callable[..., Prepared] | None = None,
    ) -> Self:
        """Returns this agent with more groups, objectives or side tables, or a `prepare` step before its own.

        A new objective that names one of the agent's trained groups adds its gradient to that group's optimiser step.
        The agent's own parts keep their random keys, so an objective of weight 0 leaves its training as it was.
        """
        added: dict[str, Mapping[str, Any]] = {
            "groups": groups or {},
            "objectives": objectives or {},
            "side_tables": side_tables or {},
        }
        changes: dict[str, Any] = {}
        for kind, new in added.items():
            if taken := sorted(new.keys() & getattr(self, kind).keys()):
                raise TroupeError(f"'{taken[0]}' is among this agent's {kind} already. Choose another name.")
            changes[kind] = {**getattr(self, kind), **{name: _marked_as_added(each) for name, each in new.items()}}
        if prepare:
            both = _in_turn(prepare, self.schedule.prepare)
            # An actor-critic normalises in its own step, which would be too late for the added one.
            is_normalized = isinstance(self.config, ActorCriticConfig) and self.config.normalize_observations
            both = normalizing_prepare(both) if is_normalized and STATISTICS in self.groups else both
            changes["schedule"] = dataclasses.replace(self.schedule, prepare=both)
        return dataclasses.replace(self, **changes)


def _marked_as_added(part: Any) -> Any:
    return dataclasses.replace(part, is_added=True) if isinstance(part, Group | Objective) else part


def _in_turn(first: Callable[..., Prepared], second: Callable[..., Prepared] | None) -> Callable[..., Prepared]:
    if second is None:
        return first

    def prepare(step: LossInputs[Any], config: Any, networks: Any) -> Prepared:
        one = first(step, config, networks)
        if not isinstance(one, Prepared):
            raise TroupeError(f"the added prepare step returned {type(one).__name__}. Return Prepared(batch).")
        two = second(dataclasses.replace(step, batch=one.batch, params={**step.params, **one.params}), config, networks)
        return Prepared(two.batch, {**one.params, **two.params}, merge_metrics(one.metrics, two.metrics))

    return prepare

"""An agent declares its parameters, objectives, policy and tables. An add-on returns one with more of them."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from ..actors.policy import Policy
from ..learners.recipe import (
    AddedPrepare,
    BatchSource,
    Group,
    LossFunction,
    Objective,
    Prepared,
    Recipe,
    Term,
    describe_value,
    name_of,
)
from ..replay.table_specs import MAIN, SideTable, TableSpec, side_rows
from ..runtime.errors import TroupeError, suggestion

_PARTS = {"groups": Group, "objectives": Objective, "side_tables": SideTable, "datasets": BatchSource}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Agent(Recipe):
    """Parameter groups, objectives and a schedule for the learner; a policy for actors; tables for replay.

    `config` and `networks` are passed on to the policy, every loss and every `prepare` step.
    """

    policy: Policy
    table: TableSpec
    side_tables: Mapping[str, SideTable] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        for field, kind in _PARTS.items():
            for name, value in getattr(self, field).items():
                if not isinstance(value, kind):
                    found = describe_value(value)
                    raise TroupeError(f"{field}['{name}'] must be {_call_of(kind)}, not a value of {found}.")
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
        datasets: Mapping[str, BatchSource] | None = None,
        prepare: Callable[..., Prepared] | Sequence[Callable[..., Prepared]] | None = None,
    ) -> Self:
        """Returns this agent with more groups, objectives, side tables or datasets, or `prepare` steps before its own.

        A new objective that names one of the agent's trained groups adds its gradient to that group's optimiser step.
        The agent's own parts keep their random keys, so an objective of weight 0 leaves its training as it was.
        """
        added: dict[str, Any] = dict(zip(_PARTS, (groups, objectives, side_tables, datasets), strict=True))
        for field, new in added.items():
            if taken := sorted(set(new or ()) & getattr(self, field).keys()):
                raise TroupeError(f"'{taken[0]}' is among this agent's {field} already. Choose another name.")
            added[field] = {**getattr(self, field), **{name: _marked_as_added(new[name]) for name in new or ()}}
        first = map(_checked_if_users, dataclasses.replace(self.schedule, prepare=prepare).prepare)
        return dataclasses.replace(self.with_schedule(prepare=[*first, *self.schedule.prepare]), **added)

    def add_term(self, objective: str, loss: LossFunction, groups: Mapping[str, Group] | None = None) -> Self:
        """Returns this agent with `loss` added to one of its objectives, which then also trains the new `groups`.

        The term sees the same inputs as that objective's loss, and its `results`. It stays if `--loss` replaces that.
        """
        if objective not in self.objectives:
            raise TroupeError(f"this agent has no objective '{objective}'.{suggestion(objective, self.objectives)}")
        own, names = self.objectives[objective], list(groups or ())
        longer = dataclasses.replace(own, groups=[*own.groups, *names], terms=[*own.terms, Term(loss, names)])
        return dataclasses.replace(self.extend(groups=groups), objectives={**self.objectives, objective: longer})

    def with_schedule(self, **changes: Any) -> Self:
        """Returns this agent with these fields of its schedule changed."""
        return dataclasses.replace(self, schedule=dataclasses.replace(self.schedule, **changes))


def _call_of(kind: type) -> str:
    """Returns the shortest call that makes one of this class, as in `Group(init)`."""
    needed = [name for name, each in inspect.signature(kind).parameters.items() if each.default is each.empty]
    return f"{kind.__name__}({', '.join(needed)})"


def _checked_if_users(prepare: Callable[..., Prepared]) -> Callable[..., Prepared]:
    return prepare if callable(prepare) and name_of(prepare).startswith("troupe.") else AddedPrepare(prepare)


def _marked_as_added(part: Any) -> Any:
    return dataclasses.replace(part, is_added=True) if isinstance(part, Group | Objective) else part

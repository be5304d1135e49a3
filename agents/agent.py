"""All that an agent supplies."""

from dataclasses import dataclass

from ..actors.policy import Policy
from ..learners.recipe import Recipe
from ..replay.tables import TableSpec


@dataclass(frozen=True, kw_only=True)
class Agent(Recipe):
    """Parameter groups, objectives and a schedule for the learner; a policy for actors; a table for replay.

    `config` and `networks` are passed on to the policy, every loss and the `prepare` step.
    """

    policy: Policy
    table: TableSpec

"""The tables through which the roles of a distributed run coordinate, beside those that every server has."""

from ..replay.reverb.server_tables import ServerTable

TICK_SECONDS = 0.1
_REPORTS_PER_SECOND = 40
EVALUATOR = "evaluator"  # its slot; an actor's is its index

RUN = "run"  # the config and specs
EVALUATING = "evaluating"  # the snapshot to evaluate next, with the run's step count as its version
CALLS = "calls"  # every call so far of the environments' methods
REPORTS = "reports"  # from actors and the evaluator
ROLLOUT_REQUESTS = "rollout_requests"  # each asks for one on-policy rollout

CONTROL_TABLES = [
    *(ServerTable(name, capacity=1) for name in (RUN, EVALUATING, CALLS)),
    *(ServerTable(name, capacity=100_000, queue=True) for name in (REPORTS, ROLLOUT_REQUESTS)),
]


def tick_for(actors: int, timeout: float) -> float:
    """The seconds between a role's reports. They grow with the actors, so that all together keep to one rate."""
    return max(min(actors / _REPORTS_PER_SECOND, timeout / 4), TICK_SECONDS)

"""The tables through which the roles of a distributed run coordinate."""

from ..replay.reverb.server_tables import ServerTable

TICK_SECONDS = 0.1  # how often a process polls for news
EVALUATOR = "evaluator"  # the evaluator's slot; an actor's slot is its index

RUN = "run"  # the run's config and specs
EVALUATING = "evaluating"  # the snapshot to evaluate next, with the run's step count as its version
CALLS = "calls"  # every call of the environments' methods that callbacks have asked for
REPORTS = "reports"  # from actors and the evaluator to the learner
ROLLOUT_REQUESTS = "rollout_requests"  # each asks an actor for one on-policy rollout

CONTROL_TABLES = [
    *(ServerTable(name) for name in (RUN, EVALUATING, CALLS)),
    *(ServerTable(name, capacity=100_000, queue=True) for name in (REPORTS, ROLLOUT_REQUESTS)),
]

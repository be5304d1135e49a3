"""Drive an actor through Troupe's own batch of environments."""

from collections.abc import Callable

from ..environments.batched import BatchedEnvironment
from .actor import Actor


def roll_out(
    actor: Actor,
    environment: BatchedEnvironment,
    steps: int,
    run_steps: int,
    should_stop: Callable[[], object] = lambda: False,
) -> int:
    """Step every environment `steps` times, or until `should_stop`, and return how often.

    All actors have taken `run_steps` before. The items are made, and wait for `actor.flush`.
    """
    taken = 0
    while taken < steps:
        action = actor.act(environment.observation, run_steps + taken * environment.count)
        result = environment.step(action)
        actor.record(result, environment.info)
        taken += 1
        if should_stop():
            break
    actor.make_items()
    return taken

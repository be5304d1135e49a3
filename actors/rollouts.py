"""Drive an actor through Troupe's own batch of environments."""

from collections.abc import Callable, Sequence

from ..configs.run import RunConfig
from ..environments.batched import BatchedEnvironment
from ..environments.calls import Call
from ..environments.opening import open_environment
from ..environments.pure.opening import open_pure
from ..environments.spec import EnvironmentSpec
from .actor import Actor
from .pure_rollouts import PureRollouts

Environments = BatchedEnvironment | PureRollouts


def open_for_rollouts(
    run: RunConfig, count: int, seed: Sequence[int], spec: EnvironmentSpec, calls: Sequence[Call] = ()
) -> Environments:
    """For an actor whose episodes are never saved."""
    pure = open_pure(run, spec)
    return PureRollouts(pure, count, seed) if pure else open_environment(run, count, seed, spec, calls=calls)


def roll_out(
    actor: Actor,
    environment: Environments,
    steps: int,
    run_steps: int,
    should_stop: Callable[[], object] = lambda: False,
) -> int:
    """Step every environment `steps` times, or until `should_stop`, and return how often.

    All actors have taken `run_steps` before. The items are made, and wait for `actor.flush`.
    """
    stopwatch = actor._policy.stopwatch
    if isinstance(environment, PureRollouts):
        with stopwatch.timing("program"):
            actor._play(environment, steps, run_steps)
        should_stop()
        return steps
    actor._writer.follow(environment.calls, environment.closing)
    taken = 0
    with stopwatch.timing("acting"):
        while taken < steps:
            action = actor.act(environment.observation, run_steps + taken * environment.count)
            stopwatch.switch("environment")
            result = environment.step(action)
            stopwatch.switch("acting")
            actor.record(result, environment.info)
            taken += 1
            if should_stop():
                break
    actor.make_items()
    return taken

"""The environments of an actor that only gathers steps."""

from collections.abc import Sequence

from ..configs.run import RunConfig
from ..environments.host.batched import BatchedEnvironment
from ..environments.host.calls import Call
from ..environments.opening import open_environment
from ..environments.pure.opening import open_pure
from ..environments.specs.spec import EnvironmentSpec
from .scanned_rollouts import ScannedRollouts

Environments = BatchedEnvironment | ScannedRollouts


def open_for_rollouts(
    run: RunConfig, count: int, seed: Sequence[int], spec: EnvironmentSpec, calls: Sequence[Call] = ()
) -> Environments:
    """For an actor whose episodes are never saved."""
    pure = open_pure(run, spec)
    if not pure:
        return open_environment(run, count, seed, spec, calls=calls)
    environments = ScannedRollouts(pure, count, seed)
    for call in calls:
        environments.call(call)
    return environments

"""Batches of environments, for tests that need no agent."""

import contextlib

from troupe.environments.host.batched import BatchedEnvironment
from troupe.environments.suites.sources import EnvironmentSource


def batch_of(name, count=2, seed=0, workers=0, timeout=300, **arguments):
    source = EnvironmentSource(name, arguments)
    return contextlib.closing(BatchedEnvironment(source, count, [seed], workers=workers, timeout=timeout))


def play(environment, steps):
    return [environment.step(environment.spec.blank_action(environment.count)) for _ in range(steps)]

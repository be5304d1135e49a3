"""The environments that a run's config describes."""

from collections.abc import Sequence

from ..configs.run import RunConfig
from ..runtime.errors import TroupeError
from .batched import BatchedEnvironment
from .suites import EnvironmentSource


def open_environment(
    run: RunConfig, count: int, seed: Sequence[int], *, render: bool = False, limited: bool = False
) -> BatchedEnvironment:
    """With `limited`, episodes are cut at the evaluation's limit."""
    if run.env is None:
        raise TroupeError("this needs an environment, and the run has none. Add --env ID.")
    return BatchedEnvironment(
        EnvironmentSource(run.env, run.env_args, render),
        count,
        seed,
        workers=0 if render else run.env_workers,
        timeout=run.env_timeout,
        max_episode_steps=run.eval_max_steps if limited else None,
    )

"""The environments that a run's config describes."""

import contextlib
from collections.abc import Sequence

from ..configs.run import RunConfig
from ..runtime.errors import TroupeError
from .host.batched import BatchedEnvironment, make_pool
from .host.calls import Call
from .specs.reading import Reading
from .specs.spaces import MASK
from .specs.spec import EnvironmentSpec
from .suites.atari import is_atari_id
from .suites.registry import UnknownIdError, find_registered
from .suites.sources import EnvironmentSource


def open_environment(
    run: RunConfig,
    count: int,
    seed: Sequence[int],
    spec: EnvironmentSpec | None = None,
    *,
    render: bool = False,
    limited: bool = False,
    calls: Sequence[Call] = (),
) -> BatchedEnvironment:
    """Environments that are read as `spec` says. With `limited`, episodes are cut at the evaluation's limit."""
    return BatchedEnvironment(
        _source(run, spec, render, needs_info=not limited),
        count,
        seed,
        workers=0 if render else run.env_workers,
        timeout=run.env_timeout,
        max_episode_steps=run.eval_max_steps if limited else None,
        calls=calls,
    )


def probe_spec(run: RunConfig, stored: EnvironmentSpec | None = None) -> EnvironmentSpec:
    """The run's spec: a new one, or the stored one if the environment still fits it.

    It also finds at once what would keep the run from making the environment again.
    """
    source = _source(run, stored)
    # Only a new process can show whether the user's script registered an id.
    is_registered_here = not is_atari_id(source.name) and find_registered(source.name) is not None
    workers = 1 if run.env_workers or (run.actors and is_registered_here) else 0
    seeds = [0, 1] if source.is_function and run.eval_episodes else [0]
    try:
        with contextlib.closing(make_pool(source, seeds, workers, run.env_timeout)) as pool:
            return pool.spec
    except UnknownIdError:
        if not is_registered_here:
            raise
        raise TroupeError(
            f"{run.env} is registered in this process only, and actors and env_workers run in others. Name the "
            f"module that registers it too, as in env='MODULE:{run.env}'. If that is your script, put its call of "
            '`train` under `if __name__ == "__main__":`.'
        ) from None


def with_masks_of(run: RunConfig, spec: EnvironmentSpec) -> EnvironmentSpec:
    """A run's spec for another environment, which may give a mask beside its observations where the run's did not."""
    declared = spec.declared()
    if not declared.may_add_mask:
        return spec
    found = probe_spec(run)
    return declared.adding_mask(found.observation[MASK]) if found.adds_mask else declared


def _source(
    run: RunConfig, spec: EnvironmentSpec | None, render: bool = False, needs_info: bool = True
) -> EnvironmentSource:
    if run.env is None:
        raise TroupeError("this needs an environment, and the run has none. Add --env ID.")
    name, task = run.env, run.env.removeprefix("envpool/")
    if render and "mujoco" in str(getattr(find_registered(task), "entry_point", "")):
        name = task  # gymnasium's twin can be drawn in more ways than EnvPool's
    needs_instances = render or bool(run.callbacks or run.info)  # which may call their methods, or read their info
    return EnvironmentSource(name, run.env_args, render, Reading.of(run, spec, needs_info), needs_instances)

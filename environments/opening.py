"""Opens the environments that a run's config describes, and finds their spec."""

import contextlib
import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from ..configs.run import RunConfig
from ..runtime.errors import TroupeError
from ..runtime.user_instances import id_of_instance, user_instance
from .episodes.info import row_of
from .host.adapters import Environment
from .host.batched import BatchedEnvironment, is_simulated, make_pool
from .host.calls import Call
from .host.pools import LocalPool
from .host.simulators import as_vector_env, is_simulator
from .host.vector_pool import autoreset_mode
from .host.wrappers import stacks_frames
from .pure.libraries import library_of
from .pure.opening import adapt_pure
from .specs.conversion import make_spec
from .specs.reading import REPEAT, Reading
from .specs.spaces import MASK, by_path
from .specs.spec import EnvironmentSpec
from .suites.atari import is_atari_id
from .suites.envpool_suite import stacks_grey_frames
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
    """Opens `count` environments that are read as `spec` says. With `limited`, episodes are cut at `eval_max_steps`."""
    source, workers = _source(run, spec, render, needs_info=not limited), 0 if render else run.env_workers
    limit = run.eval_max_steps if limited else None
    return BatchedEnvironment(source, count, seed, workers, run.env_timeout, limit, calls)


def probe_spec(run: RunConfig, stored: EnvironmentSpec | None = None) -> EnvironmentSpec:
    """Returns a new spec for the run, or the stored one if the environment still fits it.

    It also refuses at once an environment that the run could not make as often, or in as many places, as it must.
    """
    source = _source(run, stored)
    # Only a new process can show whether the user's script registered an id.
    is_registered_here = not is_atari_id(source.name) and find_registered(source.name) is not None
    workers = 1 if run.env_workers or (run.actor_processes and is_registered_here) else 0
    may_return_one_object = source.factory is not None and not inspect.isclass(source.factory)
    seeds = [0, 1] if may_return_one_object and run.eval_episodes else [0]
    try:
        with contextlib.closing(make_pool(source, seeds, workers, run.env_timeout)) as pool:
            if run.actors and is_simulated(pool):
                raise TroupeError(
                    f"{run.env} is a simulator, which exists once in a process, and so cannot have --actors. Leave "
                    "that out. It steps while the learner updates anyway; for PPO and PQN, add --policy-lag 1."
                )
            return pool.spec
    except UnknownIdError:
        if not is_registered_here:
            raise
        raise TroupeError(
            f"{run.env} is registered in this process only, and actors and env_workers run in others. Name the "
            f"module that registers it too, as in env='MODULE:{run.env}'. If that is your script, put its call of "
            '`train` under `if __name__ == "__main__":`.'
        ) from None


def spec_of_instance(env: Any, reading: Reading) -> EnvironmentSpec:
    """Returns the spec that `train` would find for a user's instance. It may reset that once."""
    if isinstance(env, EnvironmentSpec):
        return env
    name = id_of_instance(env) or type(env).__name__
    if library_of(env):
        return adapt_pure(env, name, reading).spec
    batch = as_vector_env(env, name)
    if batch is not None and autoreset_mode(batch, default=None) == AutoresetMode.NEXT_STEP:
        raise TroupeError(
            f"{name} spends a step on each reset, which would be learned from as a real one. Make it with "
            "vectorization_mode='sync' and vector_kwargs={'autoreset_mode': gymnasium.vector.AutoresetMode.SAME_STEP}."
        )
    if batch is None or isinstance(batch, SyncVectorEnv):
        return Environment(env if batch is None else env.envs[0], name, reading).settle_spec(keeps_random_state=True)

    def look() -> tuple[Any, Any]:
        observations, info = batch.reset()
        return observations, row_of(info, 0).get(MASK)

    declared = make_spec(batch.single_observation_space, batch.single_action_space, name, reading)
    return reading.spec_for(declared, name, look)


def may_be_a_simulator(run: RunConfig) -> bool:
    """Whether a process may be unable to make the environment twice. Its first instance must then be the one used."""
    if (instance := user_instance(run.env)) is not None:
        return is_simulator(instance)
    return run.env is not None and not run.env_workers and EnvironmentSource(run.env, run.env_args).takes_count


def find_stacks(run: RunConfig, spec: EnvironmentSpec, may_look: bool) -> list[int | None]:
    """Returns, for each array of an observation, the axis along which it stacks an episode's latest frames, or None.

    A stack is known from the code that makes it, or declared by `stack_axes`. With `may_look`, one more environment
    may be made to see its wrappers.
    """
    parts = by_path(spec.observation, "observation")
    images = [path for path, space in parts.items() if space.dtype == np.uint8 and space.is_image]
    images = [path for path in images if len(parts[path].shape) > 2 and parts[path].shape[0] > 1]
    axes = dict.fromkeys(images, 0) if images and _images_are_stacks(run, spec, may_look) else {}
    for path, axis in run.stack_axes.items():
        if path not in parts:
            raise TroupeError(f"stack_axes: there is no part '{path}'. Choose from {', '.join(parts)}.")
        if not -(count := len(parts[path].shape)) <= axis < count:
            raise TroupeError(f"stack_axes: {path} is {parts[path]}, which has no axis {axis}.")
        axes[path] = axis % count
    return list(map(axes.get, parts))


def _images_are_stacks(run: RunConfig, spec: EnvironmentSpec, may_look: bool) -> bool:
    source = _source(run, spec)
    if (instance := user_instance(run.env)) is not None:
        return stacks_frames(instance)
    if source.name.startswith("envpool/"):
        return stacks_grey_frames(source)
    if is_atari_id(source.name):
        return run.env_args.get("frame_stack", 4) is not None
    if not may_look or run.env_workers or source.takes_count:
        return False
    with contextlib.closing(make_pool(source, [0], 0, run.env_timeout)) as pool:
        return isinstance(pool, LocalPool) and stacks_frames(pool.environments[0].instance)


def action_repeat_of(run: RunConfig, spec: EnvironmentSpec) -> int:
    """Returns the steps for which Troupe holds each action. That is 1 if the environment repeats actions itself."""
    if run.env is None or REPEAT not in run.env_args:
        return spec.task_repeat
    return EnvironmentSource(run.env, run.env_args).without_repeat()[1]


def with_masks_of(run: RunConfig, spec: EnvironmentSpec) -> EnvironmentSpec:
    """Adapts a run's spec to another environment, which may give a mask in `info` where the run's own did not."""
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
        name = task  # gymnasium's version of the task can be drawn in more ways than EnvPool's
    needs_instances = render or bool(run.callbacks or run.info)  # a callback may call their methods
    return EnvironmentSource(name, run.env_args, render, Reading.of(run, spec, needs_info), needs_instances)

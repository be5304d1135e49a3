"""`build`: from an agent's name and an environment to its parts."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

from ..configs.agent import OnlineConfig
from ..configs.catalog import canonical_name
from ..configs.layers import Layer, file_layers, settle
from ..configs.run import RunConfig
from ..configs.settings import settings_of
from ..environments.instances import describe_instance, is_instance
from ..environments.opening import open_environment
from ..environments.spaces import EnvironmentSpec
from ..replay.datasets.loading import load_dataset
from ..runtime.errors import TroupeError
from ..runtime.files import PathLike
from ..runtime.seeds import Stream
from ..runtime.xla import prepare_jax
from .blueprint import Blueprint
from .parts import Parts

_RUN_FIELDS = ("env_args", "dataset", "steps", "seed", "devices", "actors", "max_policy_lag", "timeout", "open_server")


def build(
    agent: str | Callable[..., Any], env: Any = None, *, config: PathLike | None = None, **settings: Any
) -> Parts:
    """An agent's parts, with no run folder, log or signal handler.

    `agent` is a name or a factory, and `env` an environment, its id or factory, or an `EnvironmentSpec`.
    `settings` are the agent's fields, and these of a run: `steps`, which schedules follow, `seed`, `env_args`,
    `dataset`, `devices`, `actors`, `max_policy_lag`, `timeout` and `open_server`. They override the YAML file
    `config`, which overrides the preset for the environment's id.
    """
    if unused := sorted(settings.keys() & settings_of(RunConfig).keys() - set(_RUN_FIELDS)):
        instead = " Choose the back end with parts.table(...)." if unused[0] == "replay" else ""
        raise TroupeError(f"{unused[0]} is a setting of `train`, and would do nothing in a loop of your own.{instead}")
    spec = None
    if is_instance(env):
        if "env_args" in settings:
            raise TroupeError("env_args are for making an environment, and this one is made. Leave them out.")
        env, spec = describe_instance(env)
    own = Layer(settings | ({"env": env} if env or spec else {}))
    run, agent_config = settle(canonical_name(agent), [*file_layers(config), own])
    run = dataclasses.replace(run, actors=run.actors if "actors" in settings else 0, launcher="local")
    check_sources(run, agent_config, has_spec=spec is not None)
    prepare_jax(run.devices)
    return Parts(make_blueprint(run, agent_config, spec))


def check_sources(run: RunConfig, config: Any, has_spec: bool) -> None:
    if not run.dataset and not isinstance(config, OnlineConfig):
        raise TroupeError(f"{run.agent} learns from recorded episodes. Add dataset=, with a Minari id or an .npz file.")
    if not (run.dataset or run.env or has_spec):
        raise TroupeError("which environment? Pass one, or its id, as in build('dqn', 'CartPole-v1').")


def make_blueprint(run: RunConfig, config: Any, spec: EnvironmentSpec | None = None) -> Blueprint:
    """Without a `spec`, it makes one environment to read it from."""
    if spec is None and run.env:
        with contextlib.closing(open_environment(run, 1, (run.seed, Stream.ENVIRONMENT))) as probe:
            spec = probe.spec
    if run.dataset:
        dataset = load_dataset(run.dataset, spec, run.env)
        return Blueprint(run, config, dataset.spec, dataset)
    assert spec
    return Blueprint(run, config, spec)

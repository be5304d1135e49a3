"""Looks at the task of `troupe train auto`, and turns its command into that of an ordinary run."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from ...configs.agent import OnlineConfig
from ...configs.auto import AUTO, Task, choose
from ...configs.hyperparameters import describe_hyperparameters
from ...configs.layers import Layer, all_settings, config_type_of
from ...configs.run import RunConfig
from ...configs.settings import settings_of
from ...runtime.errors import TroupeError
from ...runtime.notebooks import say
from ...runtime.user_instances import is_batch, user_instance
from .settings import NO_ENVIRONMENT

_SMALLEST_PICTURE = 36  # pixels on a side


def with_auto_chosen(agent: str, layers: Sequence[Layer], quiet: bool) -> tuple[str, Sequence[Layer]]:
    """Returns the agent that `auto` chooses, and its settings beneath the user's. Any other agent stays as it is."""
    if agent != AUTO:
        return agent, layers
    layers = [_without_auto(layer) for layer in layers]
    known = settings_of(RunConfig) | {"num_envs": settings_of(OnlineConfig)["num_envs"]}
    given: dict[str, Any] = {}
    for layer in layers:
        own = {key: value for key, value in layer.values.items() if _field_of(key) in known}
        for key, value in dataclasses.replace(layer, values=own).convert(known, AUTO).items():
            given[key] = given[key] | value if key in given and isinstance(value, dict) else value
    num_envs = given.pop("num_envs", None)
    named = {_field_of(key) for layer in layers for key in layer.values}
    choice = choose(_task_of(RunConfig(**given), num_envs)._replace(has_core="core" in named))
    if foreign := sorted(named - all_settings(config_type_of(choice.agent, layers)).keys()):
        raise TroupeError(
            f"auto chose {choice.agent}, which has no setting '{foreign[0]}'. Leave that out, or name an agent."
        )
    settings = {name: value for name, value in choice.settings.items() if name not in named}
    if not quiet:
        changes = f" It sets {describe_hyperparameters(settings)}." if settings else ""
        say(f"auto chose {choice.agent}, because {choice.reason}.{changes}")
    return choice.agent, [Layer({"preset": "none", **settings}, "the choice of auto"), *layers]


def _without_auto(layer: Layer) -> Layer:
    values = {key: value for key, value in layer.values.items() if key != "agent" or str(value).lower() != AUTO}
    return dataclasses.replace(layer, values=values)


def _field_of(key: str) -> str:
    return key.partition(".")[0].replace("-", "_")


def _task_of(run: RunConfig, num_envs: int | None) -> Task:
    if not (run.env or run.dataset):
        raise TroupeError(NO_ENVIRONMENT)
    # These load JAX, for which a mistake in the settings need not wait.
    from ...environments.opening import may_be_a_simulator, probe_spec
    from ...environments.specs.reading import Reading
    from ...environments.specs.spaces import flatten
    from ...replay.datasets.loading import load_dataset
    from ...runtime.xla.process import prepare_jax

    task = Task(run.steps, needs_replay=bool(run.hindsight or run.demonstrations), num_envs=num_envs)
    if not (run.dataset or task.needs_replay) and (may_be_a_simulator(run) or is_batch(user_instance(run.env))):
        return task._replace(is_batch=True)  # A simulator may not be made twice in a process.
    prepare_jax(run.devices, run.deterministic)
    spec = probe_spec(run) if run.env else None
    if run.dataset and not (spec and spec.game):
        data = load_dataset(run.dataset, spec, run.env, Reading.of(run), for_cloning=True)
        rewards = {float(extreme(each.rewards)) for each in data.episodes for extreme in (min, max)}
        can_end = any(each.terminated for each in data.episodes)
        spec, task = (
            data.spec,
            task._replace(is_dataset=True, has_rewards=len(rewards) > 1 or (can_end and any(rewards))),
        )
    assert spec
    images = [space for space in flatten(spec.observation, spec.observation) if space.is_image]
    return task._replace(
        is_discrete=spec.is_discrete,
        is_bounded_box=spec.is_bounded_box,
        is_bounded=all(each.is_bounded or not each.is_continuous for each in flatten(spec.action, spec.action)),
        has_pictures=any(sorted(space.shape)[-2] >= _SMALLEST_PICTURE for space in images),
        is_game=spec.game is not None,
    )

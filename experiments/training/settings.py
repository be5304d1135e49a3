"""Settles the configs of a new or resumed run, and refuses settings with which it could not start."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...configs.agent import ActingConfig, OfflineConfig, check_batch_divides
from ...configs.catalog import built_in_base, canonical_name
from ...configs.hyperparameters import Hyperparameters, read_hyperparameters
from ...configs.layers import Layer, all_settings, settle
from ...configs.run import EXPERIENCE_FIELDS, GAME_FIELDS, READING_FIELDS, RunConfig
from ...configs.settings import settings_of, values_of
from ...runtime.errors import TroupeError
from ...runtime.references import references_in, texts_in
from ...runtime.user_instances import is_instance_name, user_instance, width_of
from ..storage.data_records import DATA_FIELDS
from ..storage.logs import read_rows
from ..storage.run_folder import RunFolder
from ..warm_start.settings import settle_warm_start, with_fixed_runs, with_teachers_run

NO_ENVIRONMENT = "which environment? Add --env, as in --env CartPole-v1."
_SET_AT_START: tuple[str, ...] = ("agent", "env", "env_args", "preset", "init_from", "init_checkpoint", "seed")
_SET_AT_START += (*EXPERIENCE_FIELDS, *READING_FIELDS, *GAME_FIELDS)
FIXED_AT_START = tuple(field for field in _SET_AT_START if field not in DATA_FIELDS)  # data may move


def settle_run(agent: str, layers: Sequence[Layer]) -> tuple[RunConfig, Any]:
    """Returns the run's config and the agent's, with paths made absolute and a warm start's settings inherited."""
    run, config = settle(agent, layers)
    if run.init_from and not any(layer.is_stored for layer in layers):
        run, config = settle_warm_start((run, config), layers)
    if not run.dataset and not isinstance(config, ActingConfig):
        in_place = " in place of --demonstrations" if run.demonstrations else ""
        raise TroupeError(
            f"{agent} learns from recorded episodes. Add --dataset{in_place}, with a Minari id or an .npz file."
        )
    if not (run.dataset or run.init_from or run.demonstrations) and isinstance(config, OfflineConfig):
        raise TroupeError(
            f"{agent} starts from recorded episodes. Add --dataset, or to go on online from such a run, --init-from."
        )
    if not run.dataset and not run.env:
        raise TroupeError(NO_ENVIRONMENT)
    run, config = with_fixed_runs(run), with_teachers_run(config)
    _check_reach(run, config)
    if run.learners > 1 and built_in_base(agent):  # before any process starts; the learner checks other agents
        batch_size = getattr(config, "batch_size", config.num_envs * run.actors)
        check_batch_divides(batch_size, run.learners, run.devices)
    if run.key:
        run = dataclasses.replace(run, key=os.path.abspath(run.key))
    for field in DATA_FIELDS:  # so that the run resumes from any folder
        if (name := getattr(run, field)) and Path(name).exists():
            run = dataclasses.replace(run, **{field: os.path.abspath(name)})
    return run, config


def settings_for_instance(instance: object, has_dataset: bool) -> dict[str, Any]:
    """Returns the defaults of a run whose only environment is this object of the user's."""
    if not _keeps_state(instance):
        return {}
    width = {} if has_dataset else {"num_envs": width_of(instance)}
    return width if _is_simulator(instance) else width | {"eval_episodes": 0}


def _keeps_state(instance: object) -> bool:
    """An environment in JAX keeps no state, so one instance of it serves any number of episodes at once."""
    from ...environments.pure.libraries import library_of  # brings numpy, which `--help` does without

    return library_of(instance) is None


def _is_simulator(instance: object) -> bool:
    from ...environments.host.simulators import is_simulator

    return is_simulator(instance)


def _check_reach(run: RunConfig, config: Any) -> None:
    """Refuses a user's one instance if the run needs more, and code that the run's other processes cannot import."""
    if is_instance_name(run.env):
        needs: dict[str, object] = {}
        if (instance := user_instance(run.env)) is not None and _keeps_state(instance):
            width = width_of(instance)
            count = getattr(config, "num_envs", width)
            if width > 1 and count != width:
                raise TroupeError(f"num_envs is {count}, but the {run.env} steps {width} environments.")
            needs_another = run.eval_episodes and not (run.dataset or _is_simulator(instance))
            needs = {"eval_episodes": needs_another, "num_envs": count > width}
        needs |= {"actors": run.actors, "env_workers": run.env_workers, "env_args": run.env_args}
        if name := next((name for name, is_needed in needs.items() if is_needed), None):
            raise TroupeError(
                f"with {name}, Troupe must make environments itself, and it was given one instance. Leave {name} out, "
                "or pass an id, or a function that makes a new environment each time."
            )
    shipped = [run.env] if run.env_workers else []
    if run.actor_processes:
        shipped = [run.env, run.randomize, run.agent, config.network, getattr(config, "core", None)]
        shipped += [*config.add, *texts_in([run.fixed_teams, getattr(config, "teacher", None)])]
    for reference in references_in(values_of(run, config)) if run.has_learner_processes else shipped:
        if reference and "<" in reference:
            raise TroupeError(
                f"other processes cannot import {reference}. Move it from the notebook, lambda or function to the top "
                "level of a module, or run without actors and env_workers."
            )


def settle_resumed(folder: RunFolder, changes: Layer) -> tuple[RunConfig, Any]:
    """Returns the stored configs with `changes` applied, and refuses a change that a resume cannot make."""
    stored = folder.read_config()
    agent = canonical_name(stored.values["agent"])
    before, stored_config = settle_run(agent, [stored])
    changed = changes.convert(all_settings(type(stored_config)), agent)
    if fixed := sorted(changed.keys() & set(FIXED_AT_START)):
        raise TroupeError(f"{changes.spell(fixed[0])} cannot change when a run resumes. Start a new run for that.")
    hyperparameters_named(changes, type(stored_config), agent)
    run, config = settle_run(agent, [stored, changes])
    if run.steps < before.steps and run.steps < (
        taken := max((row["steps"] for row in read_rows(folder.metrics_file)), default=0)
    ):
        raise TroupeError(f"this run has already taken {taken:,} steps, and `steps` is its total. Ask for more.")
    return run, config


def hyperparameters_named(changes: Layer, kind: type, agent: str) -> Hyperparameters:
    """Returns the hyperparameters among `changes`, and refuses any other setting of the agent."""
    own = {key: value for key, value in changes.convert(all_settings(kind), agent).items() if key in settings_of(kind)}
    return read_hyperparameters(dataclasses.replace(changes, values=own), kind, agent, "when a run resumes")

"""`train` and `resume`: settle the config, take the run folder, and start."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ...configs.agent import OfflineConfig, OnlineConfig, check_batch_divides
from ...configs.catalog import built_in_base, canonical_name, config_type
from ...configs.layers import Layer, all_settings, file_layers, settle
from ...configs.numbers import Numbers, read_numbers
from ...configs.run import EXPERIENCE_FIELDS, GAME_FIELDS, READING_FIELDS, RunConfig
from ...configs.settings import settings_of, values_of
from ...runtime.errors import SaveError, SweepError, TroupeError, warn
from ...runtime.files import PathLike
from ...runtime.garbage import collecting_rarely
from ...runtime.interrupts import Interrupts
from ...runtime.lending import is_instance, is_lent, lending, lent_instance, width_of
from ...runtime.notebooks import in_a_notebook
from ...runtime.references import references_in, refuse_while_importing, texts_in
from ...runtime.users_code import showing_users_frames
from ..loops.compiled.cohort import PopulationTooLargeError
from ..storage.data_records import DATA_FIELDS, record_data, with_data_found
from ..storage.logs import read_rows
from ..storage.run_folder import Result, RunFolder, saved_in, unused_path
from ..warm_start.settings import settle_warm_start, with_fixed_runs
from .invocation import Invocation
from .turns import Turns, to_the_end

_SET_AT_START: tuple[str, ...] = ("agent", "env", "env_args", "preset", "init_from", "init_checkpoint", "seed")
_SET_AT_START += (*EXPERIENCE_FIELDS, *READING_FIELDS, *GAME_FIELDS)
FIXED_AT_START = tuple(field for field in _SET_AT_START if field not in DATA_FIELDS)  # data may move


@showing_users_frames
def train(
    agent: str | Callable[..., Any],
    env: Any = None,
    *,
    out: PathLike | None = None,
    config: PathLike | None = None,
    quiet: bool = False,
    **settings: Any,
) -> Result:
    """Train an agent, and return the run's summary.

    `settings` are the fields that `troupe train AGENT --help` lists, with underscores. Those that take a
    `MODULE:NAME` take the function itself too. They override the YAML file `config`, which overrides the preset.
    `env` is an id, a factory, or one instance, which is then the only environment, is not evaluated on, and stays open.
    That instance, or what a factory with an argument `num_envs` returns, may be a gymnasium `VectorEnv`, or a
    simulator in the manner of Isaac Lab, which is evaluated on too.
    """
    with lending(env) as name:
        given = settings if env is None else {"env": name, **settings}
        is_single = name is not env and _keeps_state(env)
        alone = {"num_envs": width_of(env)} if is_single and "dataset" not in settings else {}
        alone |= {"eval_episodes": 0} if is_single and not _is_simulator(env) else {}
        return start(canonical_name(agent), [*file_layers(config), Layer(alone | given)], out, Invocation(quiet))


@showing_users_frames
def resume(folder: PathLike, *, quiet: bool = False, **settings: Any) -> Result:
    """Go on from a run's last checkpoint. `settings` may change how it runs, such as `steps` or `actors`.

    They may also change the agent's numbers that set no shape, such as `learning_rate` or one in `loss_settings`.
    `dataset` and `demonstrations` may name a new place of the same data.
    A run that was given an environment instance needs one again, as `env`.
    """
    with lending(settings.pop("env") if is_instance(settings.get("env")) else None) as name:
        if name and (stored := RunFolder(folder).read_config().values.get("env")) != name:
            raise TroupeError(f"this run's environment is {stored}, and cannot change to an {name}.")
        return restart(folder, Layer(settings), Invocation(quiet))


def settle_run(agent: str, layers: Sequence[Layer]) -> tuple[RunConfig, Any]:
    """The configs of a run that has what it needs to start."""
    run, config = settle(agent, layers)
    if run.init_from and not any(layer.is_stored for layer in layers):
        run, config = settle_warm_start((run, config), layers)
    if not run.dataset and not isinstance(config, OnlineConfig):
        in_place = " in place of --demonstrations" if run.demonstrations else ""
        raise TroupeError(
            f"{agent} learns from recorded episodes. Add --dataset{in_place}, with a Minari id or an .npz file."
        )
    if not (run.dataset or run.init_from or run.demonstrations) and isinstance(config, OfflineConfig):
        raise TroupeError(
            f"{agent} starts from recorded episodes. Add --dataset, or to go on online from such a run, --init-from."
        )
    if not run.dataset and not run.env:
        raise TroupeError("which environment? Add --env, as in --env CartPole-v1.")
    run = with_fixed_runs(run)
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


def _keeps_state(instance: object) -> bool:
    """An environment in JAX keeps none, so one instance serves any number of episodes at once."""
    from ...environments.pure.libraries import library_of  # brings numpy, which `--help` does without

    return library_of(instance) is None


def _is_simulator(instance: object) -> bool:
    from ...environments.host.simulators import is_simulator

    return is_simulator(instance)


def _check_reach(run: RunConfig, config: Any) -> None:
    """Refuse what exists only once, or only in this process, where the run needs more."""
    if is_lent(run.env):
        needs: dict[str, object] = {}
        if (instance := lent_instance(run.env)) is not None and _keeps_state(instance):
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
        shipped += texts_in(run.fixed_teams)
    for reference in references_in(values_of(run, config)) if run.has_learner_processes else shipped:
        if reference and "<" in reference:
            raise TroupeError(
                f"other processes cannot import {reference}. Move it from the notebook, lambda or function to the top "
                "level of a module, or run without actors and env_workers."
            )


def start(agent: str, layers: Sequence[Layer], out: PathLike | None, invocation: Invocation) -> Result:
    return to_the_end(start_in_turns(agent, layers, out, invocation))


def restart(path: PathLike, changes: Layer, invocation: Invocation) -> Result:
    return to_the_end(restart_in_turns(path, changes, invocation))


def start_in_turns(agent: str, layers: Sequence[Layer], out: PathLike | None, invocation: Invocation) -> Turns[Result]:
    refuse_while_importing()
    run, config = settle_run(agent, layers)
    folder = RunFolder(unused_path("runs", run) if out is None else out)
    if in_a_notebook():  # where running a cell again is the way to work
        folder.move_aside_if_used()
    was_there = out is not None and folder.path.exists()
    with invocation.taking_signals() as interrupts, folder.created(run, config):
        try:
            return (yield from _carry_out(folder, run, config, interrupts, invocation))
        except Exception as error:
            with contextlib.suppress(OSError, TroupeError):  # no disk or no folder: the first error says so
                # A sweep counts a seed that fails, even one that has logged nothing.
                is_counted = invocation.is_in_a_sweep and not isinstance(error, PopulationTooLargeError)
                if is_counted or saved_in(folder.checkpoints) or any(read_rows(folder.metrics_file)):
                    _record_failure(folder, error, invocation)
                else:
                    folder.discard(keep_folder=was_there)
            raise


def restart_in_turns(path: PathLike, changes: Layer, invocation: Invocation) -> Turns[Result]:
    refuse_while_importing()
    folder = RunFolder(path)
    run, config = settle_resumed(folder, changes)
    invocation = dataclasses.replace(invocation, given=tuple(_numbers_named(changes, run.agent)))
    with invocation.taking_signals() as interrupts, folder.locked():
        run = with_data_found(folder, run)
        if not saved_in(folder.checkpoints):
            if folder.summary_file.exists():
                raise TroupeError(
                    f"{folder.path} has finished, but its checkpoints are gone, so it cannot go on. Put them back, "
                    f"or train it anew with `troupe train --config {folder.config_file}`."
                )
            rows = sum(1 for _ in read_rows(folder.metrics_file))
            dropped = (
                f", and its {rows} {'rows of metrics are' if rows > 1 else 'row of metrics is'} dropped" if rows else ""
            )
            warn(f"{folder.path} has no checkpoint, so it starts again from step 0{dropped}.")
        starts = folder.count_starts()
        try:
            return (yield from _carry_out(folder, run, config, interrupts, invocation))
        except Exception as error:
            with contextlib.suppress(OSError, TroupeError):  # no disk or no folder: the first error says so
                # A resume that is refused before it begins leaves the run as it was.
                if (invocation.is_in_a_sweep or folder.count_starts() > starts) and not folder.summary_file.exists():
                    _record_failure(folder, error, invocation)
            raise


def fails_only_its_run(error: Exception) -> bool:
    """Whether a sweep counts this error against the run and goes on. Any other, such as a full disk, stops it."""
    return isinstance(error, TroupeError) and not isinstance(error, SaveError | SweepError)


def _record_failure(folder: RunFolder, error: Exception, invocation: Invocation) -> None:
    """A sweep leaves a failed run alone, so an error that stops the whole sweep is not recorded as the run's."""
    if not invocation.is_in_a_sweep or fails_only_its_run(error):
        folder.write_failure(error)


def settle_resumed(folder: RunFolder, changes: Layer) -> tuple[RunConfig, Any]:
    stored = folder.read_config()
    agent = canonical_name(stored.values["agent"])
    before, _ = settle_run(agent, [stored])
    changed = changes.convert(all_settings(config_type(agent)), agent)
    if fixed := sorted(changed.keys() & set(FIXED_AT_START)):
        raise TroupeError(f"{changes.spell(fixed[0])} cannot change when a run resumes. Start a new run for that.")
    _numbers_named(changes, agent)
    run, config = settle_run(agent, [stored, changes])
    if run.steps < before.steps and run.steps < (
        taken := max((row["steps"] for row in read_rows(folder.metrics_file)), default=0)
    ):
        raise TroupeError(f"this run has already taken {taken:,} steps, and `steps` is its total. Ask for more.")
    return run, config


def _numbers_named(changes: Layer, agent: str) -> Numbers:
    kind = config_type(agent)
    own = {key: value for key, value in changes.convert(all_settings(kind), agent).items() if key in settings_of(kind)}
    return read_numbers(dataclasses.replace(changes, values=own), kind, agent, "when a run resumes")


def _carry_out(
    folder: RunFolder, run: RunConfig, config: Any, interrupts: Interrupts, invocation: Invocation
) -> Turns[Result]:
    record_data(folder, run)
    # These load JAX, which mistakes in the config need not wait for.
    with collecting_rarely():
        if run.has_learner_processes and invocation.starts_actors:
            from ..distributed.learner_supervisor import supervise_learners

            return supervise_learners(folder, run, config, interrupts, invocation.quiet)
        from .assembly import carry_out

        return (yield from carry_out(folder, run, config, interrupts, invocation))

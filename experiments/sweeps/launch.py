"""`sweep` checks what it is asked to do, locks its folder, and starts a search or a population."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from ...configs.catalog import name_or_auto
from ...configs.hyperparameters import can_change
from ...configs.layers import Layer, all_settings, file_layers
from ...configs.run import RunConfig
from ...configs.settings import settings_of
from ...configs.sweep import SweepConfig
from ...runtime.errors import RunsDoNotFitError, TroupeError, import_extra
from ...runtime.files import PathLike
from ...runtime.interrupts import Interrupted, Interrupts
from ...runtime.notebooks import say
from ...runtime.references import refer_to
from ...runtime.users_code import showing_users_frames
from ..storage.folder_handle import LOCK, Folder
from ..storage.run_folder import SWEEP, run_name, runs_of_sweep
from ..storage.sweep_file import read_sweep
from ..training.choosing import with_auto_chosen
from ..training.settings import settle_run
from .jobs import InTurn
from .ranking import ONLY_IN_THE_SUMMARY
from .ray_runner import without_ray
from .results import PopulationResult, SweepResult
from .search_space import SearchSpace, make_pruner
from .state import open_state
from .stored_run import flat_settings


@showing_users_frames
def sweep(
    agent: str | Callable[..., Any],
    env: str | Callable[..., Any] | None = None,
    *,
    out: PathLike | None = None,
    config: PathLike | None = None,
    search: Mapping[str, Any] | Literal["auto"] | None = None,
    jobs: int | None = 1,
    **settings: Any,
) -> Any:
    """Train several seeds of several settings, and return a `SweepResult`, or with `population` a `PopulationResult`.

    `search` maps fields to `"LOW..HIGH"`, `"log:LOW..HIGH"` or a list, and `"auto"` takes the agent's own ranges.
    `settings` are what `troupe sweep AGENT --help` lists, such as `seeds`, `trials`, `metric` and `prune`.
    `pruner` may be one of Optuna's pruners itself.
    `jobs` is the number of runs at once, and None as many as the machine has room for, as on the command line.
    Call it again to go on, also with more `seeds`, `trials` or `steps`.
    """
    known = settings_of(SweepConfig)
    own = {name: settings.pop(name) for name in known if name in settings} | {"jobs": jobs}
    if hasattr(own.get("pruner"), "prune"):
        own["pruner"] = refer_to(own["pruner"])
    ranges = known["search"].convert(search, "search") if isinstance(search, str) else dict(search or {})
    options = SweepConfig(search=ranges, **Layer(own).convert(known, "sweep"))
    layers = [*file_layers(config), Layer(settings if env is None else {"env": env, **settings})]
    return run_sweep(name_or_auto(agent), layers, out, options)


def run_sweep(
    agent: str, layers: Sequence[Layer], out: PathLike | None, options: SweepConfig
) -> SweepResult | PopulationResult:
    given = layers
    agent, layers = with_auto_chosen(agent, layers, options.quiet)
    layers, ray = without_ray(agent, layers)
    run, config = settle_run(agent, layers)
    if options.search == "auto":
        options = dataclasses.replace(options, search=_agents_ranges(config, given, options))
    space = SearchSpace(options.searched, config, agent)
    _check_ranking_and_pauses(run, space, options)
    pruner = make_pruner(options.pruner or "median", run) if options.prunes else None
    path = Path("sweeps", run_name(run)) if out is None else Path(out)
    is_taken = path.is_file() or {each.name for each in path.glob("*")} - {LOCK, f".{SWEEP}.partial"}
    if not (stored := read_sweep(path)) and is_taken:
        raise TroupeError(f"{path} already exists and is no sweep. Choose another --out.")
    _refuse_flags_of_searched_fields(agent, config, layers, space, stored.get("given", space.fields) if stored else ())
    if options.population:
        from .copying import check_members_can_copy  # this loads JAX

        check_members_can_copy(agent, layers, space)
    elif options.search:
        import_extra("optuna", "sweep", "--search")
        _check_environment_takes_arguments(agent, layers, space)
    path.mkdir(parents=True, exist_ok=True)
    with (folder := Folder(path)).locked():
        state, layers = open_state(folder, agent, layers, options)
        run, config = settle_run(agent, layers)
        # These load JAX, so a mistake in the settings is reported before them.
        from .choice import choose_runner
        from .population import train_population
        from .study import Study
        from .trials import Trials

        runner = choose_runner(run, config, space.fields, options, ray)
        signals = contextlib.nullcontext() if isinstance(runner, InTurn) else _saving_at_a_signal()
        with signals, contextlib.closing(runner):
            if state.trials:  # only now, so that a command that is refused leaves sweep.json as it was
                state.save(folder)
            study = Study(run, layers, options, space, state, folder, runner)
            if not runner.shows_progress:
                study.say(f"Training {runner.manner}, in {folder.path}")
            try:
                return train_population(study) if options.population else Trials(study, pruner).train()
            except RunsDoNotFitError:
                if not runs_of_sweep(folder.path):  # nothing has trained, so a corrected command may use the folder
                    for each in folder.handle.glob("trial-*"):
                        each.rmdir()
                    (folder.handle / SWEEP).unlink()
                raise


def _agents_ranges(config: Any, layers: Sequence[Layer], options: SweepConfig) -> dict[str, Any]:
    """Return the ranges that the agent's config and its bases declare, but for fields that the user's flags set."""
    ranges, known = dict[str, Any](), settings_of(type(config))
    for kind in reversed(type(config).__mro__):
        ranges |= vars(kind).get("search_ranges", {})
    left_out = {key.replace("-", "_") for layer in layers if layer.file is None for key in layer.values}
    left_out |= {name for name in known if options.population and not can_change(known[name])}
    ranges = {name: each for name, each in ranges.items() if each is not None and name not in left_out}
    if not ranges:
        raise TroupeError("every field that --search auto would tune is set. Leave some out, or name what to search.")
    if not options.quiet:
        size = f"{options.population} members" if options.population else f"{options.trials} trials"
        size += "" if options.population else f" of {options.seeds} seeds each (see --trials and --seeds)"
        say("Searching " + " ".join(f"{name}={each}".replace(" ", "") for name, each in ranges.items()))
        say(f"The sweep has {size}")
    return ranges


@contextlib.contextmanager
def _saving_at_a_signal() -> Iterator[None]:
    """Take signals for runs that get none themselves, since they are in other processes or share one program."""
    try:
        with Interrupts():
            yield
    except Interrupted as interrupt:
        if interrupt.is_urgent:
            raise
        raise Interrupted(interrupt.number, "the same command goes on from where each run was saved.") from None


def _check_ranking_and_pauses(run: RunConfig, space: SearchSpace, options: SweepConfig) -> None:
    if not run.evaluates and ("eval_" in options.metric or options.pauses):
        cure = "Leave out --eval-episodes 0" if run.env else "Add --env"
        other_cure = "" if options.pauses else ", or choose another --metric"
        raise TroupeError(f"a sweep ranks runs by their evaluation. {cure}{other_cure}.")
    if options.metric in ONLY_IN_THE_SUMMARY and (options.pauses or options.whole_curve):
        raise TroupeError(f"{options.metric} is known only at a run's end. Choose a --metric from metrics.jsonl.")
    if not options.pauses:
        return
    what = "a population" if options.population else "pruning"
    if not 0 < run.eval_period < run.steps:
        raise TroupeError(f"{what} decides at evaluations during a run. Set --eval-every between 1 and --steps.")
    if names := space.fields.keys() & {"steps", "eval_every", "eval_episodes"}:
        raise TroupeError(f"{what} compares runs at the same steps, so it cannot search over {min(names)}.")
    if run.has_learner_processes or run.server_address:
        raise TroupeError(f"{what} cannot pause learners in other processes, or a server that was started by hand.")
    if options.population and run.target_return is not None:
        raise TroupeError("a population's members all take the same steps. Leave out --target-return.")


def _refuse_flags_of_searched_fields(
    agent: str, config: Any, layers: Sequence[Layer], space: SearchSpace, allowed: Collection[str]
) -> None:
    """Refuse a flag that the search would override, unless it is among those `allowed` by a stored sweep."""
    for layer in (each for each in layers if each.file is None):
        given = layer.convert(all_settings(type(config)), agent)
        for name, value in (given | flat_settings(given)).items():
            if name not in space.fields or name.partition(".")[0] in allowed:
                continue
            if name not in ("env", "dataset"):
                raise TroupeError(f"{name} is both set, to {value}, and searched over. Leave out one of the two.")
            if value not in space.fields[name]:  # every sweep must be given one of these two fields
                raise TroupeError(f"{name} is set to {value}, which the search lacks. Set it to one of the choices.")


def _check_environment_takes_arguments(agent: str, layers: Sequence[Layer], space: SearchSpace) -> None:
    """Refuse searched `env_args` of which the environment accepts none. One bad value fails only its trial."""
    names = [name for name in space.fields if name.startswith("env_args.") and "env" not in space.fields]
    first, errors = {name: space.examples(name)[0] for name in names}, []
    for values in (first | {name: value} for name in names for value in space.examples(name)):
        from ...environments.opening import probe_spec  # this loads JAX

        try:
            probe_spec(settle_run(agent, [*layers, Layer(values)])[0])
            return
        except TroupeError as error:
            errors.append(error)
    if errors:
        raise TroupeError(f"search: {errors[0]}")

"""`sweep`: check what is asked, take the folder, and start. Every run is an ordinary one, and resumes as those do."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...configs.catalog import canonical_name
from ...configs.layers import Layer, file_layers
from ...configs.settings import settings_of
from ...configs.sweep import SweepConfig
from ...runtime.files import PathLike
from ...runtime.interrupts import Interrupted, Interrupts
from ...runtime.references import refer_to
from ...runtime.users_code import showing_users_frames
from ..loops.compiled.cohort import PopulationTooLargeError
from ..storage.run_folder import SWEEP, RunFolder, slug
from ..storage.sweep_file import read_sweep
from ..training.launch import settle_run
from .checks import check_runs, check_search, refuse_values_of_searched_fields
from .choice import choose_runner
from .jobs import InTurn
from .population import train_population
from .pruning import make_pruner
from .ray_runner import without_ray
from .results import PopulationResult, SweepResult
from .search_space import SearchSpace
from .state import SweepState, refuse_if_no_sweep
from .study import Study
from .trials import Trials


@showing_users_frames
def sweep(
    agent: str | Callable[..., Any],
    env: str | Callable[..., Any] | None = None,
    *,
    out: PathLike | None = None,
    config: PathLike | None = None,
    search: Mapping[str, Any] | None = None,
    jobs: int | None = 1,
    **settings: Any,
) -> Any:
    """Train several seeds of several settings, and return a `SweepResult`, or with `population` a `PopulationResult`.

    `search` maps fields to `"LOW..HIGH"`, `"log:LOW..HIGH"` or a list. `settings` are what `troupe sweep AGENT --help`
    lists, such as `seeds`, `trials`, `metric` and `prune`. `pruner` may be one of Optuna's pruners itself.
    `jobs` is the number of runs at once, and None as many as the machine has room for, as on the command line.
    Call it again to go on, also with more `seeds`, `trials` or `steps`.
    """
    known = settings_of(SweepConfig)
    own = {name: settings.pop(name) for name in known if name in settings} | {"jobs": jobs}
    if hasattr(own.get("pruner"), "prune"):
        own["pruner"] = refer_to(own["pruner"])
    options = SweepConfig(search=dict(search or {}), **Layer(own).convert(known, "sweep"))
    layers = [*file_layers(config), Layer(settings if env is None else {"env": env, **settings})]
    return run_sweep(canonical_name(agent), layers, out, options)


def run_sweep(
    agent: str, layers: Sequence[Layer], out: PathLike | None, options: SweepConfig
) -> SweepResult | PopulationResult:
    layers, ray = without_ray(agent, layers)
    run, config = settle_run(agent, layers)
    space = SearchSpace(options.search, config, agent)
    check_runs(run, space, options)
    pruner = make_pruner(options.pruner or "median", run) if options.prunes else None
    folder = (
        Path("sweeps", f"{slug(agent)}-{slug(run.env or Path(str(run.dataset)).stem)}") if out is None else Path(out)
    )
    refuse_if_no_sweep(folder)
    began_with = read_sweep(folder).get("given", space.fields) if (folder / SWEEP).exists() else ()
    refuse_values_of_searched_fields(agent, layers, space, began_with)
    check_search(agent, layers, space, options)
    folder.mkdir(parents=True, exist_ok=True)
    with (held := RunFolder(folder)).locked():
        state = SweepState(held, agent, layers, options)
        run, config = settle_run(agent, state.layers)
        runner = choose_runner(run, config, space.fields, options, ray)
        signals = contextlib.nullcontext() if isinstance(runner, InTurn) else _saving_at_a_signal()
        with signals, contextlib.closing(runner):
            if state.trials:  # only now, so that a command that is refused leaves the plan as it was
                state.save()
            study = Study(agent, run, options, space, state, held, runner)
            if not runner.shows_progress:
                study.say(f"Training {runner.manner}, in {held.path}")
            try:
                return train_population(study) if options.population else Trials(study, pruner).carry_out()
            except PopulationTooLargeError:
                state.forget_if_unbegun()
                raise


@contextlib.contextmanager
def _saving_at_a_signal() -> Iterator[None]:
    """Runs in other processes, or in one program, get no signal, so the sweep takes it for them."""
    try:
        with Interrupts():
            yield
    except Interrupted as interrupt:
        if interrupt.is_urgent:
            raise
        raise Interrupted(interrupt.number, "the same command goes on from where each run was saved.") from None

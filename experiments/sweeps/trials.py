"""Several seeds for each of several settings. Every run is an ordinary run folder, so a sweep resumes as they do."""

import contextlib
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...configs.catalog import canonical_name, config_type
from ...configs.layers import Layer, all_settings, file_layers
from ...configs.settings import Setting, values_of
from ...configs.yaml_text import dump_yaml
from ...runtime.errors import TroupeError
from ...runtime.files import PathLike, write_atomically
from ...runtime.interrupts import Interrupted, Interrupts
from ..loops.compiled.cohort import PopulationTooLargeError
from ..results.comparison import text_table
from ..storage.run_folder import RunFolder, slug
from ..training.launch import settle_run
from .choice import choose_runner
from .jobs import InTurn
from .schedule import Schedule
from .search_space import SearchSpace
from .state import SweepState, refuse_if_no_sweep

MOST_SEEDS, MOST_TRIALS = 1_000, 10_000


@dataclass(frozen=True)
class SweepResult:
    """Its text is a table of the trials, best first.

    Each trial has `values`, the `returns` of its seeds, and their mean as `score`. A seed that failed has None as its
    return. Its trial has None as its score, and the first error as `failure`.
    """

    trials: list[dict[str, Any]]
    best_config: Path

    def __str__(self) -> str:
        return f"{_table(self.trials)}\nBest config: {self.best_config}"


def sweep(
    agent: str | Callable[..., Any],
    env: str | Callable[..., Any] | None = None,
    *,
    out: PathLike | None = None,
    config: PathLike | None = None,
    seeds: int = 3,
    search: Mapping[str, Any] | None = None,
    trials: int = 20,
    jobs: int | None = 1,
    vectorize: bool | None = None,
    quiet: bool = False,
    **settings: Any,
) -> SweepResult:
    """`search` maps fields to `"LOW..HIGH"`, `"log:LOW..HIGH"` or a list. Call it again to go on.

    `jobs` is the number of runs at once, and None as many as the machine has room for, as on the command line.
    `vectorize` makes one program of a trial's seeds, on an environment written in JAX.
    """
    jobs = None if jobs is None else Setting("jobs", int, 1, {"at_least": 1}).convert(jobs, "jobs")
    seeds, trials = (
        Setting(name, int, 1, {"at_least": 1}).convert(n, name) for name, n in (("seeds", seeds), ("trials", trials))
    )
    layers = [*file_layers(config), Layer(settings if env is None else {"env": env, **settings})]
    return run_sweep(canonical_name(agent), layers, out, seeds, search or {}, trials, quiet, jobs, vectorize)


def run_sweep(
    agent: str,
    layers: Sequence[Layer],
    out: PathLike | None,
    seeds: int,
    search: Mapping[str, Any],
    trials: int,
    quiet: bool,
    jobs: int | None,
    vectorize: bool | None,
) -> SweepResult:
    for name, count, most in (("seeds", seeds, MOST_SEEDS), ("trials", trials, MOST_TRIALS)):
        if count > most:
            raise TroupeError(
                f"a sweep has at most {most:,} {name}, not {count:,}. For more, run several sweeps, each with its own "
                "--seed and --out."
            )
    run, _ = settle_run(agent, layers)
    if run.env is None:
        raise TroupeError("a sweep ranks runs by their evaluation. Add --env.")
    if run.eval_episodes == 0:
        raise TroupeError("a sweep ranks runs by their evaluation. Leave out --eval-episodes 0.")
    space = SearchSpace(search, all_settings(config_type(agent)), agent)
    folder = Path("sweeps", f"{slug(agent)}-{slug(run.env)}") if out is None else Path(out)
    refuse_if_no_sweep(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with (held := RunFolder(folder)).locked():
        state = SweepState(held, agent, layers, search, seeds)
        layers, done = state.layers, state.trials
        run, config = settle_run(agent, layers)
        most_runs = seeds * (max(trials, len(done)) if search else 1)
        runner = choose_runner(run, config, space.fields, seeds, most_runs, jobs, vectorize, quiet)
        schedule = Schedule(state, space, agent, held, range(run.seed, run.seed + seeds), trials, quiet)
        signals = contextlib.nullcontext() if isinstance(runner, InTurn) else _saving_at_a_signal()
        with signals, contextlib.closing(runner):
            try:
                schedule.carry_out(runner)
            except PopulationTooLargeError:
                state.forget_if_unbegun()
                raise
        best = max(done, key=_rank)
        if best["score"] is None:
            raise TroupeError(
                f"no trial finished all of its seeds, so there is no best config.\n{_table(done)}\n"
                f"The first failure: {done[0]['failure']}"
            )
        run, config = settle_run(agent, [*layers, Layer(best["values"])])
        write_atomically(held.handle / "best.yaml", dump_yaml(values_of(run, config)))
    return SweepResult(done, held.path / "best.yaml")


@contextlib.contextmanager
def _saving_at_a_signal() -> Iterator[None]:
    """Runs in other processes, or in a population, get no signal, so the sweep takes it for them."""
    try:
        with Interrupts():
            yield
    except Interrupted as interrupt:
        if interrupt.is_urgent:
            raise
        raise Interrupted(interrupt.number, "the same command goes on from where each run was saved.") from None


def _rank(trial: Mapping[str, Any]) -> tuple[bool, int, float]:
    """Higher is better. A trial that lost a seed comes after all that lost none, whatever its other seeds scored."""
    finished = [each for each in trial["returns"] if each is not None]
    return trial["score"] is not None, len(finished), statistics.fmean(finished or [0])


def _table(trials: Sequence[Mapping[str, Any]]) -> str:
    def show(value: Any) -> str:
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    rows = [["trial", "return", "each seed", *trials[0]["values"]]]
    for number, trial in sorted(enumerate(trials), key=lambda pair: _rank(pair[1]), reverse=True):
        returns = trial["returns"]
        failed = f"{returns.count(None)} of {len(returns)} failed" if returns else "failed"
        each_seed = " ".join("failed" if each is None else show(each) for each in returns)
        score = failed if trial["score"] is None else show(trial["score"])
        rows.append([str(number), score, each_seed, *map(show, trial["values"].values())])
    return text_table(rows)

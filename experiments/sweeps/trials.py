"""Several seeds for each of several settings. Every run is an ordinary run folder, so a sweep resumes as they do."""

import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...configs.catalog import canonical_name, config_type
from ...configs.layers import Layer, all_settings, file_layers
from ...configs.settings import Setting, values_of
from ...configs.yaml_text import dump_yaml
from ...runtime.errors import SaveError, TroupeError
from ...runtime.files import PathLike, write_atomically
from ..invocation import Invocation
from ..launch import restart, settle_run, start
from ..storage.run_folder import RunFolder, slug
from .search_space import SearchSpace
from .state import SweepState, refuse_if_no_sweep


@dataclass(frozen=True)
class SweepResult:
    """Its text is a table of the trials, best first."""

    trials: list[dict[str, Any]]  # each has `values`, the `returns` of its seeds, and their mean as `score`
    best_config: Path

    def __str__(self) -> str:
        def show(value: Any) -> str:
            return f"{value:.4g}" if isinstance(value, float) else str(value)

        rows = [["trial", "return", "each seed", *self.trials[0]["values"]]]
        for number, trial in sorted(enumerate(self.trials), key=lambda pair: -_rank(pair[1])):
            score = "failed" if trial["score"] is None else show(trial["score"])
            rows.append(
                [str(number), score, " ".join(map(show, trial["returns"])), *map(show, trial["values"].values())]
            )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([*lines, f"Best config: {self.best_config}"])


def sweep(
    agent: str | Callable[..., Any],
    env: str | Callable[..., Any] | None = None,
    *,
    out: PathLike | None = None,
    config: PathLike | None = None,
    seeds: int = 3,
    search: Mapping[str, Any] | None = None,
    trials: int = 20,
    quiet: bool = False,
    **settings: Any,
) -> SweepResult:
    """`search` maps fields to `"LOW..HIGH"`, `"log:LOW..HIGH"` or a list. Call it again to go on."""
    seeds, trials = (
        Setting(name, int, 1, {"at_least": 1}).convert(n, name) for name, n in (("seeds", seeds), ("trials", trials))
    )
    layers = [*file_layers(config), Layer(settings if env is None else {"env": env, **settings})]
    return run_sweep(canonical_name(agent), layers, out, seeds, search or {}, trials, quiet)


def run_sweep(
    agent: str,
    layers: Sequence[Layer],
    out: PathLike | None,
    seeds: int,
    search: Mapping[str, Any],
    trials: int,
    quiet: bool,
) -> SweepResult:
    run, _ = settle_run(agent, layers)
    if run.env is None:
        raise TroupeError("a sweep ranks runs by their evaluation. Add --env.")
    if run.eval_episodes == 0:
        raise TroupeError("a sweep ranks runs by their evaluation. Leave out --eval-episodes 0.")
    space = SearchSpace(search, all_settings(config_type(agent)), agent)
    folder = Path("sweeps", f"{slug(agent)}-{slug(run.env)}") if out is None else Path(out)
    refuse_if_no_sweep(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with RunFolder(folder).locked():
        state = SweepState(folder, agent, layers, search, seeds)
        layers, done = state.layers, state.trials
        run, _ = settle_run(agent, layers)
        for number in range(max(trials, len(done))):
            if number == len(done):
                if space.is_exhausted(done):
                    if search and not quiet:
                        print(f"Every combination has been tried, after {len(done)} trials.", file=sys.stderr)
                    break
                done.append({"values": space.suggest(done, run.seed), "returns": [], "score": None})
                state.save()
            trial = done[number]
            if trial["score"] is None and "failure" not in trial:
                own = [*layers, Layer(trial["values"])]
                _run_trial(agent, own, trial, folder / f"trial-{number:03d}", range(run.seed, run.seed + seeds), quiet)
                state.save()
    best = max(done, key=_rank)
    if best["score"] is None:
        raise TroupeError(f"every trial failed. The first: {best['failure']}")
    run, config = settle_run(agent, [*layers, Layer(best["values"])])
    write_atomically(folder / "best.yaml", dump_yaml(values_of(run) | values_of(config)))
    return SweepResult(done, folder / "best.yaml")


def _run_trial(agent: str, layers: list[Layer], trial: dict[str, Any], folder: Path, seeds: range, quiet: bool) -> None:
    returns = []
    for seed in seeds:
        run = RunFolder(folder / f"seed-{seed}")
        try:
            if run.config_file.exists():
                result = run.read_summary() or restart(run.path, Layer({}), Invocation(quiet))
            else:
                result = start(agent, [*layers, Layer({"seed": seed})], run.path, Invocation(quiet))
        except TroupeError as error:
            # Searched values may be refused, or break a run. A full disk is no fault of theirs.
            if not trial["values"] or isinstance(error, SaveError):
                raise
            print(f"warning: {folder.name} failed: {error}", file=sys.stderr)
            trial["failure"] = str(error)
            return
        returns.append(result.eval_return or 0.0)
    trial["returns"], trial["score"] = returns, statistics.fmean(returns)


def _rank(trial: dict[str, Any]) -> float:
    return -float("inf") if trial["score"] is None else trial["score"]

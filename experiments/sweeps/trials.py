"""Several seeds for each of several settings. Every run is an ordinary run folder, so a sweep resumes as they do."""

import json
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...configs.catalog import BUILT_IN, canonical_name, config_type
from ...configs.layers import Layer, all_settings, file_layers, values_before
from ...configs.settings import Setting, values_of
from ...configs.yaml_text import dump_yaml, plain
from ...runtime.errors import SaveError, TroupeError
from ...runtime.files import PathLike, write_atomically
from ..invocation import Invocation
from ..launch import restart, settle_run, start
from ..storage.run_folder import FORMAT_VERSION, RunFolder, check_format, slug
from .search_space import SearchSpace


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
    run, config = settle_run(agent, layers)
    if run.env is None:
        raise TroupeError("a sweep ranks runs by their evaluation. Add --env.")
    space = SearchSpace(search, all_settings(config_type(agent)), agent) if search else None
    folder = Path("sweeps", f"{slug(agent)}-{slug(run.env)}") if out is None else Path(out)
    layers = [*_defaults_at_its_start(agent, folder), *layers]
    run, config = settle_run(agent, layers)
    plan = plain({"search": search, "seeds": seeds, **values_of(run), **values_of(config)})
    state = _read_state(folder, plan)
    folder.mkdir(parents=True, exist_ok=True)
    with RunFolder(folder).locked():
        state = _read_state(folder, plan)
        done = state["trials"]
        for number in range(max(trials if space else 1, len(done))):
            if number == len(done):
                done.append({"values": space.suggest(done, run.seed) if space else {}, "returns": [], "score": None})
                write_atomically(folder / "sweep.json", json.dumps(state, indent=1))
            trial = done[number]
            if trial["score"] is None and "failure" not in trial:
                own = [*layers, Layer(trial["values"])]
                _run_trial(agent, own, trial, folder / f"trial-{number:03d}", range(run.seed, run.seed + seeds), quiet)
                write_atomically(folder / "sweep.json", json.dumps(state, indent=1))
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


def _defaults_at_its_start(agent: str, folder: Path) -> list[Layer]:
    """So that the later runs of a stored sweep can be compared with its first ones."""
    stored = _stored_state(folder)
    if stored is None:
        return []
    began_without_presets = agent not in BUILT_IN and not stored.get("inherits_presets")
    return [Layer(values_before(agent, () if began_without_presets else stored["plan"]))]


def _stored_state(folder: Path) -> dict[str, Any] | None:
    file = folder / "sweep.json"
    if not file.exists():
        return None
    try:
        state = json.loads(file.read_bytes())
        check_format(state["format"], folder)
    except (ValueError, KeyError):
        raise TroupeError(f"{file} is damaged. Its runs are whole, but the sweep needs another --out.") from None
    return state


def _read_state(folder: Path, plan: dict[str, Any]) -> dict[str, Any]:
    state = _stored_state(folder)
    if state is None:
        if folder.exists() and any(entry.name != ".lock" for entry in folder.iterdir()):
            raise TroupeError(f"{folder} already exists and is no sweep. Choose another --out.")
        return {"format": FORMAT_VERSION, "inherits_presets": True, "plan": plan, "trials": []}
    for key, value in (state["plan"] | plain(values_before(plan["agent"], state["plan"]))).items():
        if plan.get(key) != value:
            raise TroupeError(f"the sweep in {folder} has {key} {value}, not {plan.get(key)}. Choose another --out.")
    if all("failure" in trial for trial in state["trials"]):
        state["trials"] = []  # the fault lay outside the search, and may have been mended
    return state


def _rank(trial: dict[str, Any]) -> float:
    return -float("inf") if trial["score"] is None else trial["score"]

"""Declares the settings of a sweep itself. Its runs have the usual ones."""

from dataclasses import dataclass
from typing import Any, Literal

from ..runtime.errors import TroupeError
from .settings import setting

MOST_SEEDS, MOST_TRIALS = 1_000, 10_000


@dataclass(frozen=True, kw_only=True)
class SweepConfig:
    seeds: int = setting(3, at_least=1)
    """Runs for each trial, at most 1,000, with seeds counting up from --seed."""
    search: dict[str, str | list[Any]] | Literal["auto"] = setting({})
    """auto for the agent's own ranges; or FIELD=LOW..HIGH, FIELD=log:LOW..HIGH or FIELD=[A,B,C], where a field may be
    loss_settings.KEY or env_args.KEY."""
    trials: int = setting(20, at_least=1)
    """Settings to try, when searching; at most 10,000."""
    metric: str = setting("eval_return")
    """The key of metrics.jsonl or summary.json by which trials are ranked."""
    minimize: bool = setting(False)
    """Rank a lower metric above a higher."""
    whole_curve: bool = setting(False)
    """Rank by the metric's mean over the run, in place of its last value."""
    prune: bool = setting(False)
    """Stop trials that fall behind, after 1, 2, 4, 8, ... evaluations."""
    pruner: str | None = setting(None)
    """Prune with median (the default), halving, hyperband or MODULE:NAME."""
    population: int | None = setting(None, at_least=2, at_most=MOST_SEEDS)
    """Population-based training, with this many members."""
    replace_share: float = setting(0.25, at_least=0, at_most=0.5)
    """Share of a population that copies better members at each evaluation."""
    rerun: bool = setting(True)
    """Train the winner of a search again, on as many fresh seeds."""
    jobs: int | None = setting(None, at_least=1)
    """Runs at once; by default as many as cores and memory allow."""
    vectorize: bool | None = setting(None)
    """Run a trial's seeds as one program, on an environment in JAX; by default on an accelerator."""
    quiet: bool = setting(False)
    """Show no progress."""

    def __post_init__(self) -> None:
        for name, count, most in (("seeds", self.seeds, MOST_SEEDS), ("trials", self.trials, MOST_TRIALS)):
            if count > most:
                raise TroupeError(
                    f"a sweep has at most {most:,} {name}, not {count:,}. For more, run several sweeps, each with its "
                    "own --seed and --out."
                )
        if self.pauses and not self.search:
            raise TroupeError("pruning and populations choose among settings. Add --search.")
        if self.population and (self.prunes or self.trials != SweepConfig.trials):
            raise TroupeError("a population has members in place of trials. Leave out --prune, --pruner and --trials.")
        if not self.population and self.replace_share != SweepConfig.replace_share:
            raise TroupeError("replace_share does nothing without a population. Add --population N.")

    @property
    def searched(self) -> dict[str, str | list[Any]]:
        """The search, once `auto` has been replaced by the agent's ranges."""
        assert self.search != "auto"
        return self.search

    @property
    def prunes(self) -> bool:
        return self.prune or self.pruner is not None

    @property
    def pauses(self) -> bool:
        """Whether runs wait at evaluations for the sweep to decide about them."""
        return self.prunes or self.population is not None

"""Launch runs, and use what they leave behind."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..actors.game_policy import GamePolicy as GamePolicy
    from ..actors.trained_policy import TrainedPolicy as TrainedPolicy
    from .advice.checking import Check as Check
    from .advice.checking import check as check
    from .advice.diagnosing import Diagnosis as Diagnosis
    from .advice.diagnosing import diagnose as diagnose
    from .advice.findings import Finding as Finding
    from .logged.datasets import Dataset as Dataset
    from .logged.datasets import load_dataset as load_dataset
    from .logged.estimating import ReturnEstimate as ReturnEstimate
    from .logged.estimating import estimate as estimate
    from .logged.importing import Imported as Imported
    from .logged.importing import import_table as import_table
    from .reports.reporting import report as report
    from .results.comparing import compare as compare
    from .results.comparison import Comparison as Comparison
    from .results.evaluating import evaluate as evaluate
    from .results.export import export_policy as export_policy
    from .results.failures import failed_update as failed_update
    from .results.loading import load_policy as load_policy
    from .results.matches import Match as Match
    from .results.matches import Record as Record
    from .results.players import PairedEvaluation as PairedEvaluation
    from .results.plotting import plot as plot
    from .results.plotting import plot_figure as plot_figure
    from .results.recording import record as record
    from .storage.logs import Logger as Logger
    from .storage.run_folder import Result as Result
    from .sweeps.launch import sweep as sweep
    from .sweeps.results import PopulationResult as PopulationResult
    from .sweeps.results import SweepResult as SweepResult
    from .training.callbacks import LiveRun as LiveRun
    from .training.launch import resume as resume
    from .training.launch import train as train
    from .training.own_runs import save_run as save_run

# Each module is imported on first use, so that the command line answers before JAX has loaded.
_NAMES = {
    ".advice.checking": ["Check", "check"],
    ".advice.diagnosing": ["Diagnosis", "diagnose"],
    ".advice.findings": ["Finding"],
    ".logged.datasets": ["Dataset", "load_dataset"],
    ".logged.estimating": ["ReturnEstimate", "estimate"],
    ".logged.importing": ["Imported", "import_table"],
    ".reports.reporting": ["report"],
    ".results.comparing": ["compare"],
    ".results.comparison": ["Comparison"],
    ".results.export": ["GamePolicy", "TrainedPolicy", "export_policy"],
    ".results.evaluating": ["evaluate"],
    ".results.failures": ["failed_update"],
    ".results.loading": ["load_policy"],
    ".results.players": ["PairedEvaluation"],
    ".results.matches": ["Match", "Record"],
    ".results.plotting": ["plot", "plot_figure"],
    ".results.recording": ["record"],
    ".storage.logs": ["Logger"],
    ".storage.run_folder": ["Result"],
    ".sweeps.launch": ["sweep"],
    ".sweeps.results": ["PopulationResult", "SweepResult"],
    ".training.callbacks": ["LiveRun"],
    ".training.launch": ["resume", "train"],
    ".training.own_runs": ["save_run"],
}
__all__ = sorted(name for names in _NAMES.values() for name in names)


def __getattr__(name: str) -> Any:
    for module, names in _NAMES.items():
        if name in names:
            return getattr(importlib.import_module(module, __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

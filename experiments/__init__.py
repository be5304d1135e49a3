"""Launch runs, and use what they leave behind."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .export import export_policy
    from .launch import resume, train
    from .logs import Logger
    from .plotting import plot
    from .recording import record
    from .run_folder import Result
    from .sweeps import sweep
    from .trained_policy import TrainedPolicy, evaluate, load_policy

__all__ = [
    "Logger",
    "Result",
    "TrainedPolicy",
    "evaluate",
    "export_policy",
    "load_policy",
    "plot",
    "record",
    "resume",
    "sweep",
    "train",
]

# Imported on first use, so that the command line answers before JAX has loaded.
_MODULES = {
    "Logger": "logs",
    "Result": "run_folder",
    "TrainedPolicy": "trained_policy",
    "evaluate": "trained_policy",
    "export_policy": "export",
    "load_policy": "trained_policy",
    "plot": "plotting",
    "record": "recording",
    "resume": "launch",
    "sweep": "sweeps",
    "train": "launch",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)

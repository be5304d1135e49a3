"""The names that `experiments/loops/single_process.py` still imports."""

from .threads import Collector, Finish

__all__ = ["Collector", "Finish"]

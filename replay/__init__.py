"""Items, the adders that make them, the tables that hold them, and offline datasets."""

from .adders import Adder, WindowAdder
from .items import Sequences, Trajectory, Transition, Transitions
from .table_specs import Prioritized, Queue, SideTable, TableSpec, Uniform
from .tables import Sample, Table

__all__ = [
    "Adder",
    "Prioritized",
    "Queue",
    "Sample",
    "Sequences",
    "SideTable",
    "Table",
    "TableSpec",
    "Trajectory",
    "Transition",
    "Transitions",
    "Uniform",
    "WindowAdder",
]

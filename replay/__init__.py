"""Items, the adders that make them, the tables that hold them, and offline datasets."""

from .items import Trajectory, Transition
from .tables import Prioritized, Queue, Sequences, TableSpec, Transitions, Uniform

__all__ = ["Prioritized", "Queue", "Sequences", "TableSpec", "Trajectory", "Transition", "Transitions", "Uniform"]

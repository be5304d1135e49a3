"""Says which of a run's learner processes this is. The command line imports it without JAX."""

import dataclasses
from collections.abc import Callable


@dataclasses.dataclass(frozen=True)
class LearnerRank:
    index: int
    coordinator: str  # HOST:PORT, at which the first listens for the rest; port 0 picks a free one
    tell: Callable[..., None] = lambda **_: None  # sends a note to whoever started the process

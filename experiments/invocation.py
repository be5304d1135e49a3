"""How a run was called, as opposed to what it does."""

import dataclasses

from .lockstep import Lockstep
from .sharing import Sharing


@dataclasses.dataclass(frozen=True)
class Invocation:
    quiet: bool
    starts_actors: bool = True
    owns_process: bool = False  # so it may make choices that outlast it
    sharing: Sharing | None = None  # with the other runs of a sweep
    lockstep: Lockstep | None = None  # of the seeds that it is vectorised with

"""How a run was called, as opposed to what it does."""

import dataclasses
from typing import TYPE_CHECKING

from ..cluster.seats import Seat
from .lockstep import Lockstep
from .sharing import Sharing

if TYPE_CHECKING:  # `--help` does without its cryptography
    from ..runtime.keys import Key


@dataclasses.dataclass(frozen=True)
class Invocation:
    quiet: bool
    starts_actors: bool = True
    owns_process: bool = False  # so it may make choices that outlast it
    keeps_failed: bool = False  # even a run that has logged nothing, so that a sweep's seed is still counted
    sharing: Sharing | None = None  # with the other runs of a sweep
    lockstep: Lockstep | None = None  # of the seeds that it is vectorised with
    seat: Seat | None = None  # of a learner that the overseer or the user has started as one of several
    key: "Key | None" = None  # the overseer's, in place of the run's file
    ray_address: str | None = None  # of the overseer's Ray

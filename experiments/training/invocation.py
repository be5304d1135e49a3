"""Describes how a run was called. None of this is stored with the run, and none of it changes what the run learns."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from ...cluster.learner_rank import LearnerRank
from ...runtime.interrupts import Interrupts
from ..loops.compiled.program_cache import ProgramCache
from ..storage.changes import Cause

if TYPE_CHECKING:  # `--help` does without its cryptography
    from ...runtime.keys import Key


@dataclasses.dataclass(frozen=True)
class Invocation:
    quiet: bool
    starts_actors: bool = True
    owns_process: bool = False  # so the run may make choices that outlast it, such as the number of threads
    plays_at_random: bool = False  # at its end, to tell whether the policy is any better
    given: tuple[str, ...] = ()  # the hyperparameters that a resume names

    # These are for a caller that manages many runs.
    programs: ProgramCache = dataclasses.field(default_factory=ProgramCache)
    runs_at_once: int = 1  # how many such runs must fit the device together
    interrupts: Interrupts | None = None  # if the caller takes signals itself, it passes them on through this
    resumed_by: Cause = "resume"  # whom the run's folder names as the cause of changed settings
    logs_early: bool = True  # whether a slow start gets an extra row of metrics, which depends on the clock
    on_row: Callable[[Mapping[str, float]], None] = lambda row: None
    counts_as_failed: Callable[[Exception, bool], bool] = lambda error, has_begun: has_begun

    # These are for one of several learners.
    rank: LearnerRank | None = None
    key: "Key | None" = None  # the supervisor's, in place of the run's file
    ray_address: str | None = None  # of the supervisor's Ray

    def taking_signals(self) -> contextlib.AbstractContextManager[Interrupts]:
        return contextlib.nullcontext(self.interrupts) if self.interrupts else Interrupts()

"""How a run was called, as opposed to what it does."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Invocation:
    quiet: bool
    starts_actors: bool = True
    owns_process: bool = False  # so it may make choices that outlast it

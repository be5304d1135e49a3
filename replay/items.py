"""The items that actors produce and learners consume."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from ..configs.agent import LONGEST_SEQUENCE, MOST_SUMMED_STEPS
from ..environments.specs.spaces import Nest
from ..runtime.errors import TroupeError

INFO = "~info"  # where `extras` holds the environment's info, in a run that names keys of it
FIRST_STEP = "~first step"  # where a transition's `extras` may hold that step's own info, and its `last`


class Transition(NamedTuple):
    """Up to n steps of one episode. In a loss, every array starts with [B]."""

    observation: Nest
    action: Nest
    reward: jax.Array  # discounted sum over the steps
    discount: jax.Array  # γ to the number of steps, or 0 after termination
    next_observation: Nest
    extras: Any  # what the policy returned beside the action
    version: Any  # the learner's count of updates, for the parameters that acted

    @property
    def size(self) -> int:
        """The number of items in the batch."""
        return len(self.reward)

    @property
    def info(self) -> dict[str, Any]:
        """The keys that `--info` names, each a discounted sum over the steps, as the reward is."""
        return _info_in(self.extras)


class Trajectory(NamedTuple):
    """Consecutive steps of one environment, running on across episodes, so that no row is padding.

    In a loss, every array starts with [B, T], except `state` and `version`, which start with [B].
    """

    observation: Nest
    action: Nest
    reward: jax.Array
    discount: jax.Array  # the environment's, without γ: 0 after termination, 1 at a time limit
    first: jax.Array  # an episode starts at this step
    last: jax.Array  # an episode ends after this step, by termination or time limit
    next_observation: Nest  # of the same episode, also where `last`
    extras: Any
    state: Any  # the policy's, before the first step
    version: Any

    @property
    def size(self) -> int:
        """The number of items in the batch."""
        return len(self.reward)

    @property
    def info(self) -> dict[str, Any]:
        """The keys that `--info` names, each with the value that came with the step's reward."""
        return _info_in(self.extras)


Item = Transition | Trajectory


@dataclass(frozen=True)
class Transitions:
    """Items are `Transition`s of up to `n_step` steps."""

    n_step: int = 1
    discount: float = 0.99
    reward_clip: float | None = None
    # This is for `first_steps`, in a run with keys of info. Saved tables hold the `repr`, which must stay as it is.
    keeps_first_step: bool = field(default=False, repr=False)

    def __post_init__(self) -> None:
        if not 0 < self.n_step <= MOST_SUMMED_STEPS:
            raise TroupeError(f"a transition spans from 1 to {MOST_SUMMED_STEPS:,} steps, not {self.n_step:,}.")

    @property
    def length(self) -> int:
        return self.n_step

    @property
    def period(self) -> int:
        return 1


@dataclass(frozen=True)
class Sequences:
    """Items are `Trajectory`s of `length` steps, one starting every `period` steps."""

    length: int
    period: int
    reward_clip: float | None = None

    def __post_init__(self) -> None:
        if self.length > 3 * LONGEST_SEQUENCE:  # R2D2 adds its burn-in and its n steps
            raise TroupeError(f"a sequence has at most {3 * LONGEST_SEQUENCE:,} steps, not {self.length:,}.")
        if not 0 < self.period <= self.length:
            raise TroupeError(f"a sequence period of {self.period} must be from 1 to the length, {self.length}.")


def with_info(extras: Any, info: dict[str, Any]) -> Any:
    """Joins a policy's extras and the environment's info, as a step holds them."""
    if not info:
        return extras
    if not isinstance(extras, dict) and jax.tree.leaves(extras):
        raise TroupeError(
            f"--info is stored among a policy's extras, which must be a dict, not {type(extras).__name__}."
        )
    return {**(extras if isinstance(extras, dict) else {}), INFO: info}


def first_steps(items: Item) -> tuple[dict[str, Any], Any]:
    """Returns `info` and `last` of single steps, among which every step of an episode is as likely as any other."""
    return (items.info, items.last) if isinstance(items, Trajectory) else items.extras[FIRST_STEP]


def has_info(extras: Any) -> bool:
    return isinstance(extras, dict) and INFO in extras


def _info_in(extras: Any) -> dict[str, Any]:
    if not has_info(extras):
        raise TroupeError("batch.info holds only the keys that the run names, and it names none. Add --info KEY.")
    return extras[INFO]


def concatenate(batches: list[Any]) -> Any:
    return batches[0] if len(batches) == 1 else jax.tree.map(lambda *parts: np.concatenate(parts), *batches)


def select(batch: Any, index: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[index], batch)

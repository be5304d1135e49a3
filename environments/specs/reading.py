"""Holds the settings by which a run reads its environment, and decides what the spaces leave open."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ...configs.catalog import built_in_base
from ...configs.run import RunConfig
from ...runtime.errors import TroupeError
from .checks import BadValueError
from .game import PLANNING_STATE, WORLD_STATE
from .masks import plain_mask, spaces_of_mask, split_mask
from .observations import pick_parts
from .spaces import Nest, Space, flatten, map_spaces
from .spec import EnvironmentSpec

IGNORE_MASKS = "To train without masks, add --action-masks ignore."
REPEAT = "action_repeat"  # the key of env_args that holds each action for several steps
_LARGEST_CODE = 31
# The agents of these tasks work together, but a part of each one's reward is its own (their `local_ratio`).
_COOPERATIVE_TASKS = re.compile(r"(pettingzoo/mpe/|mpe2\.|jaxmarl/MPE_)simple_(spread|reference)[-_]v")


@dataclass(frozen=True)
class Reading:
    """Holds the user's choices, and the run's spec if it has one already."""

    keys: tuple[str, ...] = ()
    masks: bool = True
    uint8: Literal["auto", "pixels", "codes"] = "auto"
    spec: EnvironmentSpec | None = None
    info: tuple[str, ...] = ()
    needs_info: bool = True  # an evaluation can do without the keys of `info`
    needs_last_observations: bool = False  # hindsight needs the true last observation of each episode
    randomize: str | None = None
    randomize_per: Literal["episode", "environment"] = "episode"
    teams: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    fixed_teams: tuple[str, ...] = ()
    world_state: bool = False
    planning: bool = False
    learns: bool = False  # the steps are learned from, so a game must keep the rules that the next three give
    has_mixer: bool = False
    shared_rewards: bool = False
    zero_sum: bool = False

    @classmethod
    def of(cls, run: RunConfig, spec: EnvironmentSpec | None = None, needs_info: bool = True) -> "Reading":
        masks = spec.masks != "ignored" if spec and not spec.game else run.action_masks == "auto"
        has_mixer = needs_info and run.mixer != "none"
        is_cooperative = run.average_rewards or bool(_COOPERATIVE_TASKS.match(run.env or ""))
        return cls(
            keys=run.observation_keys,
            masks=masks,
            uint8=run.uint8,
            spec=spec,
            info=run.info,
            needs_info=needs_info,
            needs_last_observations=run.hindsight > 0,
            randomize=run.randomize,
            randomize_per=run.randomize_per,
            teams=run.teams,
            fixed_teams=tuple(run.fixed_teams),
            world_state=WORLD_STATE in spec.observation if spec and spec.game else run.needs_world_state,
            planning=PLANNING_STATE in spec.observation if spec and spec.game else run.planning,
            learns=needs_info,
            has_mixer=has_mixer,
            shared_rewards=has_mixer and not is_cooperative,
            zero_sum=needs_info and run.planning and bool(run.agent) and built_in_base(run.agent) == "alphazero",
        )

    def spec_for(self, declared: EnvironmentSpec, name: str, look: Callable[[], tuple[Any, Any]]) -> EnvironmentSpec:
        """Returns the run's spec, or a new one. `look` gives a first observation and its mask, if that needs them."""
        if self.spec:
            self.check_fit(declared, name)
            return self.spec
        if not self.needs_first_observation(declared):
            return self.settle(declared, name)
        raw, mask = look()
        return self.settle(declared, name, pick_parts(declared.observation, raw), mask)

    def needs_first_observation(self, declared: EnvironmentSpec) -> bool:
        has_bytes = any(map(_may_hold_codes, flatten(declared.observation, declared.observation)))
        return declared.may_add_mask or (has_bytes and self.uint8 == "auto")

    def settle(
        self, declared: EnvironmentSpec, name: str, observation: Nest = None, mask: Any = None
    ) -> EnvironmentSpec:
        """Returns a new run's spec, given a first observation and the mask that came beside it."""

        def mark(space: Space, value: Any) -> Space:
            if not _may_hold_codes(space):
                return space
            holds_codes = _looks_like_codes(space, value) if self.uint8 == "auto" else self.uint8 == "codes"
            return dataclasses.replace(space, holds_codes=holds_codes)

        values = declared.observation if observation is None else observation
        spec = dataclasses.replace(declared, observation=map_spaces(mark, declared.observation, values))
        if mask is None or not spec.may_add_mask:
            return spec
        return spec.adding_mask(checked_mask(spec.action, spaces_of_mask(plain_mask(mask)), f"{name}: its action mask"))

    def check_fit(self, declared: EnvironmentSpec, name: str) -> None:
        assert self.spec
        if difference := self.spec.declared().difference(declared, "the run", name):
            raise TroupeError(f"the environment does not fit the run: {difference}.")


def check_repeatable(spec: EnvironmentSpec, reading: Reading, name: str) -> None:
    """Refuses a run that needs the steps which an action repeat would hide."""
    if spec.game:
        raise TroupeError(f"{REPEAT} is for one agent that does not plan, and {name} is a game.")
    if spec.has_mask:
        raise TroupeError(f"{name} masks its actions, so {REPEAT} could repeat one that is forbidden. {IGNORE_MASKS}")
    if reading.info or reading.needs_last_observations:
        feature = "--info" if reading.info else "--hindsight"
        raise TroupeError(f"{feature} needs every step, and {REPEAT} shows only the last of several. Leave one out.")


def checked_mask(actions: Nest, mask: Nest, what: str) -> Nest:
    """Returns the spaces of a mask, or refuses them if they do not fit the actions."""
    try:
        split_mask(actions, mask, map_spaces(lambda space: np.ones(space.shape), mask))
    except BadValueError as error:
        raise TroupeError(f"{what} {error}. {IGNORE_MASKS}") from None
    return mask


def _may_hold_codes(space: Space) -> bool:
    return space.is_continuous and space.dtype == np.uint8 and space.high.max() > _LARGEST_CODE


def _looks_like_codes(space: Space, value: np.ndarray) -> bool:
    largest = np.max(value)
    return bool(largest <= _LARGEST_CODE and (largest > 0 or not space.is_image))  # a game may open on a black screen

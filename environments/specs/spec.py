"""The spec holds an environment's spaces, says where its action mask is, and is stored with a run."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ...runtime.errors import TroupeError
from .game import Game
from .spaces import MASK, Nest, Space, by_path, describe, flatten, has_choices, map_spaces, without_huge_bounds

OWN = "observation"  # where an observation that is no dict goes when a mask is added to it


@dataclass(frozen=True, eq=False)
class EnvironmentSpec:
    """The observation and action of one environment, each a `Space` or dicts and tuples of them.

    An action mask is always at `observation["action_mask"]`. `masks` says how it got there: "observed" by the
    environment, "added" to its dict from `info` or `action_masks()`, or "wrapped" with any other observation as
    `{"observation": ..., "action_mask": ...}`. With "ignored", nothing is masked.
    """

    observation: Nest
    action: Nest
    masks: Literal["observed", "added", "wrapped", "ignored"] = "observed"
    game: Game | None = None  # where observation and action are those of several agents together
    critic_keys: tuple[str, ...] = ()  # keys of the observation that a policy leaves out by default
    task_repeat: int = 1  # the action repeat that the task's own config asks for, unless env_args give another

    @property
    def is_discrete(self) -> bool:
        """Whether the action is one `Discrete` choice."""
        return isinstance(self.action, Space) and self.action.kind == "Discrete"

    @property
    def is_bounded_box(self) -> bool:
        """Whether the action is one `Box` with finite bounds."""
        return isinstance(self.action, Space) and self.action.is_continuous and self.action.is_bounded

    @property
    def num_actions(self) -> int:
        """The number of choices of a `Discrete` action. Any other action is refused."""
        if not self.is_discrete:
            raise TroupeError(f"this agent needs discrete actions, not {describe(self.action)}.")
        return int(self.action.categories)

    @property
    def action_size(self) -> int:
        """The number of entries of a bounded `Box` action. Any other action is refused."""
        if not self.is_bounded_box:
            raise TroupeError(f"this agent needs bounded continuous actions, not {describe(self.action)}.")
        return self.action.size

    @property
    def has_images(self) -> bool:
        """Whether any part of the observation is an image."""
        return any(space.is_image for space in flatten(self.observation, self.observation))

    @property
    def has_mask(self) -> bool:
        """Whether observations hold an `action_mask`."""
        is_there = isinstance(self.observation, dict) and MASK in self.observation
        return is_there and self.masks != "ignored" and has_choices(self.action)

    @property
    def adds_mask(self) -> bool:
        """Whether the mask comes beside the environment's own observation."""
        return self.masks in ("added", "wrapped")

    @property
    def may_add_mask(self) -> bool:
        """Whether a mask beside the observation would count, and is not yet expected."""
        return self.masks == "observed" and not self.has_mask and has_choices(self.action)

    def declared(self) -> "EnvironmentSpec":
        """Returns the spec without an added mask."""
        if not self.adds_mask:
            return self
        return dataclasses.replace(self, observation=self.without_mask(self.observation), masks="observed")

    def adding_mask(self, mask: Nest) -> "EnvironmentSpec":
        """Returns the spec with a mask of these spaces beside the observation."""
        spec = dataclasses.replace(self, masks="added" if isinstance(self.observation, dict) else "wrapped")
        return dataclasses.replace(spec, observation=spec.with_mask(self.observation, mask))

    def with_mask(self, observation: Nest, mask: Nest) -> Nest:
        """Joins the environment's own observation and an added mask, as agents get them."""
        return {MASK: mask, OWN: observation} if self.masks == "wrapped" else {MASK: mask, **observation}

    def without_mask(self, observation: Nest) -> Nest:
        """Returns the environment's own part of an observation."""
        if self.masks == "added":
            return {key: part for key, part in observation.items() if key != MASK}
        return observation[OWN] if self.masks == "wrapped" else observation

    def blank_observation(self, *batch: int) -> Nest:
        """Returns an observation of zeros in the agent's form, with the given leading axes."""
        return map_spaces(lambda space: np.zeros((*batch, *space.shape), space.observed_dtype), self.observation)

    def blank_action(self, *batch: int) -> Nest:
        """Returns an action of zeros in the agent's form, with the given leading axes."""
        return map_spaces(lambda space: space.blank_action(*batch), self.action)

    def difference(self, other: "EnvironmentSpec", own_name: str, other_name: str) -> str | None:
        """Describes the first place where the specs differ, or returns None."""
        own, others = (
            by_path(spec.observation, "observation") | by_path(spec.action, "action") for spec in (self, other)
        )
        for path in own | others:
            one, two = own.get(path), others.get(path)
            if one is None or two is None or _essence(one, path) != _essence(two, path):
                return f"{path} is {one or 'missing'} in {own_name}, but {two or 'missing'} in {other_name}"
        return None

    def to_json(self) -> dict[str, Any]:
        """Returns the spec as dicts, lists and text."""
        spaces = {"observation": _to_json(self.observation), "action": _to_json(self.action)}
        game = {"game": self.game.to_json()} if self.game else {}
        critic_keys = {"critic_keys": list(self.critic_keys)} if self.critic_keys else {}
        task_repeat = {"task_repeat": self.task_repeat} if self.task_repeat > 1 else {}
        return spaces | {"masks": self.masks} | game | critic_keys | task_repeat

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "EnvironmentSpec":
        """Reads what `to_json` of any release wrote."""
        spec = cls(_from_json(data["observation"]), _from_json(data["action"]))
        game = Game.from_json(data["game"]) if "game" in data else None
        # Format 1 does not store `masks`. Its networks read only the observed mask of one Discrete action.
        masks = data.get("masks", "observed" if spec.has_mask and spec.is_discrete else "ignored")
        critic_keys, task_repeat = tuple(data.get("critic_keys", ())), data.get("task_repeat", 1)
        return dataclasses.replace(spec, masks=masks, game=game, critic_keys=critic_keys, task_repeat=task_repeat)


def _essence(space: Space, path: str) -> Any:
    """Returns what must agree for two environments to share a policy."""
    if f"{path}/".startswith(f"observation/{MASK}/"):
        return space.shape
    return _to_json(dataclasses.replace(without_huge_bounds(space), holds_codes=False))


def _to_json(spaces: Nest) -> dict[str, Any]:
    if isinstance(spaces, dict):
        return {"kind": "Dict", "spaces": {key: _to_json(part) for key, part in spaces.items()}}
    if isinstance(spaces, tuple):
        return {"kind": "Tuple", "spaces": [_to_json(part) for part in spaces]}
    # Bounds are text, because JSON has no infinity.
    low, high = (
        str(bound.flat[0]) if (bound == bound.flat[0]).all() else bound.astype(str).tolist()
        for bound in (spaces.low, spaces.high)
    )
    data = {"kind": spaces.kind, "shape": list(spaces.shape), "dtype": spaces.dtype.name, "low": low, "high": high}
    return data | ({"holds_codes": True} if spaces.holds_codes else {})


def _from_json(data: dict[str, Any]) -> Nest:
    if data["kind"] == "Dict":
        return {key: _from_json(part) for key, part in data["spaces"].items()}
    if data["kind"] == "Tuple":
        return tuple(map(_from_json, data["spaces"]))
    space = Space.of(**{key: value for key, value in data.items() if key != "holds_codes"})
    return dataclasses.replace(space, holds_codes=data.get("holds_codes", False))

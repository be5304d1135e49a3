"""Reads action masks in the forms that environments give, and finds which entry stands for which choice."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .spaces import MASK, Nest, Space, by_path, describe, flatten, has_choices, map_spaces
from .spec import EnvironmentSpec

# Places after a mask's last entry, for choices that it does not speak of.
ALWAYS, NEVER = -2, -1


class BadMaskError(Exception):
    """Its message says what the mask is, and what its action needs."""


def allowed_actions(spec: EnvironmentSpec, observation: Nest, xp: Any = np) -> Nest:
    """Returns, for each action space, the booleans [..., size, most categories] that the observation's mask allows.

    The result has the structure of `spec.action`. A space that no mask covers, such as a `Box`, gets None.
    """
    if not spec.has_mask:
        return map_spaces(lambda _: None, spec.action)

    def allowed(_: Space, places: np.ndarray | None) -> Any:
        return None if places is None else allowed_choices(places, spec.observation[MASK], observation[MASK], xp)

    return map_spaces(allowed, spec.action, mask_places(spec.action, spec.observation[MASK]))


def plain_mask(raw: Any) -> Nest:
    """Dicts and tuples of arrays. Parts that are None, as for continuous actions, are left out."""
    if isinstance(raw, Mapping):
        return {key: plain_mask(part) for key, part in raw.items() if part is not None}
    if isinstance(raw, tuple | list) and not all(map(np.isscalar, raw)):
        return tuple(plain_mask(part) for part in raw if part is not None)
    return np.asarray(raw)


def spaces_of_mask(mask: Nest) -> Nest:
    """The spaces of a `plain_mask`, or of a mask that was declared with any kind of space."""
    if isinstance(mask, dict):
        return {key: spaces_of_mask(mask[key]) for key in sorted(mask)}
    if isinstance(mask, tuple):
        return tuple(map(spaces_of_mask, mask))
    return Space.of("MultiBinary", mask.shape, mask.dtype if isinstance(mask, Space) else np.int8, 0, 1)


def mask_places(actions: Nest, mask: Nest) -> Nest:
    """For each action space, where its choices [size, most categories] are in the mask's joined entries.

    Spaces that the mask does not cover get None.
    """
    return _places(actions, mask, 0)


def allowed_choices(places: np.ndarray, mask_spaces: Nest, mask: Nest, xp: Any = np) -> Any:
    """Booleans [..., size, most categories]. A choice of which nothing is allowed allows everything."""
    parts = [
        value.reshape(*value.shape[: value.ndim - len(space.shape)], space.size) > 0
        for space, value in zip(flatten(mask_spaces, mask_spaces), flatten(mask_spaces, mask), strict=True)
    ]
    always = xp.ones((*parts[0].shape[:-1], 1), bool)
    allowed = xp.concatenate([*parts, always, ~always], axis=-1)
    allowed = allowed[..., places % allowed.shape[-1]]
    # A last observation often allows nothing, and is still bootstrapped from at a time limit.
    return allowed | (~allowed.any(axis=-1, keepdims=True) & (places != NEVER))


def _places(actions: Nest, mask: Nest, start: int) -> Nest:
    if isinstance(actions, dict) and isinstance(mask, dict):
        if unknown := sorted(mask.keys() - actions.keys()):
            raise BadMaskError(f"has a part '{unknown[0]}', which {describe(actions)} does not have")
        places = map_spaces(lambda _: None, actions)
        for key in sorted(mask):
            places[key] = _places(actions[key], mask[key], start)
            start += _entries(mask[key])
        return places
    if isinstance(actions, tuple) and isinstance(mask, tuple) and len(mask) == sum(map(has_choices, actions)):
        parts, masks = [], iter(mask)
        for action in actions:
            own = next(masks) if has_choices(action) else None
            parts.append(map_spaces(lambda _: None, action) if own is None else _places(action, own, start))
            start += 0 if own is None else _entries(own)
        return tuple(parts)
    return _consecutive_places(actions, mask, start)


def _consecutive_places(actions: Nest, mask: Nest, start: int) -> Nest:
    """One entry for each category of each choice in turn. A MultiBinary may have one for each switch instead."""
    spaces = [space for space in flatten(actions, actions) if not space.is_continuous]
    needed = sum(int(space.categories.sum()) for space in spaces)
    switches = sum(space.size for space in spaces if space.kind == "MultiBinary")
    if isinstance(mask, dict) or not spaces or _entries(mask) not in (needed, needed - switches):
        found = "is a Dict" if isinstance(mask, dict) else f"has {_entries(mask)} entries"
        counts = f"{needed - switches} or {needed}" if switches else needed
        raise BadMaskError(f"{found}, but must have one entry for each choice of {describe(actions)}: {counts}")
    by_switch = _entries(mask) != needed

    def place(space: Space) -> np.ndarray | None:
        nonlocal start
        if space.is_continuous:
            return None
        if by_switch and space.kind == "MultiBinary":
            start += space.size
            return np.stack([np.full(space.size, ALWAYS), np.arange(start - space.size, start)], axis=-1)
        categories = space.categories.reshape(-1, 1)
        exists = np.arange(categories.max()) < categories
        places = np.where(exists, start + exists.cumsum().reshape(exists.shape) - 1, NEVER)
        start += int(categories.sum())
        return places

    return map_spaces(place, actions)


def _entries(mask: Nest) -> int:
    return sum(space.size for space in by_path(mask, "").values())

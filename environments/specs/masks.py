"""Reads action masks in the forms that environments give, and finds which entry stands for which choice."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .checks import BadValueError
from .spaces import MASK, Nest, Space, describe, flatten, has_choices, map_spaces
from .spec import EnvironmentSpec


def allowed_actions(spec: EnvironmentSpec, observation: Nest, xp: Any = np) -> Nest:
    """Returns, for each action space, the booleans [..., size, most categories] that the observation's mask allows.

    The result has the structure of `spec.action`. A space that no mask covers, such as a `Box`, gets None.
    """
    if not spec.has_mask:
        return _unmasked(spec.action)
    return split_mask(spec.action, spec.observation[MASK], observation[MASK], xp)


def plain_mask(raw: Any) -> Nest:
    """Returns a mask as dicts and tuples of arrays. Parts that are None, as for continuous actions, are left out."""
    if isinstance(raw, Mapping):
        return {key: plain_mask(part) for key, part in raw.items() if part is not None}
    if isinstance(raw, tuple | list) and not all(map(np.isscalar, raw)):
        return tuple(plain_mask(part) for part in raw if part is not None)
    return np.asarray(raw)


def spaces_of_mask(mask: Nest) -> Nest:
    """Returns the spaces of a `plain_mask`, or of a mask that was declared with any kind of space."""
    if isinstance(mask, dict):
        return {key: spaces_of_mask(mask[key]) for key in sorted(mask)}
    if isinstance(mask, tuple):
        return tuple(map(spaces_of_mask, mask))
    return Space.of("MultiBinary", mask.shape, mask.dtype if isinstance(mask, Space) else np.int8, 0, 1)


def split_mask(actions: Nest, spaces: Nest, mask: Nest, xp: Any = np) -> Nest:
    """Divides a mask with these spaces among the action spaces. It raises `BadValueError` if they do not fit."""
    if isinstance(actions, dict) and isinstance(spaces, dict):
        if unknown := sorted(spaces.keys() - actions.keys()):
            raise BadValueError(f"has a part '{unknown[0]}', which {describe(actions)} does not have")
        return _unmasked(actions) | {key: split_mask(actions[key], spaces[key], mask[key], xp) for key in spaces}
    if isinstance(actions, tuple) and isinstance(spaces, tuple) and len(spaces) == sum(map(has_choices, actions)):
        parts = zip(spaces, mask, strict=True)
        return tuple(split_mask(each, *next(parts), xp) if has_choices(each) else _unmasked(each) for each in actions)
    return _split_flat_mask(actions, spaces, mask, xp)


def _split_flat_mask(actions: Nest, spaces: Nest, mask: Nest, xp: Any) -> Nest:
    """Takes an entry for each category of each choice in turn. A MultiBinary may have one for each switch instead."""
    choices = [space for space in flatten(actions, actions) if not space.is_continuous]
    needed = sum(int(space.categories.sum()) for space in choices)
    switches = sum(space.size for space in choices if space.kind == "MultiBinary")
    count = sum(space.size for space in flatten(spaces, spaces))
    if isinstance(spaces, dict) or not choices or count not in (needed, needed - switches):
        found = "is a Dict" if isinstance(spaces, dict) else f"has {count} entries"
        counts = f"{needed - switches} or {needed}" if switches else needed
        raise BadValueError(f"{found}, but must have one entry for each choice of {describe(actions)}: {counts}")
    pairs = zip(flatten(spaces, spaces), flatten(spaces, mask), strict=True)
    parts = [part.reshape(*part.shape[: part.ndim - len(space.shape)], space.size) for space, part in pairs]
    entries = xp.concatenate(parts, axis=-1) > 0

    def take(space: Space) -> Any:
        nonlocal entries
        if space.is_continuous:
            return None
        if count != needed and space.kind == "MultiBinary":
            on, entries = entries[..., : space.size], entries[..., space.size :]
            return xp.stack([xp.ones_like(on), on], axis=-1)
        exists = np.arange(space.categories.max()) < space.categories.reshape(-1, 1)
        allowed = entries[..., exists.cumsum().reshape(exists.shape) - 1] & exists
        entries = entries[..., int(exists.sum()) :]
        # A last observation often allows nothing, and is still bootstrapped from at a time limit.
        return allowed | (~allowed.any(axis=-1, keepdims=True) & exists)

    return map_spaces(take, actions)


def _unmasked(actions: Nest) -> Nest:
    return map_spaces(lambda _: None, actions)

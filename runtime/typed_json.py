"""Stores users' values as JSON with their types. Plain JSON would turn keys into text, and tuples into lists."""

import collections
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, collections.OrderedDict, collections.Counter)}
_DEFAULTS = {kind.__name__: kind for kind in (int, float, str, list, set, dict)}


def encode(value: Any) -> Any:
    """Converts a value for JSON. It raises TypeError for anything that `decode` could not give back unchanged."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind in _SEQUENCES.values():
        return {"type": kind.__name__, "elements": [encode(each) for each in value]}
    if kind in _MAPPINGS.values():
        return {"type": kind.__name__, "pairs": _pairs(value)}
    if kind is collections.defaultdict and value.default_factory in _DEFAULTS.values():
        return {"default": value.default_factory.__name__, "pairs": _pairs(value)}
    if isinstance(value, np.ndarray | np.generic | jax.Array) and getattr(value.dtype, "kind", "O") in "biufU":
        form = "jax" if isinstance(value, jax.Array) else "array" if isinstance(value, np.ndarray) else "scalar"
        return {"type": form, "dtype": value.dtype.str, "shape": list(value.shape), "flat": value.ravel().tolist()}
    raise TypeError(f"{value!r:.60} is a {kind.__name__}")


def decode(node: Any) -> Any:
    match node:
        case {"type": kind, "elements": elements}:
            return _SEQUENCES[kind](map(decode, elements))
        case {"type": kind, "pairs": pairs}:
            return _MAPPINGS[kind]({decode(key): decode(value) for key, value in pairs})
        case {"default": kind, "pairs": pairs}:
            return collections.defaultdict(_DEFAULTS[kind], {decode(key): decode(value) for key, value in pairs})
        case {"type": form, "dtype": dtype, "shape": shape, "flat": flat}:
            array = np.array(flat, dtype).reshape(shape)
            return jnp.asarray(array) if form == "jax" else array if form == "array" else array[()]
    return node


def _pairs(mapping: dict[Any, Any]) -> list[list[Any]]:
    return [[encode(key), encode(value)] for key, value in mapping.items()]

"""Puts off slow imports until something in them is used, which in most runs is never."""

import contextlib
import importlib
import sys
import types
from collections.abc import Iterator
from typing import Any


def deferred(name: str) -> types.ModuleType:
    """Returns a stand-in for a module, which imports that module when one of its attributes is first read."""
    stand_in = types.ModuleType(name)

    def attribute(key: str) -> object:
        if sys.modules.get(name) is stand_in:
            if key.startswith("__"):  # An import statement looks for `__path__`, and uses nothing yet.
                raise AttributeError(key)
            del sys.modules[name]
        return getattr(importlib.import_module(name), key)

    stand_in.__getattr__ = attribute  # type: ignore[method-assign,assignment]
    return stand_in


@contextlib.contextmanager
def deferring(name: str, *annotations: str) -> Iterator[None]:
    """Gives a stand-in to each library that imports this module inside the block. Later imports get the real one.

    `annotations` are the module's names that those libraries read at once, only to annotate their functions.
    """
    sys.modules.setdefault(name, stand_in := deferred(name))
    vars(stand_in).update(dict.fromkeys(annotations, Any))
    try:
        yield
    finally:
        if sys.modules.get(name) is stand_in:
            del sys.modules[name]

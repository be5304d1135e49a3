"""Finds the line of code to which one of JAX's operations belongs."""

import itertools
import linecache
import operator
import sys
from typing import Any, NamedTuple

from ...networks.jax_internals import current_stack
from ...runtime.users_code import is_users_module


class Place(NamedTuple):
    file: str
    line: int
    is_users: bool

    def __str__(self) -> str:
        return f"{self.file}:{self.line}, `{linecache.getline(self.file, self.line).strip()}`"


class Places:
    """Looks only at the calls that are made after it is, since the user's call of `train` is not to blame."""

    def __init__(self) -> None:
        self._callers = _lines_of(current_stack())

    def of(self, stack: Any) -> Place | None:
        """Returns the innermost line of the user's in one of JAX's tracebacks, or else Troupe's innermost."""
        lines = _lines_of(stack) if stack else []
        shared = sum(itertools.takewhile(bool, map(operator.eq, lines, self._callers)))
        modules = {vars(each).get("__file__"): vars(each) for each in _modules()}
        own = None
        for file, line in reversed(lines[shared:]):
            module = modules.get(file) or {"__file__": file}  # A notebook's cell, for one, is no module.
            if is_users_module(module) and not file.startswith(("<frozen", "<string")):
                return Place(file, line, True)
            name = module.get("__name__", "")
            if own is None and name.startswith(("troupe.agents", "troupe.networks")) and "jax_internals" not in name:
                own = Place(file, line, False)
        return own


def _lines_of(stack: Any) -> list[tuple[str, int]]:
    return [(frame.file_name, frame.line_num) for frame in reversed(stack.frames)]


def _modules() -> list[Any]:
    return [each for each in list(sys.modules.values()) if type(each) is type(sys)]

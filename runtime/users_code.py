"""Reports an error in a user's own code by their lines alone, without the frames of Troupe and its libraries."""

import contextlib
import functools
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, ParamSpec, TypeVar

from .errors import TroupeError
from .references import was_named

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_SHOW_EVERYTHING = "TROUPE_TRACEBACK"
_MOST_FRAMES = 8
_NOTE_ON_JAXS_FRAMES = "JAX_TRACEBACK_FILTERING"


def is_users_error(error: BaseException) -> bool:
    """Whether the error passed through the user's code, and the user has not asked to see whole tracebacks."""
    is_in_a_file = isinstance(error, SyntaxError) and error.filename is not None  # which never ran, so it has no frame
    return not os.environ.get(_SHOW_EVERYTHING) and (is_in_a_file or _users_traceback(error) is not None)


def describe(error: BaseException) -> str:
    """Returns what a user should read about an error. Only a fault of Troupe's own keeps its whole traceback."""
    if isinstance(error, TroupeError):
        return str(error)
    if not is_users_error(error):
        return "".join(traceback.format_exception(error)).rstrip()
    return f"your code raised an exception.\n{_lines_and_cause(error)}"


def users_line(error: BaseException) -> str:
    """Names the last line of the user's code that the error passed through, or else the line that raised it."""
    frame = traceback.extract_tb(_users_traceback(error) or error.__traceback__)[-1]
    return f"{frame.filename}:{frame.lineno}, `{frame.line}`"


def showing_users_frames(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorate a public function, so that an exception from the user's code leaves it with their frames alone.

    The exception keeps its type, so callers can still catch it, and a debugger opens at the user's line.
    """

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            if is_users_error(error):
                error.__traceback__ = _users_traceback(error)
                _drop_jaxs_note(error)
            raise

    return call


@contextlib.contextmanager
def blaming(function: Any, failure: str) -> Iterator[None]:
    """Name a user's function or module as the cause of an error that passes through none of their lines.

    That happens when it takes the wrong arguments, or when it is made of a library's layers that do not fit.
    `failure` starts the message, as in "the network my:torso fails on inputs of shape (1, 4)".
    """
    try:
        yield
    except (TypeError, ValueError, AttributeError, AssertionError) as error:
        if _users_traceback(error) or os.environ.get(_SHOW_EVERYTHING):
            raise
        raise TroupeError(f"{failure}.\n{_definition_of(function)}{_lines_and_cause(error)}") from None


def _lines_and_cause(error: BaseException) -> str:
    _drop_jaxs_note(error)
    frames = traceback.format_list(traceback.extract_tb(_users_traceback(error))[-_MOST_FRAMES:])
    text = "".join([*frames, *traceback.format_exception_only(error)]).rstrip()
    if error.__cause__ and _users_traceback(error.__cause__):
        return f"{_lines_and_cause(error.__cause__)}\nThat caused:\n{text}"
    return text


def _definition_of(function: Any) -> str:
    """Returns the line that defines a function or class as a traceback would show it, or nothing without its source."""
    defined = function if inspect.isroutine(function) or inspect.isclass(function) else type(function)
    try:
        (first, *_), number = inspect.getsourcelines(defined)
    except (OSError, TypeError):
        return ""
    return traceback.format_list([(inspect.getfile(defined), number, defined.__name__, first)])[0]


def _drop_jaxs_note(error: BaseException) -> None:
    if notes := getattr(error, "__notes__", None):
        error.__notes__ = [note for note in notes if _NOTE_ON_JAXS_FRAMES not in note]


def _users_traceback(error: BaseException) -> TracebackType | None:
    entries, entry = [], error.__traceback__
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    kept = None
    for entry in reversed(entries):
        if is_users_module(entry.tb_frame.f_globals):
            kept = TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return kept


def is_users_module(module: Mapping[str, Any]) -> bool:
    """A module is the user's if the run names its package, or if it is no part of Troupe, Python or an installation."""
    package = (module.get("__package__") or module.get("__name__", "")).partition(".")[0]
    if package == "troupe" or package in sys.stdlib_module_names:
        return False
    if package == "__main__" or was_named(package):
        return True
    file = module.get("__file__")
    return file is not None and not {"site-packages", "dist-packages"} & set(Path(file).parts)

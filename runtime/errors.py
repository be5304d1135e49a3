"""Defines the errors that users can act on, and helps to word them."""

import difflib
import importlib
import sys
from collections.abc import Iterable
from types import ModuleType


class TroupeError(Exception):
    """A fault whose message names the cause and the cure. The command line prints it with no traceback."""


class SaveError(TroupeError):
    """A checkpoint could not be written."""


class DiskFullError(SaveError):
    """The disk had no room for a checkpoint."""


class SweepError(TroupeError):
    """A fault that no one run's settings have caused, and that therefore stops a whole sweep."""


class RunsDoNotFitError(SweepError):
    """The runs that a sweep would put into one program do not fit the device together."""


class FolderBusyError(SweepError):
    """Another process holds the folder."""


class RunLostError(TroupeError):
    """The learner or the server that a role worked for has failed, so restarting the role would not help."""


class RoleLostError(TroupeError):
    """A process that the run needs has gone. The run can start again from its last checkpoint."""


class RoleSilentError(RoleLostError):
    """A process that the run needs has stopped answering. It may have hung, and still be running."""


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr, flush=True)


def nearest(name: object, valid: Iterable[str]) -> str | None:
    by_folded_name = {candidate.lower(): candidate for candidate in valid}
    matches = difflib.get_close_matches(str(name).lower()[:100], by_folded_name, n=1)
    return by_folded_name[matches[0]] if matches else None


def suggestion(name: object, valid: Iterable[str]) -> str:
    """Returns a sentence to append to an error. It gives the nearest valid name, or all of them if they are few."""
    names = list(valid)
    if match := nearest(name, names):
        return f" Did you mean {match}?"
    return f" Choose from {', '.join(names)}." if 0 < len(names) <= 16 else ""


def readable_number(number: float) -> str:
    """Returns four significant digits, or all the whole digits of a large number."""
    return f"{number:,.0f}" if 1000 <= abs(number) < 1e9 else f"{number:.4g}"


def readable_size(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Imports an optional dependency, or says which extra to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise TroupeError(
            f"{purpose} needs the '{extra}' extra ({error}). In Troupe's checkout, run "
            f"`pip install '.[{extra}]'`, or put TROUPE_EXTRAS={extra} before scripts/run."
        ) from error

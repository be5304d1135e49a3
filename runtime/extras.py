"""Optional dependencies."""

import importlib
from types import ModuleType

from .errors import TroupeError


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise TroupeError(
            f"{purpose} needs the '{extra}' extra ({error}). In Troupe's checkout, run "
            f"`pip install '.[{extra}]'`, or put TROUPE_EXTRAS={extra} before scripts/run."
        ) from error

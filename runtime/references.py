"""Turns users' code into `MODULE:NAME` references, and back. A config stores the references, never the objects."""

import importlib
import os
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from .errors import TroupeError, suggestion

# These settings can hold references.
_FIELDS = {"agent", "add", "env", "randomize", "network", "core", "loss", "optimizer"}
_FIELDS |= {"callbacks", "loggers", "fixed_teams", "teacher"}
_in_this_process: dict[str, Any] = {}
_being_imported: list[str] = []
_named_packages: set[str] = set()
_allowed: tuple[str, ...] | None = None


def allow_only(modules: Iterable[str]) -> None:
    """Limits references to what these modules and packages define, for configs that come over the network."""
    global _allowed
    _allowed = tuple(modules)


def _check_allowed(module: str) -> None:
    if _allowed is not None and not any(f"{module}.".startswith(f"{allowed}.") for allowed in _allowed):
        raise TroupeError(f"the run uses code from the module '{module}'. If you trust that, add --allow {module}.")


def import_module(name: str) -> ModuleType:
    """Imports a user's module, which may be in the current folder."""
    if not re.fullmatch(r"[\w-]+(\.[\w-]+)*", name) or name.endswith(".py"):
        raise TroupeError(f"'{name}' is not a module name. Write it as in an import: no slashes, no '.py'.")
    _check_allowed(name)
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    importlib.invalidate_caches()
    _named_packages.add(name.partition(".")[0])
    _being_imported.append(name)
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise TroupeError(
            f"there is no module '{name}'. Run from the folder that holds it, or add that to PYTHONPATH."
        ) from None
    finally:
        _being_imported.pop()


def resolve(reference: str) -> Any:
    if reference in _in_this_process:
        return _in_this_process[reference]
    module, _, name = reference.partition(":")
    if not module or not name:
        raise TroupeError(f"'{reference}' is not of the form MODULE:NAME.")
    if "<" in reference:
        raise TroupeError(
            f"{reference} existed only in the process that started the run. "
            "Define it at the top level of a module, so that other processes can import it."
        )
    found: Any = import_module(module)
    for part in name.split("."):
        if not hasattr(found, part):
            public = [candidate for candidate in dir(found) if not candidate.startswith("_")]
            raise TroupeError(f"module '{module}' has no '{name}'.{suggestion(part, public)}")
        found = getattr(found, part)
        _check_allowed(str(getattr(found, "__module__", None) or getattr(found, "__name__", module)))
    return found


def refer_to(target: Any) -> str:
    """Returns the reference to an object. If no import can find the object, it works in this process only."""
    module = getattr(target, "__module__", None) or type(target).__module__
    name = getattr(target, "__qualname__", f"<{type(target).__name__}>")
    if module == "__main__":
        script = getattr(sys.modules["__main__"], "__file__", None)
        module = Path(script).stem if script else "<interactive>"
    reference = f"{module}:{name}"
    if _in_this_process.get(reference, target) is not target and "<" in reference:
        reference += f"<{len(_in_this_process)}>"
    _in_this_process[reference] = target
    _named_packages.add(module.partition(".")[0])
    return reference


def is_scripted(player: object) -> bool:
    """Whether a player is `random`, a function or a reference to one, and not a run's folder."""
    if not isinstance(player, str):
        return callable(player)
    return player == "random" or (":" in player and not os.path.exists(player))


def was_named(package: str) -> bool:
    """Whether a reference in this process has pointed into this package."""
    return package in _named_packages


def is_local(text: str) -> bool:
    """Whether `text` refers to an object that was passed from Python, and that no other process could import."""
    return "<" in text and text in _in_this_process


def texts_in(value: Any) -> list[str]:
    """Returns every string in a setting's value, however deep in its lists and mappings."""
    if isinstance(value, dict | list | tuple):
        return [text for part in (value.values() if isinstance(value, dict) else value) for text in texts_in(part)]
    return [value] if isinstance(value, str) else []


def references_in(values: Mapping[str, Any]) -> list[str]:
    """Returns the references among a run's settings."""
    named = [value for name, value in values.items() if name in _FIELDS]
    return [text for text in texts_in(named) if re.match(r"[\w.<>-]+:", text)]


def refuse_while_importing() -> None:
    """Keeps a script that trains at its top level from training again whenever its functions are looked up."""
    if _being_imported:
        raise TroupeError(
            f"importing '{_being_imported[-1]}' starts a run. Put that call under `if __name__ == \"__main__\":`."
        )

"""Finds add-ons by name, and derives the config class that has their settings.

A built-in add-on is the function NAME in the file `agents/addons/NAME.py`. It is imported only when a run names it.
"""

import copy
import dataclasses
import functools
import importlib
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..runtime.errors import TroupeError, suggestion
from ..runtime.references import resolve
from .run import RunConfig
from .settings import settings_of

_BUILT_IN = Path(__file__).parents[1] / "agents" / "addons"


class AddOn(NamedTuple):
    """`function(agent, settings, spec)` returns the changed agent. In a config, its settings start with `name`."""

    name: str
    function: Callable[..., Any]
    settings_type: type | None

    def settings_in(self, config: Any) -> Any:
        """Returns the add-on's settings. They are not checked here, since a sweep's floats may be traced."""
        if self.settings_type is None:
            return None
        settings: Any = object.__new__(self.settings_type)
        names = [field.name for field in dataclasses.fields(settings)]
        vars(settings).update({name: getattr(config, f"{self.name}_{name}") for name in names})
        return settings


def find_add_on(reference: str) -> AddOn:
    """Returns the built-in add-on of this name, or the user's `MODULE:FUNCTION`."""
    function = resolve(reference) if ":" in reference else _built_in(reference)
    parameters = list(inspect.signature(function, eval_str=True).parameters.values()) if callable(function) else []
    if len(parameters) != 3 or not hasattr(function, "__name__"):
        raise TroupeError(f"add-on {reference} must look like `def name(agent, settings: MySettings, spec) -> Agent`.")
    kind = parameters[1].annotation
    if kind in (inspect.Parameter.empty, None):
        return AddOn(function.__name__, function, None)
    if "__dataclass_fields__" not in getattr(kind, "__dict__", ()):
        raise TroupeError(f"the settings of add-on {reference} need a class with @dataclass(frozen=True).")
    return AddOn(function.__name__, function, kind)


def with_add_on_settings(kind: type, references: Sequence[str]) -> type:
    """Returns a subclass of the config class `kind` that also has the settings of these add-ons."""
    add_ons = [find_add_on(reference) for reference in references]
    for place, add_on in enumerate(add_ons):
        if add_on.name in [earlier.name for earlier in add_ons[:place]]:
            raise TroupeError(f"two add-ons are named {add_on.name}. Give each once, and under a name of its own.")
        kind = _derived(kind, add_on)
    return kind


@functools.cache
def _derived(base: type, add_on: AddOn) -> type:
    """The cache makes the configs of two runs share a class, without which they would never be equal."""
    if add_on.settings_type is None:
        return base
    fields, taken = [], settings_of(base) | settings_of(RunConfig)
    for setting in settings_of(add_on.settings_type).values():
        if (name := f"{add_on.name}_{setting.name}") in taken:
            raise TroupeError(f"add-on {add_on.name} would have the setting '{name}', which is taken. Rename either.")
        if setting.default is dataclasses.MISSING:
            raise TroupeError(f"the setting '{setting.name}' of add-on {add_on.name} needs a default.")
        default = functools.partial(copy.copy, setting.default)
        fields.append((name, setting.type, dataclasses.field(default_factory=default, metadata=setting.metadata)))

    def check(config: Any) -> None:
        base.__post_init__(config)  # type: ignore[attr-defined]
        dataclasses.replace(add_on.settings_in(config))  # This runs the settings' own checks.

    title, methods = f"The add-on {add_on.name}", {"__post_init__": check}
    return dataclasses.make_dataclass(title, fields, bases=(base,), namespace=methods, frozen=True, kw_only=True)


def built_in_files() -> list[str]:
    """Returns the names of the files that may hold a built-in add-on, without importing them."""
    return sorted(path.stem for path in _BUILT_IN.glob("[a-z]*.py"))


def _built_in(name: str) -> Any:
    def function_in(stem: str) -> Any:
        return getattr(importlib.import_module(f"..agents.addons.{stem}", __package__), stem, None)

    if name in built_in_files() and (function := function_in(name)):
        return function
    names = [*filter(function_in, built_in_files()), "MODULE:FUNCTION"]
    raise TroupeError(f"there is no add-on '{name}'.{suggestion(name, names)}")

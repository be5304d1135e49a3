"""Finds add-ons by name, and derives the config class that has their settings.

A built-in add-on is the function NAME in the file `agents/addons/NAME.py`. It is imported only when a run names it.
"""

import copy
import dataclasses
import functools
import importlib
import inspect
import sys
import types
import typing
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..runtime.errors import TroupeError, suggestion
from ..runtime.references import resolve
from .run import RunConfig
from .settings import settings_of

_BUILT_IN = Path(__file__).parents[1] / "agents" / "addons"
_PARAMETERS = ("agent", "settings", "spec")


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
    names = list(inspect.signature(function).parameters) if callable(function) else []
    is_swapped = any(name in _PARAMETERS and name != usual for name, usual in zip(names, _PARAMETERS, strict=False))
    if len(names) != 3 or is_swapped or not hasattr(function, "__name__"):
        raise TroupeError(f"add-on {reference} must look like `def name(agent, settings: MySettings, spec) -> Agent`.")
    kind = annotation_of(function, names[1], f"add-on {reference}")
    if kind in (inspect.Parameter.empty, type(None)):
        return AddOn(function.__name__, function, None)
    if "__dataclass_fields__" not in getattr(kind, "__dict__", ()):
        raise TroupeError(f"the settings of add-on {reference} need a class with @dataclass(frozen=True).")
    return AddOn(function.__name__, function, kind)


def annotation_of(function: Any, parameter: str, title: str) -> Any:
    """Evaluates one parameter's annotation. The others may name types that only a type checker imports."""
    written, inner = inspect.signature(function).parameters[parameter].annotation, inspect.unwrap(function)
    while isinstance(inner, functools.partial):
        inner = inspect.unwrap(inner.func)
    scope = getattr(inner, "__globals__", None) or vars(sys.modules[inner.__module__])
    try:
        return typing.get_type_hints(types.SimpleNamespace(__annotations__={parameter: written}), scope)[parameter]
    except NameError as error:
        raise TroupeError(
            f"{title} annotates `{parameter}` as {written}, but {error}. Define or import that class at the top level "
            "of its file, outside `if TYPE_CHECKING`."
        ) from None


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
        default, metadata = functools.partial(copy.copy, setting.default), {**setting.metadata, "help": setting.help}
        fields.append((name, setting.type, dataclasses.field(default_factory=default, metadata=metadata)))

    def check(config: Any) -> None:
        base.__post_init__(config)  # type: ignore[attr-defined]
        dataclasses.replace(add_on.settings_in(config))  # This runs the settings' own checks.

    title, methods = f"The add-on {add_on.name}", {"__post_init__": check}
    return dataclasses.make_dataclass(title, fields, bases=(base,), namespace=methods, frozen=True, kw_only=True)


def built_in_add_on(name: str) -> Any:
    """Returns the built-in add-on of this name, or None. Not every file beside the add-ons holds one."""
    if name not in _built_in_files():
        return None
    return getattr(importlib.import_module(f"..agents.addons.{name}", __package__), name, None)


def _built_in_files() -> list[str]:
    return sorted(path.stem for path in _BUILT_IN.glob("[a-z]*.py"))


def _built_in(name: str) -> Any:
    if function := built_in_add_on(name):
        return function
    names = [*filter(built_in_add_on, _built_in_files()), "MODULE:FUNCTION"]
    raise TroupeError(f"there is no add-on '{name}'.{suggestion(name, names)}")

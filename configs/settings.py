"""A config field is declared once, with its help line and range. Flags, files and Python all pass through here."""

import ast
import dataclasses
import functools
import inspect
import itertools
import math
import numbers
import operator
import os
import re
import textwrap
import types
import typing
from collections.abc import Mapping
from decimal import Decimal, InvalidOperation
from typing import Any, Literal, TypeVar

from ..runtime.errors import TroupeError, suggestion
from ..runtime.references import refer_to
from .typed_text import as_meant, check_no_thousands, read_pairs
from .yaml_text import Unquoted, plain

Value = TypeVar("Value")
_BOUNDS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le, "below": operator.lt}
_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True}
_BOOLEANS |= {"false": False, "no": False, "off": False, "0": False}


def setting(
    default: Value,
    help: str = "",
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
    before: Any = dataclasses.MISSING,
    fixed: bool = False,
) -> Value:
    """Declare a config field. A subclass that gives it another default keeps its help and range.

    The help may also be a docstring below the field, where editors show it too.
    `before` is the value for runs that were stored before the field existed, where the default would change them.
    A `fixed` number cannot change while a run lasts: it counts only at the start, or what is stored depends on it.
    """
    metadata = {"help": help, "fixed": fixed, "at_least": at_least, "above": above, "at_most": at_most, "below": below}
    if before is not dataclasses.MISSING:
        metadata["before"] = before
    if isinstance(default, dict | list):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)  # type: ignore[return-value]
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True)
class Setting:
    """One field of a config."""

    name: str
    type: Any
    default: Any
    metadata: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    owner: str = ""  # the class that declared it first
    source: type | None = None  # the class whose declaration holds

    @property
    def help(self) -> str:
        return self.metadata.get("help") or (_docstrings_in(self.source).get(self.name, "") if self.source else "")

    @property
    def has_keys(self) -> bool:
        return any(typing.get_origin(kind) is dict for kind in alternatives(self.type))

    def convert(self, value: Any, label: str) -> Any:
        """Converts a value from any source to this field's type, and checks its range. `label` names the source."""
        try:
            converted = _convert(value, self.type)
        except ValueError as error:
            raise TroupeError(f"{label} must be {describe_type(self.type)}, not {_show(value)}.{error}") from None
        for number in converted if isinstance(converted, tuple) else [converted]:
            for bound, holds in _BOUNDS.items():
                limit = self.metadata.get(bound)
                if limit is not None and number is not None and not holds(number, limit):
                    raise TroupeError(f"{label} must be {bound.replace('_', ' ')} {limit:_}, not {number}.")
        return converted


def settings_of(config_type: type) -> dict[str, Setting]:
    """Returns a dataclass's fields by name."""
    return dict(_read_settings(config_type))


@functools.cache
def _read_settings(config_type: type) -> dict[str, Setting]:
    hints = typing.get_type_hints(config_type)
    found = {}
    for field in dataclasses.fields(config_type):
        declarations = [
            (base, declared.metadata)
            for base in reversed(config_type.__mro__)
            if (declared := vars(base).get("__dataclass_fields__", {}).get(field.name)) and declared.metadata
        ] or [(config_type, field.metadata)]
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        owner, metadata = declarations[0][0].__name__, declarations[-1][1]
        source = next(base for base, declared in declarations if declared is metadata)
        found[field.name] = Setting(field.name, hints[field.name], default, metadata, owner, source)
    return found


@functools.cache
def _docstrings_in(config_type: type) -> dict[str, str]:
    """Returns the docstring below each field of a class. Python keeps none, so they are read from its source."""
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(config_type))).body
    except (OSError, TypeError):  # A class that was typed at a prompt has no source.
        return {}
    return {
        ast.unparse(field.target): " ".join(below.value.value.split())
        for field, below in itertools.pairwise(getattr(definition, "body", ()))
        if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr) and isinstance(below.value, ast.Constant)
        if isinstance(below.value.value, str)
    }


def values_of(*configs: Any) -> dict[str, Any]:
    return {field.name: getattr(config, field.name) for config in configs for field in dataclasses.fields(config)}


def alternatives(kind: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(kind) in (typing.Union, types.UnionType)
    return typing.get_args(kind) if is_union else (kind,)


def describe_type(kind: Any) -> str:
    if len(alternatives(kind)) > 1:
        return " or ".join(map(describe_type, alternatives(kind)))
    origin = typing.get_origin(kind) or kind
    if origin is Literal:
        return "one of " + ", ".join(map(str, typing.get_args(kind)))
    if origin is tuple:
        return f"a list, each {describe_type(_element_type(kind))}"
    names = {int: "a whole number", float: "a number", bool: "true or false", str: "text", type(None): "none"}
    return "KEY=VALUE pairs" if origin is dict else names.get(origin, str(kind))


def _element_type(kind: Any) -> Any:
    return (typing.get_args(kind) or (Any,))[0]


def _show(value: Any) -> str:
    text = repr(str(value) if isinstance(value, str) else plain(value))
    return text if len(text) <= 80 else text[:77] + "..."


def _convert(value: Any, kind: Any) -> Any:
    options = alternatives(kind)
    if len(options) > 1:
        if type(None) in options and _is_none(value):
            return None
        failure = ValueError("")
        for option in options:
            try:
                return _convert(value, option)
            except ValueError as error:
                failure = error if str(error) else failure
        raise failure
    origin = typing.get_origin(kind) or kind
    if origin is Literal:
        for choice in typing.get_args(kind):
            if str(value).lower() == str(choice).lower():
                return choice
        raise ValueError(suggestion(value, map(str, typing.get_args(kind))).partition(" Choose")[0])
    if origin is bool and str(value).lower() in _BOOLEANS:
        return _BOOLEANS[str(value).lower()]
    if origin in (int, float):
        return _number(value, whole=origin is int)
    if origin is str and isinstance(value, str | os.PathLike):
        return str(os.fspath(value))
    if origin is str and (callable(value) or (hasattr(value, "init") and hasattr(value, "update"))):  # or from optax
        return refer_to(value)
    if origin in (tuple, list):
        if isinstance(value, str):
            value = [Unquoted(part) for part in value.strip("[]() ").replace(",", " ").split()]
        elements = value if isinstance(value, list | tuple) else [value]
        check_no_thousands(elements)
        return origin(_convert(element, _element_type(kind)) for element in elements)
    if origin is dict:
        value_type = (typing.get_args(kind) or (str, Any))[1]
        if isinstance(value, str):
            value = {} if _is_none(value) else read_pairs(value)
            value = as_meant(value) if value_type is Any else value
        if isinstance(value, Mapping):
            return {str(key): _convert(element, value_type) for key, element in value.items()}
    if kind is Any:
        return plain(value)
    raise ValueError("")


def _is_none(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value.lower() in ("", "~", "none", "null"))


def _number(value: Any, whole: bool) -> int | float:
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise ValueError("")
    if whole and isinstance(value, str) and re.fullmatch(r"[-+]?[1-9]\d{0,2}(\.\d{3})+", value.strip()):
        raise ValueError(f" A point may mark thousands or a fraction. For thousands, write {value.replace('.', '_')}.")
    try:
        number = Decimal(value if isinstance(value, str) else repr(plain(value)))
    except InvalidOperation:
        raise ValueError(" Write numbers like 0.001, 1e-3 or 100_000, with no commas or units.") from None
    if not number.is_finite() or not math.isfinite(number):
        raise ValueError("")
    if whole and (abs(number) >= 2**63 or number != number.to_integral_value()):
        raise ValueError("")
    return int(number) if whole else float(number)


def whole_number(value: Any, name: str, at_least: int) -> int:
    """Checks an argument of a Python call as if it were a config field."""
    return Setting(name, int, None, {"at_least": at_least}).convert(value, name)

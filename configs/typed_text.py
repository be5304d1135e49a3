"""Reads the values that people type where no field's type says what they are, as in `--env-args`.

An ambiguous value raises a `ValueError`. Its text is empty, or is a sentence that says how to write the value.
"""

import re
from pathlib import Path
from typing import Any

from ..runtime.errors import TroupeError, warn
from .yaml_text import Unquoted, parse_yaml, read_mapping

_NUMBERS_AND_COMMAS = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?(, ?[-+]?[\d.]+(e[-+]?\d+)?)+")
# Quotes and brackets are matched so that the separators inside them can be passed over.
_MARKS = re.compile(
    r"""(?<=[=\[({, ])("[^"]*"|'[^']*')|(?P<open>[\[({])|(?P<close>[\])}])"""
    r"""|(?P<gap>(?<=[^=])[,;\s]+(?=[A-Za-z_][\w.-]*\s*=))"""
)
_AS_TEXT = "To keep it as text, quote it; in a shell, twice, as in KEY='\"TEXT\"'."


def read_users_config(path: Path) -> dict[str, Any]:
    """Reads a file that a person wrote. A run's own `config.yaml` is read literally, by `read_mapping`."""
    values = read_mapping(path)
    if not values:
        warn(f"{path} holds no settings.")
    for key, value in values.items():
        try:
            values[key] = as_meant(value) if isinstance(value, dict) else value
        except ValueError as error:
            raise TroupeError(f"{path}: {key} is ambiguous.{error}") from None
    return values


def read_pairs(text: str) -> Any:
    """Reads `KEY=VALUE` pairs with commas or spaces between them, or `{KEY: VALUE, ...}`."""
    if text.lstrip().startswith("{"):
        return parse_yaml(text, repr(str(text[:80])))
    pairs, pieces = {}, _split_pairs(text)
    for piece in pieces:
        key, equals, value = piece.partition("=")
        if not equals or not key.strip():
            raise ValueError("")
        if key != key.rstrip():
            value = value.lstrip()
        if len(value) > 1:
            value = value.removesuffix(",")  # from `a=1, b=2`, which the shell cuts in two
        is_structured = value.lstrip().startswith(("[", "{", "'", '"'))
        if len(pieces) > 1 and not is_structured and re.search(r"[=/\\]", value):
            raise ValueError(f" That could be one value or several. Give each pair as a word of its own. {_AS_TEXT}")
        pairs[key.strip()] = parse_yaml(value, repr(piece[:80])) if is_structured else Unquoted(value)
    return pairs


def _split_pairs(text: str) -> list[str]:
    pieces, start, depth = [], 0, 0
    for mark in _MARKS.finditer(text):
        depth += bool(mark["open"]) - bool(mark["close"])
        if mark["gap"] and not depth and "=" in text[start : mark.start()]:
            pieces.append(text[start : mark.start()])
            start = mark.end()
    return [*pieces, text[start:]]


def as_meant(value: Any) -> Any:
    """Converts Python's spellings of a tuple and of infinity, which YAML takes for text."""
    if isinstance(value, dict):
        for key, element in value.items():
            if isinstance(element, Unquoted) and not element and re.search(r"[:=)]|^\d+$", key):
                raise ValueError(f" '{key}' reads as a key with no value. Write pairs as {{a: 1.5, b: [1, 2]}}.")
        return {key: as_meant(element) for key, element in value.items()}
    if isinstance(value, list):
        if any(isinstance(each, Unquoted) and each.count("(") != each.count(")") for each in value):
            raise ValueError(" Inside a list, write lists in square brackets, as in [[1, 2], [3, 4]].")
        check_no_thousands(value)
        return [as_meant(element) for element in value]
    if not isinstance(value, Unquoted):
        return value
    if value.startswith("(") and value.endswith(")") and "," in value:
        as_lists = re.sub(r"""("[^"]*"|'[^']*')|[()]""", lambda mark: mark[1] or "[]"[mark[0] == ")"], value)
        return as_meant(parse_yaml(as_lists, repr(str(value[:80]))))
    if _NUMBERS_AND_COMMAS.fullmatch(value):
        raise ValueError(f" {value} could be a number or a list. Write 1.5, 1500 or [1, 5]. {_AS_TEXT}")
    return float(value) if re.fullmatch(r"[-+]?inf", value) else value


def check_no_thousands(elements: list[Any] | tuple[Any, ...]) -> None:
    """Refuse a list that a comma inside a number has made, as in 1,024 or 0,001."""
    if any(isinstance(each, Unquoted) and re.fullmatch(r"0\d+", each) for each in elements[1:]):
        raise ValueError(" A comma parts a list. Write numbers like 1024 or 0.001.")

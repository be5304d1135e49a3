"""Reads and writes YAML. A scalar stays text until a field's type says what it is."""

import functools
import itertools
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from ..runtime.errors import TroupeError, readable_size

MAX_BYTES = 1_000_000
MAX_DEPTH = 20
MAX_VALUES = 10_000
_compose = functools.lru_cache(maxsize=256)(yaml.compose)  # a sweep reads each config many times; nodes never change
_INTEGER = re.compile(r"[-+]?\d+(_\d+)*")
_FLOAT = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?")
_WORDS: dict[str, Any] = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_WORDS |= {"": None, "~": None, "null": None, ".inf": float("inf"), "-.inf": -float("inf")}


class Unquoted(str):
    """A scalar written without quotes, whose type is still open."""


def plain(value: Any) -> Any:
    """Converts `value` to built-in types. An unquoted scalar gets the type that it looks like."""
    if isinstance(value, Mapping):
        return {str(key): plain(element) for key, element in value.items()}
    if isinstance(value, list | tuple):
        return [plain(element) for element in value]
    if not isinstance(value, Unquoted):
        return value.tolist() if hasattr(value, "tolist") else value
    if _INTEGER.fullmatch(value) and len(value) < 100:
        return int(value)
    if _FLOAT.fullmatch(value):
        return float(value)
    return None if value == "None" else _WORDS.get(value.lower(), str(value))


def read_mapping(path: Path) -> dict[str, Any]:
    """Reads the `key: value` pairs of a YAML file."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise TroupeError(f"cannot read {path}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise TroupeError(f"{path} is over {readable_size(MAX_BYTES)}, too large for a config.")
    try:
        text = yaml.reader.Reader(data).prefix(len(data)).strip("\ufeff\0")
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise TroupeError(f"{path}, line {line}: not UTF-8 text ({error.reason}). Save the file as UTF-8.") from None
    values = parse_yaml(text, str(path))
    if values is not None and values != "" and not isinstance(values, dict):
        raise TroupeError(f"{path} must hold lines of `key: value`, with a space after the colon.")
    return values or {}


def parse_yaml(text: str, source: str) -> Any:
    # Editors leave tabs at line ends, and text copied from a web page brings no-break spaces.
    text = "\n".join(line.rstrip() for line in text.replace("\xa0", " ").splitlines())
    try:
        root = _compose(text, Loader=yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = ", ".join(filter(None, [error.context, error.problem]))
        advice = " Use spaces, not tabs." if "'\\t'" in cause else ""
        raise TroupeError(f"{source}{line}: not valid YAML ({cause}).{advice}") from None
    except yaml.YAMLError as error:
        raise TroupeError(f"{source}: not valid YAML ({str(error).splitlines()[0]}).") from None
    except RecursionError:
        raise TroupeError(f"{source} is nested more than {MAX_DEPTH} deep.") from None
    return None if root is None else _value_of(root, source, itertools.count(1))


def _value_of(node: yaml.Node, source: str, counter: Iterator[int], depth: int = 0) -> Any:
    """Converts a node, and refuses one that is too deep or too large once its aliases are expanded."""
    if depth > MAX_DEPTH:
        raise TroupeError(f"{source} is nested more than {MAX_DEPTH} deep.")
    if next(counter) > MAX_VALUES:
        raise TroupeError(f"{source} holds more than {MAX_VALUES:,} values, counting aliases.")
    if not re.fullmatch(r"tag:yaml.org,2002:(str|int|float|bool|null|seq|map)", node.tag):
        raise TroupeError(f"{source}, line {node.start_mark.line + 1}: the tag {node.tag} is not supported.")
    if isinstance(node, yaml.ScalarNode):
        return node.value if node.style else Unquoted(node.value)
    if isinstance(node, yaml.SequenceNode):
        return [_value_of(element, source, counter, depth + 1) for element in node.value]
    merged: dict[str, Any] = {}
    own: dict[str, Any] = {}
    for key, element in node.value:
        if not (is_name := isinstance(key, yaml.ScalarNode)) or key.value in own:
            fault = f"'{key.value}' is set twice" if is_name else "a key must be a name"
            raise TroupeError(f"{source}, line {key.start_mark.line + 1}: {fault}.")
        value = _value_of(element, source, counter, depth + 1)
        if key.value == "<<" and isinstance(value, dict):
            merged |= value
        else:
            own[key.value] = value
    return merged | own


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.Node:
        # Quote text that would read back as a number, a truth value or a list.
        style = None if plain(Unquoted(text)) == text and not re.search(r"[(),]|^[-+]?inf$", text) else "'"
        return self.represent_scalar("tag:yaml.org,2002:str", text, style='"' if "\xa0" in text else style)


_Dumper.add_representer(str, _Dumper.represent_text)


def dump_yaml(values: Mapping[str, Any]) -> str:
    try:
        text = yaml.dump(plain(values), Dumper=_Dumper, sort_keys=False, allow_unicode=True)
    except yaml.representer.RepresenterError as error:
        raise TroupeError(
            f"a config holds numbers, text, lists and mappings, not {error.args[1]!r}. "
            "Build such objects in a function of your own, and pass that function."
        ) from None
    return text.replace("\xa0", "\\_")  # escaped, since a bare no-break space is read as a space

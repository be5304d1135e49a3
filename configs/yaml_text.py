"""YAML as people mean it. Scalars stay text until a field's type says what they are."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from ..runtime.errors import TroupeError, readable_size

MAX_BYTES = 1_000_000
MAX_DEPTH = 20
MAX_VALUES = 10_000
_INTEGER = re.compile(r"[-+]?\d+(_\d+)*")
_FLOAT = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?")
_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_WORDS_FOR_NONE = ("", "~", "null")


class Unquoted(str):
    """A scalar written without quotes, whose type is still open."""


def plain(value: Any) -> Any:
    """`value` as built-in types, for a field that has no declared type."""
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
    if value.lower() in (".inf", "-.inf"):
        return float(value.replace(".", ""))
    if value.lower() in _WORDS_FOR_NONE or value == "None":
        return None
    return _WORDS.get(value.lower(), str(value))


def read_mapping(path: Path) -> dict[str, Any]:
    """The `key: value` pairs of a YAML file."""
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
        _check_size(text, source)
        root = yaml.compose(text, Loader=yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = ", ".join(filter(None, [error.context, error.problem]))
        advice = " Use spaces, not tabs." if "'\\t'" in cause else ""
        raise TroupeError(f"{source}{line}: not valid YAML ({cause}).{advice}") from None
    except yaml.YAMLError as error:
        raise TroupeError(f"{source}: not valid YAML ({str(error).splitlines()[0]}).") from None
    return None if root is None else _Builder(source).build(root, depth=0)


def _check_size(text: str, source: str) -> None:
    """Refuse deep or long input before the composer recurses into it."""
    depth = 0
    for count, event in enumerate(yaml.parse(text, Loader=yaml.BaseLoader)):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        _check_limits(depth, count, source)


def _check_limits(depth: int, count: int, source: str) -> None:
    if depth > MAX_DEPTH:
        raise TroupeError(f"{source} is nested more than {MAX_DEPTH} deep.")
    if count > MAX_VALUES:
        raise TroupeError(f"{source} holds more than {MAX_VALUES:,} values, counting aliases.")


class _Builder:
    def __init__(self, source: str) -> None:
        self._source = source
        self._count = 0

    def build(self, node: yaml.Node, depth: int) -> Any:
        self._count += 1
        _check_limits(depth, self._count, self._source)
        if not re.fullmatch(r"tag:yaml.org,2002:(str|int|float|bool|null|seq|map)", node.tag):
            raise self._error(node, f"the tag {node.tag} is not supported")
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style else Unquoted(node.value)
        if isinstance(node, yaml.SequenceNode):
            return [self.build(element, depth + 1) for element in node.value]
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, element in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._error(key, "a key must be a name")
            if key.value in own:
                raise self._error(key, f"'{key.value}' is set twice")
            value = self.build(element, depth + 1)
            if key.value == "<<" and isinstance(value, dict):
                merged |= value
            else:
                own[key.value] = value
        return merged | own

    def _error(self, node: yaml.Node, message: str) -> TroupeError:
        return TroupeError(f"{self._source}, line {node.start_mark.line + 1}: {message}.")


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

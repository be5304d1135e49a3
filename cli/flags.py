"""Flags from config fields, and the help that lists them.

Values stay text here. They are converted by the same code as a config file's, so both accept the same forms.
"""

import shutil
import textwrap
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..configs.agent import AgentConfig
from ..configs.layers import suggest_field
from ..configs.settings import Setting, alternatives, settings_of
from ..configs.yaml_text import Unquoted, read_mapping
from ..runtime.errors import TroupeError

HELP_FLAGS = ("-h", "--help")
_TRUTH_WORDS = ("true", "false", "yes", "no", "on", "off", "1", "0", "none")


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def _kinds(setting: Setting) -> set[Any]:
    return {typing.get_origin(kind) or kind for kind in alternatives(setting.type)}


def parse_flags(words: Sequence[str], known: Mapping[str, Setting], command: str) -> tuple[list[str], dict[str, Any]]:
    """The positional words, and each flag's value as text, a list of text or a mapping."""
    positional: list[str] = []
    values: dict[str, Any] = {}
    remaining = list(words)
    while remaining:
        word = remaining.pop(0)
        if not _is_flag(word):
            positional.append(word)
            continue
        flag, equals, attached = word.partition("=")
        name, given = flag.lstrip("-").replace("-", "_"), [attached] if equals else []
        if name not in known and name.startswith("no_") and name[3:] in known and bool in _kinds(known[name[3:]]):
            if equals:
                raise TroupeError(f"{flag} takes no value. Write it alone, or write {flag_of(name[3:])}={attached}.")
            name, given = name[3:], ["false"]
        if name not in known:
            hint = suggest_field(name, known, flag_of) or f" See `troupe {command} --help`."
            raise TroupeError(f"`troupe {command}` has no flag {flag}.{hint}")
        kinds = _kinds(known[name])
        if not given:
            given = _take_values(remaining, kinds)
        if not given:
            raise TroupeError(f"{flag} needs a value.")
        if dict in kinds and (
            "=" in given[0] or not (str in kinds or (typing.Literal in kinds and given[0].isalpha()))
        ):
            for pair in given:
                values[name] = _merge(values.get(name, {}), known[name].convert(pair, flag), flag)
        elif list in kinds:  # free text, in which a comma parts nothing
            values[name] = [*values.get(name, []), *given]
        elif tuple in kinds:
            values[name] = [*values.get(name, []), *(Unquoted(part) for each in given for part in _split_list(each))]
        elif dict in kinds and typing.Literal in kinds and (len(given) > 1 or name in values):
            raise TroupeError(f"give {flag} either {given[0]} alone, or NAME=VALUE pairs.")
        else:  # as in most programs, the last of a repeated flag counts
            values[name] = Unquoted(given[0])
    return positional, values


def add_ons_among(words: Sequence[str]) -> tuple[str, ...]:
    """Returns the add-ons that `--add` names, or else the file of `--config`. They decide which other flags exist."""
    known = {"add": settings_of(AgentConfig)["add"], "config": Setting("config", str, None)}
    own, is_own = [], False
    for word in words:
        is_own = word.partition("=")[0].lstrip("-") in known if _is_flag(word) else is_own
        own += [word] * is_own
    _, values = parse_flags(own, known, "train")
    if "add" not in values and "config" in values:
        values = read_mapping(Path(values["config"]))
    return known["add"].convert(values.get("add", ()), "--add")


def _is_flag(word: str) -> bool:
    return word.startswith("--") or (word.startswith("-") and word[1:2].isalpha())


def _split_list(text: str) -> list[str]:
    return [part.strip(" '\"") for part in text.strip("[]() ").split(",") if part.strip()]


def _merge(earlier: Any, later: Any, flag: str) -> dict[str, Any]:
    if not isinstance(earlier, dict) or not isinstance(later, dict):
        raise TroupeError(f"give {flag} either once, or each time as NAME=VALUE.")
    return earlier | later


def _take_values(remaining: list[str], kinds: set[Any]) -> list[str]:
    if bool in kinds:
        words = (*_TRUTH_WORDS, "auto") if typing.Literal in kinds else _TRUTH_WORDS
        is_given = bool(remaining) and remaining[0].lower() in words
        return [remaining.pop(0) if is_given else "true"]
    taken: list[str] = []
    while remaining and not _is_flag(remaining[0]):
        if taken and not (kinds & {tuple, list} or (dict in kinds and "=" in remaining[0])):
            break
        taken.append(remaining.pop(0))
    return taken


def describe_flags(title: str, settings: Sequence[Setting]) -> str:
    width, column = min(shutil.get_terminal_size((100, 20)).columns, 110), 32
    lines = [f"{title}:"]
    for setting in settings:
        text = setting.help
        if typing.get_origin(setting.type) is typing.Literal:
            text += f" One of {', '.join(map(str, typing.get_args(setting.type)))}."
        if setting.default not in (None, "", (), [], {}) and setting.default is not False:
            text += f" [{show_default(setting.default)}]"
        usage = f"  {_usage(setting)}"
        body = textwrap.wrap(text, max(width - column, 30)) or [""]
        lines.append(usage if len(usage) >= column - 1 else usage.ljust(column) + body.pop(0))
        lines += [" " * column + line for line in body]
    return "\n".join(lines)


def show_default(value: Any) -> str:
    if isinstance(value, tuple):
        return " ".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) or value is None else str(value)


def _usage(setting: Setting) -> str:
    kinds, flag = _kinds(setting), flag_of(setting.name)
    if bool in kinds:
        return flag if setting.default is False else f"--[no-]{flag[2:]}"
    if kinds == {typing.Literal, int}:
        return f"{flag} NAME|N"
    placeholders = {str: "TEXT", dict: "KEY=VALUE...", tuple: "VALUE...", int: "N", float: "X", typing.Literal: "NAME"}
    placeholders[list] = "TEXT..."
    return f"{flag} {next((text for kind, text in placeholders.items() if kind in kinds), 'VALUE')}"

"""Print a page of the reference: `api`, with every name in an `__all__`, or `commands`, with every command's flags."""

import ast
import importlib
import inspect
import sys
import textwrap
import typing
from collections.abc import Iterator
from typing import Any, Literal

from troupe import configs
from troupe.cli.commands import COMMANDS
from troupe.cli.flags import flag_of, show_default
from troupe.configs import AgentConfig, RunConfig
from troupe.configs.catalog import BUILT_IN, config_type
from troupe.configs.settings import Setting, settings_of

PACKAGES = ["experiments", "agents", "actors", "learners", "replay", "networks", "environments", "configs", "runtime"]
AGENT_FILES = ["actor_critic", "trust_region", "return_range", *BUILT_IN, "discrete_sac"]
MODULES = [f"troupe.{name}" for name in [*PACKAGES, *(f"agents.{file}" for file in AGENT_FILES)]]
ADD_ONS = ("rnd", "gail", "sqil", "lagrangian")
PUBLIC_CONFIGS = {*configs.__all__, *(entry.config.__name__ for entry in BUILT_IN.values())}
ALIASES = {"Nest": "An array, or dicts and tuples of nests."}
INTRODUCTION = """# API reference

What this page lists is public, and keeps working from release to release. Methods that it leaves out are Troupe's own.
`scripts/api` writes it from the code.

A config's table has the fields that it adds to its bases, or for which it has another default.
Each field is also a flag: `batch_size` is `--batch-size`.
[`RunConfig`](#runconfig) has the fields that every run has.
"""
ON_COMMANDS = """# Commands

This page lists each command's own flags, and `scripts/api` writes it from the code.
`train`, `learner`, `sweep` and `resume` also take the fields of
[the run](api.md#runconfig) and of [the agent](agents/README.md).
"""


def reference() -> Iterator[str]:
    yield INTRODUCTION
    for name in MODULES:
        module = importlib.import_module(name)
        yield f"## {name}\n\n{inspect.cleandoc(module.__doc__ or '')}\n"
        for public in module.__all__:
            yield f"### {public}\n"
            yield from [ALIASES[public] + "\n"] if public in ALIASES else describe(getattr(module, public))
    yield from describe_add_ons()


def describe(thing: Any) -> Iterator[str]:
    source = textwrap.dedent(inspect.getsource(thing))
    node = ast.parse(source).body[0]
    assert isinstance(node, ast.ClassDef | ast.FunctionDef)
    if not (text := ast.get_docstring(node)):
        raise SystemExit(f"{thing.__module__}.{node.name} is public, and has no docstring.")
    if isinstance(node, ast.FunctionDef):
        yield f"```text\n{signature(node)}\n```\n\n{text}\n"
        return
    bases = f"({', '.join(map(ast.unparse, node.bases))})" if node.bases else ""
    lines, methods = [f"class {node.name}{bases}"], [each for each in node.body if isinstance(each, ast.FunctionDef)]
    if not issubclass(thing, AgentConfig | RunConfig):
        fields = [each for each in node.body if isinstance(each, ast.AnnAssign)]
        lines += [line for each in fields for line in source.splitlines()[each.lineno - 1 : each.end_lineno]]
    if not text.startswith(("From `", "Replay, from `", "What `")):  # those are made by Troupe
        lines += [f"    {signature(each)}" for each in methods if each.name == "__init__"]
    yield "```text\n{}\n```\n\n{}\n".format("\n".join(lines), text)
    if issubclass(thing, AgentConfig | RunConfig):
        yield from describe_config(thing)
    for method in methods:
        if (text := ast.get_docstring(method)) and (method.name == "__call__" or not method.name.startswith("_")):
            yield f"- `{signature(method)}`  \n{textwrap.indent(text, '  ')}\n"


def describe_config(config: type) -> Iterator[str]:
    public = [each for each in config.__mro__[1:] if each.__name__ in PUBLIC_CONFIGS]
    nearest = [each for each in public if not any(other is not each and issubclass(other, each) for other in public)]
    inherited = {name: each for base in reversed(nearest) for name, each in settings_of(base).items()}
    if nearest:
        yield f"It has the fields of {' and '.join(f'[`{e.__name__}`](#{e.__name__.lower()})' for e in nearest)}.\n"
    own = [
        each
        for name, each in settings_of(config).items()
        if name not in inherited or (each.default, each.help) != (inherited[name].default, inherited[name].help)
    ]
    yield table("field", {each.name: each for each in own})


def describe_add_ons() -> Iterator[str]:
    yield "## Settings of add-ons\n\n`--add NAME` gives a run these fields.\n"
    fields = settings_of(config_type("sac", ADD_ONS))
    yield table("field", {name: each for name, each in fields.items() if name.startswith(ADD_ONS)})


def commands() -> Iterator[str]:
    yield ON_COMMANDS
    for name, command in COMMANDS.items():
        yield f"## {name}\n\n`{f'troupe {name} {command.usage}'.strip()}`\n\n{command.__doc__}\n"
        if flags := settings_of(command):
            yield table("flag", {flag_of(key): each for key, each in flags.items()})


def table(title: str, settings: dict[str, Setting]) -> str:
    lines = [f"| {title} | default | meaning |", "|---|---|---|"]
    for name, each in settings.items():
        bounds = {key: each.metadata.get(key) for key in ("at_least", "above", "at_most", "below")}
        limits = " and ".join(
            f"{key.replace('_', ' ')} {limit:,}" for key, limit in bounds.items() if limit is not None
        )
        choices = ", ".join(map(str, typing.get_args(each.type))) if typing.get_origin(each.type) is Literal else ""
        meaning = each.help + (f" One of {choices}." if choices else "") + (f" It is {limits}." if limits else "")
        default = "" if each.default in ("", (), [], {}) else f"`{show_default(each.default)}`"
        lines.append(f"| `{name}` | {default} | {meaning.replace('|', '&#124;')} |")
    return "\n".join(lines) + "\n"


def signature(node: ast.FunctionDef) -> str:
    returns = f" -> {ast.unparse(node.returns)}" if node.returns and node.name != "__init__" else ""
    if "property" in map(ast.unparse, node.decorator_list):
        return node.name + returns.replace(" ->", ":")
    parameters = ast.unparse(node.args).removeprefix("self").removeprefix("cls").removeprefix(", ")
    return f"{node.name}({parameters}){returns}"


if __name__ == "__main__":
    print("\n".join({"api": reference, "commands": commands}[sys.argv[1]]()).rstrip())

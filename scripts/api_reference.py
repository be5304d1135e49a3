"""Print the API reference: every name in an `__all__`, with its signature as written and its docstring."""

import ast
import importlib
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any

from troupe.configs import AgentConfig, RunConfig
from troupe.configs.catalog import BUILT_IN

PACKAGES = ["experiments", "agents", "actors", "learners", "replay", "networks", "environments", "configs", "runtime"]
AGENT_FILES = ["actor_critic", "trust_region", "return_range", *BUILT_IN, "discrete_sac"]
MODULES = [f"troupe.{name}" for name in [*PACKAGES, *(f"agents.{file}" for file in AGENT_FILES)]]
ALIASES = {"Nest": "An array, or dicts and tuples of nests."}
INTRODUCTION = """# API reference

What this page lists is public, and keeps working from release to release. Methods that it leaves out are Troupe's own.
`scripts/api` writes it from the docstrings. `troupe train AGENT --help` lists the fields of configs.
"""


def reference() -> Iterator[str]:
    yield INTRODUCTION
    for name in MODULES:
        module = importlib.import_module(name)
        yield f"## {name}\n\n{inspect.cleandoc(module.__doc__ or '')}\n"
        for public in module.__all__:
            yield f"### {public}\n"
            yield from [ALIASES[public] + "\n"] if public in ALIASES else describe(getattr(module, public))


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
    for method in methods:
        if (text := ast.get_docstring(method)) and (method.name == "__call__" or not method.name.startswith("_")):
            yield f"- `{signature(method)}`  \n{textwrap.indent(text, '  ')}\n"


def signature(node: ast.FunctionDef) -> str:
    returns = f" -> {ast.unparse(node.returns)}" if node.returns and node.name != "__init__" else ""
    if "property" in map(ast.unparse, node.decorator_list):
        return node.name + returns.replace(" ->", ":")
    parameters = ast.unparse(node.args).removeprefix("self").removeprefix("cls").removeprefix(", ")
    return f"{node.name}({parameters}){returns}"


if __name__ == "__main__":
    print("\n".join(reference()).rstrip())

"""Who may import whom. Imports inside functions count, and so do those for type checkers."""

import ast
import graphlib
import importlib
import importlib.util

import pytest
from kit import ROOT

FOLDERS = [
    *("runtime", "configs", "environments", "networks", "replay", "learners", "actors", "agents"),
    *("cluster", "experiments", "cli"),
]
FILES = {
    ".".join(["troupe", *path.relative_to(ROOT).with_suffix("").parts]).removesuffix(".__init__"): path
    for folder in FOLDERS
    for path in (ROOT / folder).rglob("*.py")
}


def imports_of(path, package):
    """Each (module, name) that a file imports from Troupe; the name is None for a whole module."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names if alias.name.startswith("troupe"))
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names if module.startswith("troupe") else []:
                yield (f"{module}.{alias.name}", None) if f"{module}.{alias.name}" in FILES else (module, alias.name)


IMPORTS = {
    module: list(imports_of(path, module if path.name == "__init__.py" else module.rpartition(".")[0]))
    for module, path in FILES.items()
}
GRAPH = {module: {imported for imported, _ in imports} for module, imports in IMPORTS.items()}


def test_each_folder_imports_only_from_those_above_it():
    for module, imported in GRAPH.items():
        assert all(FOLDERS.index(each.split(".")[1]) <= FOLDERS.index(module.split(".")[1]) for each in imported), (
            module
        )


def test_no_file_is_in_an_import_circle():
    assert "troupe.experiments.training.opening" in GRAPH["troupe.experiments.training.launch"], (
        "that import is inside a function"
    )
    assert set(graphlib.TopologicalSorter(GRAPH).static_order()) == set(FILES)


def is_public(module, name):
    return name is None or name in getattr(importlib.import_module(module), "__all__", ())


@pytest.mark.parametrize("agent", ["sac", "discrete_sac", "crossq", "mpo", "iql", "d4pg", "crr", "r2d2"])
def test_these_agents_use_public_names_alone(agent):
    own = ("troupe.agents.agent", "troupe.configs.built_in.off_policy", "troupe.configs.built_in.offline")  # exported
    assert [each for each in IMPORTS[f"troupe.agents.{agent}"] if each[0] not in own and not is_public(*each)] == []


def test_the_examples_use_public_names_alone():
    for path in (ROOT / "examples").glob("*.py"):
        assert [each for each in imports_of(path, "") if not is_public(*each)] == [], path


def test_the_loops_touch_nothing_private_of_their_parts():
    for module, path in FILES.items():
        if module.startswith(("troupe.experiments", "troupe.cluster")):
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.startswith("__"):
                    is_own = isinstance(node.value, ast.Name) and node.value.id in ("self", "sys", "os")
                    assert is_own or node.attr in ("_replace", "_asdict", "_fields", "_repr_png_"), (
                        module,
                        node.lineno,
                    )

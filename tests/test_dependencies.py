"""Every module that the source imports comes from a distribution that pyproject.toml asks for."""

import ast
import functools
import importlib.metadata
import sys
import tomllib

import pytest
from kit import ROOT
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from troupe.environments.suites.registry import _EXTRAS_BY_ENTRY_POINT, _PACKAGES_BY_ID

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PROJECT, EXTRAS = PYPROJECT["project"], PYPROJECT["project"]["optional-dependencies"]
SOURCES = [
    path
    for package in PYPROJECT["tool"]["setuptools"]["packages"]
    for path in ROOT.joinpath(*package.split(".")[1:]).glob("*.py")
    if path.stem not in ("server_main", "server_checkpoints", "server_tls")  # they run in the server's own environment
]
BEHIND_AN_EXTRA = {"tables": "tables", "reports": "report"}  # These folders are imported once their extra is found.


def distributions(requirements, extra=""):
    """Those named, and those that their extras add, as `minari[hdf5]` adds h5py. Never their plain dependencies."""
    found = set()
    for requirement in map(Requirement, requirements):
        marker, name = requirement.marker, canonicalize_name(requirement.name)
        if marker and not marker.evaluate({"extra": extra}):
            continue
        found.add(name)
        for wanted in requirement.extras:
            if name == PROJECT["name"]:
                found |= distributions(EXTRAS[wanted])
            else:
                added = [text for text in importlib.metadata.requires(name) if "extra ==" in text]
                found |= distributions(added, wanted)
    return found


@functools.cache
def modules_in(distribution):
    """By their files, since `google.protobuf` and `google.cloud` share a name and nothing else."""
    found = set()
    for file in importlib.metadata.files(distribution):
        if file.suffix in (".py", ".so"):
            parts = [*file.parent.parts, file.name.partition(".")[0]]
            found |= {".".join(parts[:length]) for length in range(1, len(parts) + 1)}
    return found


def is_supplied(module, requirements):
    return any(module in modules_in(name) for name in distributions(requirements) - {PROJECT["name"]})


def faults_in(source, extra=None):
    tree, faults = ast.parse(source), []
    for_types = {
        inner
        for node in ast.walk(tree)
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
        for inner in node.body
    }
    for node in ast.walk(tree):
        requirements = PROJECT["dependencies"] + (EXTRAS["test"] if node in for_types else EXTRAS.get(extra, []))
        if isinstance(node, ast.Import):
            modules = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            modules = [f"google.{alias.name}" for alias in node.names] if node.module == "google" else [node.module]
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "import_extra":
            if not all(isinstance(argument, ast.Constant) for argument in node.args[:2]):
                continue  # from a table, which has a test of its own
            modules, requirements = [node.args[0].value], EXTRAS.get(node.args[1].value, [])
            if node.args[1].value == "dm-control" and sys.version_info >= (3, 13):
                continue
        else:
            continue
        for module in modules:
            is_standard = module.partition(".")[0] in sys.stdlib_module_names
            if "pickle" in module or not (is_standard or is_supplied(module, requirements)):
                faults.append(module)
    return faults


def test_every_import_is_supplied_by_a_declared_distribution_and_none_unpickles():
    assert len(SOURCES) > 100
    faults = {str(path): faults_in(path.read_text(), BEHIND_AN_EXTRA.get(path.parent.name)) for path in SOURCES}
    assert {path: found for path, found in faults.items() if found} == {}


def test_the_extras_that_gymnasiums_suites_name_supply_their_modules():
    for module, extra in (_EXTRAS_BY_ENTRY_POINT | _PACKAGES_BY_ID).values():
        assert is_supplied(module, EXTRAS[extra]), module


def test_the_test_extra_holds_every_other_that_needs_no_gpu():
    (ours, *others) = (Requirement(text) for text in EXTRAS["test"] if text.startswith(PROJECT["name"]))
    assert ours.extras.union(*(each.extras for each in others)) == EXTRAS.keys() - {"test", "cuda"}


@pytest.mark.parametrize(
    ("source", "fault"),
    [
        ("import numpy, opt_einsum", "opt_einsum"),  # installed, but only because JAX needs it
        ("import tree", "tree"),
        ("import env", "env"),  # a part of the name `dm-env`
        ("from google import cloud", "google.cloud"),
        ("def late():\n    import optuna", "optuna"),
        ("import_extra('optuna', 'plot', '')", "optuna"),
        ("import_extra('optuna', 'swep', '')", "optuna"),
        ("import_extra('google.cloud.storage', 'minari', '')", "google.cloud.storage"),
        ("import pickle", "pickle"),
    ],
)
def test_an_undeclared_import_is_found(source, fault):
    assert faults_in(source) == [fault]

"""Finds the user's source files that Ray's workers need: those that are imported, and nothing that lies beside them."""

import ast
import importlib.machinery
import importlib.util
import re
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

_SUFFIXES = (*importlib.machinery.EXTENSION_SUFFIXES, ".py")
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib"))


def copy_users_source(folder: Path) -> list[str]:
    """Copies the source into `folder`, and returns the modules and packages there, for Ray's `py_modules`."""
    for name, file in _users_modules().items():
        depth = name.count(".") + (file.stem == "__init__")
        if depth or file.suffix == ".py":  # Ray takes a compiled module only as part of a package
            copy = folder.joinpath(*name.split(".")[:depth], file.name)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
    return sorted(map(str, folder.iterdir()))


def _users_modules() -> dict[str, Path]:
    """Returns the user's modules that this process has imported, and those that their functions would import."""
    found = {}
    for name, module in list(sys.modules.items()):
        attributes = getattr(module, "__dict__", {})
        own_name = getattr(attributes.get("__spec__"), "name", name)  # differs for `python -m`
        if isinstance(file := attributes.get("__file__"), str) and _is_users(own_name, Path(file)):
            found[name] = Path(file)
    unread = list(found)
    while unread:
        for name in _named_in(importer := unread.pop(), found[importer]):
            for each, path in _files_of(name):
                if each not in found and _is_users(each, path):
                    found[each] = path
                    unread.append(each)
    return found


def _is_users(name: str, file: Path) -> bool:
    is_installed = str(file).startswith(_INSTALLED) or any(part.endswith("-packages") for part in file.parts)
    return not is_installed and not name.startswith("troupe.") and file.name.endswith(_SUFFIXES) and file.is_file()


def _named_in(module: str, file: Path) -> Iterator[str]:
    """Yields the modules in a file's imports, and in its strings of the form MODULE:NAME, such as entry points."""
    package = (module if file.stem == "__init__" else module.rpartition(".")[0]).split(".")
    try:
        tree = ast.parse(file.read_bytes() if file.suffix == ".py" else "")
    except SyntaxError:  # whoever imports it is told so
        return
    for node in ast.walk(tree):
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(source, names, level):
                base = package[: len(package) - level + 1] if level else []
                yield from (".".join(filter(None, [*base, source, alias.name])) for alias in names)
            case ast.Constant(str(text)) if re.fullmatch(r"\w+(\.\w+)*:[\w.-]+", text):
                yield text.partition(":")[0]


def _files_of(name: str) -> Iterator[tuple[str, Path]]:
    """Yields the files of a module and of the packages that hold it, without running any of them."""
    top, *rest = name.split(".")
    spec = getattr(sys.modules[top], "__spec__", None) if top in sys.modules else importlib.util.find_spec(top)
    while spec:
        if spec.origin:
            yield name.rsplit(".", len(rest))[0], Path(spec.origin)
        folders = list(spec.submodule_search_locations or ())
        spec = importlib.machinery.PathFinder.find_spec(rest.pop(0), folders) if rest else None

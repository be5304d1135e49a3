"""Matches two agents' parameters, layer by layer, by name and shape."""

import re
from collections.abc import Container, Iterable

import jax
import numpy as np

from ...learners.layout import Layout, Trees

Module = dict[str, np.ndarray]  # one layer's arrays, which are taken together or not at all
Modules = dict[str, Module]  # by path, which starts with the group
_MOST_NAMED = 8


class Fit:
    """Decides which modules a run takes from its source. `taken` and `misfits` map our names to the source's."""

    def __init__(self, own: Trees, theirs: Trees, is_clone: bool, for_other_parts: Container[str]) -> None:
        self._own, self._theirs = _modules_of(own), _modules_of(theirs)
        self.taken: dict[str, str] = {}
        self.misfits: dict[str, str] = {}
        for name, module in self._own.items():
            if (there := _name_in_a_clone(name) if is_clone else name) in self._theirs:
                fits = _shapes(module) == _shapes(self._theirs[there]) and name not in for_other_parts
                (self.taken if fits else self.misfits)[name] = there

    @property
    def takes_a_layer(self) -> bool:
        """Whether any layer is taken. Statistics and temperatures alone make no warm start."""
        return any(name in self.taken for name in _layers(self._own))

    def fresh_layers(self) -> list[str]:
        """Return the layers that start afresh, and the statistics, which change what a layer sees."""
        statistics = [name for name, module in self._own.items() if "variance" in module]
        return [name for name in [*_layers(self._own), *statistics] if name not in self.taken]

    def apply(self, own: Trees, theirs: Trees) -> Trees:
        """Return `own` with the taken modules from `theirs`. Both may also be target networks."""
        offered = _modules_of(theirs)
        modules = _modules_of(own) | {name: offered[there] for name, there in self.taken.items()}
        return jax.tree.unflatten(jax.tree.structure(own), [modules[module][name] for module, name in _places(own)])

    def describe_shapes(self) -> str:
        def listed(modules: Modules) -> str:
            return name_some(f"{name} {_shapes(modules[name])}" for name in _layers(modules))

        return f"It has {listed(self._theirs)}. This run needs {listed(self._own)}."

    def report(self) -> list[str]:
        matched = {*self.taken.values(), *self.misfits.values()}
        lines = {
            "took": _by_group(self.taken, self._own),
            "did not fit": [f"{name} ({self._why_it_does_not_fit(name)})" for name in self.misfits],
            "left there": _by_group([name for name in self._theirs if name not in matched], self._theirs),
            "starts afresh": _by_group([name for name in self._own if name not in self.taken], self._own),
        }
        return [f"{title}: {name_some(names)}" for title, names in lines.items() if names]

    def _why_it_does_not_fit(self, name: str) -> str:
        here, there = _shapes(self._own[name]), _shapes(self._theirs[self.misfits[name]])
        return "for other parts of the observation or action" if here == there else f"{here} here, {there} there"


def name_some(names: Iterable[str]) -> str:
    names = list(names)
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more


def _name_in_a_clone(name: str) -> str:
    """Return a module's name in a cloned policy, of which only the torso and the head are taken, not the spread."""
    if re.match(r"network/((~state/)?value|.*_spread$)", name):
        return name
    return re.sub(r"^network/(~state/)?((policy|shared)/~/torso/)?", r"policy/\1", name)


def _places(trees: Trees) -> list[tuple[str, str]]:
    """Return the module and the name of each array, in the order of the leaves."""
    paths = [f"{group}/{name}" for group in sorted(trees) for name, _ in Layout(trees[group]).describe()]
    return [path.rpartition("/")[::2] for path in paths]


def _modules_of(trees: Trees) -> Modules:
    modules: Modules = {}
    for (module, name), array in zip(_places(trees), jax.tree.leaves(trees), strict=True):
        modules.setdefault(module, {})[name] = array
    return modules


def _layers(modules: Modules) -> list[str]:
    """Return the modules that hold a matrix or a kernel of weights, if any do."""
    weights = [name for name, module in modules.items() if "variance" not in module and "~state" not in name]
    return [name for name in weights if any(array.ndim > 1 for array in modules[name].values())] or weights


def _shapes(module: Module) -> str:
    return " ".join(f"{name}{list(array.shape)}" for name, array in module.items())


def _by_group(names: Iterable[str], among: Modules) -> list[str]:
    """Return `names`, with a group's name in place of all of its modules."""
    parted = {name.partition("/")[0] for name in among.keys() - set(names)}
    return list(dict.fromkeys(name if (group := name.partition("/")[0]) in parted else group for name in names))

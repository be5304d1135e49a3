"""Finds the layers that were trained on other parts of an observation or action, however well their shapes fit."""

import dataclasses
from typing import Any

import numpy as np

from ...agents.building.plan import Plan
from ...agents.factories import make_agent
from ...environments.specs.spaces import Nest, Space, by_path, describe, map_spaces, paths_of
from ...environments.specs.spec import EnvironmentSpec
from ...learners.layout import layouts_of
from ...runtime.errors import TroupeError


def layers_for_other_parts(source: Plan, own: Plan) -> set[str]:
    """Return our layers that read or give a part which the source lacks, or has in another place or form.

    No network says which layers those are, so it is built again with such parts wider, to see which shapes change.
    """
    theirs, ours = (dataclasses.replace(each.spec.declared(), masks="ignored") for each in (source, own))
    observation = _other_parts(theirs.observation, ours.observation)
    action = _other_parts(theirs.action, ours.action)
    is_resized = _is_resized(theirs.observation, ours.observation), _is_resized(theirs.action, ours.action)
    if sum(is_resized) == 1:  # the layers' shapes show one resized space, but two could cancel out in a critic
        observation, action = (set(), action) if is_resized[0] else (observation, set())
    if not observation and not action:
        return set()
    wider = dataclasses.replace(
        ours, observation=_widen(ours.observation, observation), action=_widen(ours.action, action)
    )
    try:
        shapes, wider_shapes = _shapes(own, ours), _shapes(own, wider)
    except Exception as error:  # a user's network may be written for one size alone
        raise TroupeError(
            f"{own.run.init_from} went from {describe(theirs.observation)} to {describe(theirs.action)}, and this run "
            f"from {describe(ours.observation)} to {describe(ours.action)}. Troupe cannot tell which layers that "
            f"concerns, since the network fails on parts of other sizes ({error!r:.200}). Give the parts the same "
            "names and shapes, or leave out --init-from."
        ) from error
    return {name.rpartition("/")[0] for name, shape in shapes.items() if wider_shapes.get(name) != shape}


def _other_parts(theirs: Nest, ours: Nest) -> set[str]:
    """Return the paths of our parts that differ from the source's part in the same place."""
    before, now = by_path(theirs, ""), by_path(ours, "")
    if len(before) == len(now) == 1 and "" in before | now:  # the only part, with a name on one side alone
        before = dict(zip(now, before.values(), strict=True))
    known = {(place, path, _form(space)) for place, (path, space) in enumerate(before.items())}
    return {path for place, (path, space) in enumerate(now.items()) if (place, path, _form(space)) not in known}


def _is_resized(theirs: Nest, ours: Nest) -> bool:
    return isinstance(theirs, Space) and isinstance(ours, Space) and _width(theirs) != _width(ours)


def _width(space: Space) -> int:
    return space.size if space.is_continuous else int(space.categories.sum())


def _form(space: Space) -> tuple[Any, ...]:
    if space.is_continuous:
        return "numbers", *(length for length in space.shape if length > 1)
    return "categories", *space.categories.ravel().tolist()


def _widen(spaces: Nest, paths: set[str]) -> Nest:
    def widen(space: Space, path: str) -> Space:
        if path not in paths:
            return space
        if not space.is_continuous:
            kind = "MultiDiscrete" if space.kind == "MultiBinary" else space.kind
            return dataclasses.replace(space, kind=kind, high=space.high + 1)
        shape = tuple(length + 1 for length in space.shape or (1,))
        low, high = np.full(shape, space.low.min()), np.full(shape, space.high.max())
        return dataclasses.replace(space, shape=shape, low=low, high=high)

    return map_spaces(widen, spaces, paths_of(spaces, ""))


def _shapes(plan: Plan, spec: EnvironmentSpec) -> dict[str, list[int]]:
    agent = make_agent(plan.run.agent, plan.config, spec, "this run")
    layouts = layouts_of(agent.groups)
    return {f"{group}/{name}": shape for group, layout in layouts.items() for name, shape in layout.describe()}

"""Gives a new learner its source's parameters, and keeps them for a resume that finds no checkpoint."""

from typing import Any

import numpy as np

from ...agents.building.plan import Plan
from ...configs.run import Which
from ...configs.yaml_text import plain
from ...environments.games.joint import check_same_game
from ...environments.specs.spaces import Nest, describe, flatten
from ...learners import Learner
from ...learners.layout import Trees, flatten_leaves, layouts_of, unflatten_all
from ...networks.actor_critic import is_for_value
from ...runtime.archives import Archive, write_tree, writing
from ...runtime.errors import TroupeError, warn
from ..results.loading import load
from ..storage.checkpoints import Checkpoint, find_policy, newest_checkpoint
from ..storage.run_folder import RunFolder
from .fitting import Fit, name_some
from .parts import layers_for_other_parts
from .settings import changed_settings, is_clone

_START = "start"
_OF_THE_ENVIRONMENTS = "sequence_ends"  # a group that follows the episodes under way, which a new run has not begun


def start_warm(learner: Learner, plan: Plan, folder: RunFolder) -> str:
    """Load the source's parameters into the learner, and return a report of what was taken and what was left."""
    kept = folder.handle / _START
    if not kept.exists():
        start = _take(learner, plan)
        with writing(kept, _START) as partial:
            write_tree(partial, _START, start)
    start, state = Archive(kept).read(_START), learner.state()
    copies = {"params": start["params"], "targets": start["targets"], "averages": start["params"]}
    taken = {copy: {name: copies[copy].get(name, own) for name, own in state[copy].items()} for copy in copies}
    learner.load_state(state | taken)
    return start["report"]


def _take(learner: Learner, plan: Plan) -> dict[str, Any]:
    path, fresh = str(plan.run.init_from), _learned(learner.params())
    source, params, targets = _read(path, plan.run.init_checkpoint)
    clones = is_clone(source.config, plan.config)
    if is_game := bool(source.spec.game or plan.spec.game):
        check_same_game(source.spec, plan.spec, path)
    fit = Fit(fresh, params, clones, () if is_game else layers_for_other_parts(source, plan))
    if not fit.takes_a_layer:
        raise TroupeError(
            f"nothing in {path} fits this run. {fit.describe_shapes()} Start from the same agent with the same "
            "network, or from BC, CRR or IQL into PPO, IMPALA or V-MPO."
        )
    if (theirs := _uint8_reading(source)) and (ours := _uint8_reading(plan)) and theirs != ours:
        raise TroupeError(f"{path} read uint8 observations as {theirs}, and this run as {ours}. Set uint8 to {theirs}.")
    _warn_if_it_acts_otherwise(fit, source, plan)
    changed = changed_settings((source.run, source.config), (plan.run, plan.config))
    settings = [f"set to suit: {', '.join(f'{name} {plain(value)}' for name, value in changed.items())}"]
    trees = {"params": fit.apply(fresh, params), "targets": fit.apply(fresh, params if clones else targets)}
    vectors = {copy: {name: flatten_leaves(tree, np) for name, tree in trees[copy].items()} for copy in trees}
    which = plan.run.init_checkpoint
    title = f"Starting from {path}" + ("" if which == "last" else f", checkpoint {which}")
    return vectors | {"report": "\n  ".join([title, *fit.report(), *(settings if changed else [])])}


def _read(path: str, which: Which) -> tuple[Plan, Trees, Trees]:
    """Return the source's plan, parameters and targets. The groups that act are as `eval` plays them."""
    source, evaluated = load(path, which)
    found, policy = find_policy(RunFolder(path), which)
    checkpoint = newest_checkpoint(found.path.parent) if which == "last" else Checkpoint(found.path)
    assert checkpoint
    state, layouts = checkpoint.read("training")["learner"], layouts_of(source.agent.groups)
    if policy == "best":  # it was saved with its critics, but without their targets
        state |= {"params": state["params"] | found.read("policy")["best"], "targets": {}}
    absent = {name for name, group in source.agent.groups.items() if group.optional} - state["params"].keys()
    layouts = {name: each for name, each in layouts.items() if name not in absent}
    if {name: len(vector) for name, vector in state["params"].items()} != {n: each.size for n, each in layouts.items()}:
        raise TroupeError(f"the checkpoint in {path} does not fit the networks that its config now describes.")
    params = state["params"] | {name: vector for name, vector in evaluated.items() if name in layouts}
    trees, targets = (_learned(unflatten_all(layouts, each)) for each in (params, params | state["targets"]))
    return source, trees, targets


def _learned(trees: Trees) -> Trees:
    return Trees({name: tree for name, tree in trees.items() if not name.endswith(_OF_THE_ENVIRONMENTS)})


def _uint8_reading(plan: Plan) -> str | None:
    observation = plan.spec.declared().observation
    spaces = [space for space in flatten(observation, observation) if space.observed_dtype == np.uint8]
    return ("codes" if any(space.holds_codes for space in spaces) else "pixels") if spaces else None


def _warn_if_it_acts_otherwise(fit: Fit, source: Plan, plan: Plan) -> None:
    path = plan.run.init_from
    of_the_policy = [name for name in fit.fresh_layers() if name.partition("/")[0] in plan.agent.policy.groups]
    fresh = [name for name in of_the_policy if not is_for_value(name.partition("/")[2])]
    if fresh:
        warn(
            f"the policy will not act as that of {path} does, since {name_some(fresh)} start afresh. If it must "
            "explore anew, set random_steps, epsilon_start or value_warmup as for a new run."
        )
    elif not _have_same_bounds(theirs := source.spec.action, ours := plan.spec.action):
        cure = "" if source.run.env else " Its bounds are its dataset's. To keep its actions, train it with --env."
        theirs, ours = describe(theirs), describe(ours)
        warn(f"{path} acted in {theirs}, so its actions are now stretched or shifted onto {ours}.{cure}")


def _have_same_bounds(one: Nest, other: Nest) -> bool:
    """Return whether two action spaces have the same bounds, whatever their types."""
    first, second = (
        np.concatenate([np.ravel([space.low, space.high]) for space in flatten(each, each)]) for each in (one, other)
    )
    return first.shape == second.shape and np.allclose(first, second)

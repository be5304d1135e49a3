"""Gives one member of a population the state of another, which is the exploit step of population-based training."""

import dataclasses
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...agents.building.plan import plan_run
from ...configs.hyperparameters import Hyperparameters, as_fields, read_hyperparameters
from ...configs.layers import Layer
from ...environments.pure.opening import open_pure
from ...runtime.archives import INDEX, Archive, write_tree, writing
from ...runtime.errors import TroupeError, import_extra
from ...runtime.seeds import Stream
from ...runtime.xla.process import prepare_jax
from ..loops.compiled.design import needs_the_host
from ..loops.compiled.round import RunStreams
from ..storage.changes import Change, read_changes, write_changes
from ..storage.checkpoints import REPLAY, newest_checkpoint, next_checkpoint
from ..storage.run_folder import RunFolder
from ..training.changing import check_change
from ..training.scoreboard import Counters
from ..training.settings import settle_run
from .search_space import SearchSpace

_OWN_COUNTERS = ("episodes", "train_seconds", "spent", "best_eval_return", "best_at")  # the target keeps these


def check_members_can_copy(agent: str, layers: Sequence[Layer], space: SearchSpace) -> None:
    """Refuse a search in which one member's checkpoint would not fit a member with other values."""
    import_extra("matplotlib", "sweep", "a population's picture")
    first = Layer({name: space.examples(name)[0] for name in space.fields})
    read_hyperparameters(first, type(settle_run(agent, layers)[1]), agent, "in a population")
    run, config = settle_run(agent, [*layers, first])
    prepare_jax(run.devices, run.deterministic)
    pure = None if run.dataset or run.actors else open_pure(run)
    plan = plan_run(run, config, pure.spec if pure else None)
    plan = dataclasses.replace(plan, is_compiled=bool(pure or run.dataset) and not needs_the_host(plan))
    for name in space.fields:
        for value in space.examples(name)[1:]:
            try:
                check_change(plan, {name: value})
            except TroupeError as error:
                raise TroupeError(f"in a population, {error}") from None


def copy_member(
    source: RunFolder,
    target: RunFolder,
    seed: int,
    before: Hyperparameters,
    after: Hyperparameters,
    replaced: dict[str, Any] | None = None,
) -> None:
    """Make the source's whole checkpoint the target's newest, so that replay and episodes match the weights.

    The target keeps its log and its best policy, and draws its random numbers from its own `seed`. `replaced` has the
    score or the failure of the state that it loses. A second call changes nothing more.
    """
    run, config = source.load_configs()
    vars(config).update(as_fields(config, after))  # values that are refused fail only this member
    if (theirs := newest_checkpoint(source.checkpoints)) is None:
        raise TroupeError(f"{source.path} has lost its checkpoints, so {target.path} cannot copy it.")
    target.path.mkdir(exist_ok=True)
    with target.locked():
        policy, training = theirs.read("policy"), theirs.read("training")
        own = newest_checkpoint(target.checkpoints)
        counters = own.read("training")["counters"] if own else dataclasses.asdict(Counters())
        training["counters"] |= {name: counters[name] for name in _OWN_COUNTERS}
        steps = policy["steps"]["last"]  # this step must still name the policy that the target itself has logged there
        policy |= {"best": own and own.read("policy")["best"], "steps": {"last": None, "best": counters["best_at"]}}
        _reseed(training, (seed, steps))
        with writing(next_checkpoint(target.checkpoints), "training") as partial:
            write_tree(partial, "policy", policy)
            write_tree(partial, "training", training)
            if (theirs.path / REPLAY).is_dir():
                _copy_replay(theirs.path / REPLAY, partial / REPLAY, (seed, steps))
        earlier = [each for each in read_changes(target) if each.steps < steps]
        write_changes(target, [*earlier, Change(steps, "sweep", before, after, source.path.name, replaced)])
        target.clear_outcome()
        target.write_config(dataclasses.replace(run, seed=seed), config)


def _reseed(training: dict[str, Any], seed: tuple[int, int]) -> None:
    """Replace the random streams that a checkpoint holds. The others follow from the seed in the run's config."""
    training["learner"]["key"] = np.random.SeedSequence([*seed, Stream.LEARNER]).generate_state(2)
    loop = training["loop"] or {}
    if leaves := loop.get("scanned"):  # a compiled run's streams come first, with a number for each device
        streams = RunStreams.of((*seed, Stream.ENVIRONMENT), len(leaves[0]))
        leaves[: len(streams)] = streams
    for actor, environments in enumerate(loop.get("environments", ())):
        environments["random"] = _generator_state(*seed, Stream.ENVIRONMENT, actor)


def _copy_replay(source: Path, target: Path, seed: tuple[int, int]) -> None:
    """Copy a saved table, with other random numbers for its sampling."""
    state = Archive(source, only="table").read("table")
    rings = [ring for ring in state.get("rings", ()) if "random" in ring]
    if not rings:
        shutil.copytree(source, target)
        return
    for index, ring in enumerate(rings):
        ring["random"] = _generator_state(*seed, Stream.REPLAY, index)
    with writing(target, "table") as partial:
        shutil.copytree(source, partial, ignore=shutil.ignore_patterns(INDEX), dirs_exist_ok=True)
        write_tree(partial, "table", state)


def _generator_state(*seed: int) -> Any:
    return np.random.default_rng(seed).bit_generator.state

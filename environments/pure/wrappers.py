"""Checks and copies the wrappers around an environment in JAX. Troupe batches and resets it, so they must not."""

import collections
import re
from collections.abc import Sequence
from typing import Any

import jax

from ...runtime.errors import TroupeError
from ..host.wrappers import layers_of, moments_in
from .libraries import library_of

_ONLY_RESET = ("AutoResetWrapper", "AutoResetEnvWrapper", "GymAutoResetWrapper", "DmEnvAutoResetWrapper")
_BATCHES_OR_RESETS = re.compile(r"Vmap|(?<!No)AutoReset|OptimisticReset|^VecEnv$|^BatchEnv")
_NORMALIZES = re.compile(r"Normali[sz]|RunningMean")


def without_resets(env: Any, name: str) -> Any:
    """Returns a copy of the environment and its wrappers, without the wrappers that only reset."""
    *wrappers, core = layers_of(env)
    wrappers = [each for each in wrappers if type(each).__name__ not in _ONLY_RESET]
    for kind in (type(each).__name__ for each in wrappers):
        if _BATCHES_OR_RESETS.search(kind):
            raise TroupeError(f"{name}: Troupe batches and resets environments itself. Leave out {kind}.")
    return _copied([*wrappers, core], {})


def with_attribute(env: Any, name: str, value: Any) -> Any:
    """Returns a copy of the environment and its wrappers, with a new value wherever one has this attribute."""
    return _copied(list(layers_of(env)), {name: value})


def _copied(layers: Sequence[Any], changes: dict[str, Any]) -> Any:
    """Returns a copy of the first layer, wrapped around copies of the others."""
    layer, *inside = layers
    twin = object.__new__(type(layer))  # `copy.copy` would loop in a wrapper's `__getattr__`.
    vars(twin).update({key: changes.get(key, value) for key, value in vars(layer).items()})
    if inside:
        (_, old, *_), new = layers_of(layer), _copied(inside, changes)
        vars(twin).update({key: new for key, value in vars(layer).items() if value is old})
    return twin


def refuse_running_statistics(made: Any, state: Any, name: str) -> None:
    """Refuses a wrapper that adds running statistics to the environment's `state`, which every reset wipes.

    No interface declares these, so they are known by the names of their fields or of the wrapper.
    """
    env, *params = made if isinstance(made, tuple) else (made,)
    *wrappers, core = layers_of(env)
    normalizing = [bool(_NORMALIZES.search(type(each).__name__)) for each in wrappers]
    if not wrappers or not (any(normalizing) or _count_statistics(state)):
        return
    starts = [_start_of(each, params if library_of(each) == library_of(env) else []) for each in (*wrappers, core)]
    for wrapper, normalizes, outer, inner in zip(wrappers, normalizing, starts, starts[1:], strict=False):
        adds_state = inner is not None and len(jax.tree.leaves(outer)) > len(jax.tree.leaves(inner))
        if _count_statistics(outer) > _count_statistics(inner) or (normalizes and adds_state):
            raise TroupeError(
                f"{name} is wrapped in {type(wrapper).__name__}, which keeps running statistics in the "
                "environment's state. That is made anew for every episode, so they would be wiped. Remove the "
                "wrapper. Every agent has --normalize-observations, and PPO, IMPALA and V-MPO have "
                "--normalize-rewards, whose statistics are stored with the run."
            )


def _start_of(env: Any, params: Sequence[Any]) -> Any:
    """Returns the shapes of all that a reset gives, or None for an environment of an unknown kind."""
    library, key = library_of(env), jax.random.key(0)
    if library in ("gymnax", "craftax"):
        return jax.eval_shape(lambda: env.reset(key, *(params or [env.default_params])))
    if library == "xminigrid":
        return jax.eval_shape(lambda: env.reset(*(params or [env.default_params()]), key))
    return library and jax.eval_shape(lambda: env.init(key) if library == "pgx" else env.reset(key))


def _count_statistics(tree: Any) -> int:
    """Counts the tree's nodes whose fields are named as those of a running mean are."""
    fields = collections.defaultdict(set)
    for path, _ in jax.tree.leaves_with_path(tree):
        for depth, key in enumerate(path):
            fields[path[:depth]].add(jax.tree_util.keystr((key,), simple=True))
    return sum(bool(moments_in(names)) for names in fields.values())

"""Flax's two kinds of module. Both take batches."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters.partial_eval import dce_jaxpr

from ...runtime.errors import TroupeError
from ...runtime.extras import import_extra
from .bridge import Arrays, Foreign, check_arguments, mode_arguments


class Linen(Foreign):
    """A module, or a class that needs no arguments."""

    library = "linen"

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._flax = import_extra("flax", "flax", "a network in linen")
        if inspect.isclass(module):
            check_arguments(module, "NAME(). Give its fields defaults, or name an instance")
            self.module = module()

    def init(self, key: jax.Array, inputs: tuple[Any, ...], options: Mapping[str, Any]) -> tuple[Arrays, Any]:
        """Also returns the names of the random streams that the module asks for."""
        options, streams = {**mode_arguments(self.module.__call__, True), **options}, ["params", "dropout"]
        while True:
            known = list(streams)
            try:
                with self._flax.linen.intercept_methods(_noting_streams(streams)):
                    collections = dict(self.module.init(_linen_keys(key, known), *inputs, **options))
                return Arrays(collections.pop("params", {}), collections), streams
            except self._flax.errors.InvalidRngError:
                # A scan passes on only the streams that it names. If it lacked one that is known now, try with that.
                if streams == known:
                    raise

    def apply(
        self, arrays: Arrays, rest: Any, key: jax.Array | None, inputs: tuple[Any, ...], options: Mapping[str, Any]
    ) -> tuple[Any, Any]:
        options = {**mode_arguments(self.module.__call__, key is not None), **options}
        variables = {"params": arrays.weights, **arrays.state}
        keys = None if key is None else _linen_keys(key, rest)
        return self.module.apply(variables, *inputs, rngs=keys, mutable=list(arrays.state), **options)


def _linen_keys(key: jax.Array, streams: Sequence[str]) -> dict[str, jax.Array]:
    """A stream without a key of its own would fall back on that of `params`, which a scan seldom splits."""
    return {name: jax.random.fold_in(key, place) if place else key for place, name in enumerate(streams)}


def _noting_streams(streams: list[str]) -> Callable[..., Any]:
    """Returns a linen interceptor that appends to `streams` each new name for which a module asks."""

    def intercept(call: Callable[..., Any], arguments: Any, options: Any, context: Any) -> Any:
        if (scope := context.module.scope) is not None:

            def has_rng(name: str) -> bool:  # `make_rng` asks this too
                if name not in streams:
                    streams.append(name)
                return type(scope).has_rng(scope, name)

            scope.has_rng = has_rng
        return call(*arguments, **options)

    return intercept


class NNX(Foreign):
    """A class that is made as `NAME(*inputs, rngs=...)`, with a batch of one."""

    library = "nnx"

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._nnx = import_extra("flax.nnx", "flax", "a network in NNX")

    def init(self, key: jax.Array, inputs: tuple[Any, ...], options: Mapping[str, Any]) -> tuple[Arrays, Any]:
        nnx, examples = self._nnx, jax.tree.map(lambda leaf: jnp.zeros_like(leaf[:1]), inputs)
        check_arguments(self.module, "NAME(observation, rngs=...)", *examples, rngs=None)
        model = self.module(*examples, rngs=nnx.Rngs(key))
        graph, weights, random, state = nnx.split(model, nnx.Param, nnx.RngState, ...)
        like = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), (weights, state, random))
        return Arrays(nnx.to_pure_dict(weights), nnx.to_pure_dict(state)), (graph, *like)

    def apply(
        self, arrays: Arrays, rest: Any, key: jax.Array | None, inputs: tuple[Any, ...], options: Mapping[str, Any]
    ) -> tuple[Any, Any]:
        nnx, (graph, *like, random) = self._nnx, rest
        is_training = key is not None

        def call(key: jax.Array) -> tuple[Any, Any]:
            filled = jax.tree.unflatten(jax.tree.structure(like), jax.tree.leaves(arrays))
            model = nnx.merge(graph, *filled, _new_streams(random, key))
            model.train() if is_training else model.eval()
            outputs = model(*inputs, **mode_arguments(model.__call__, is_training), **options)
            return outputs, nnx.to_pure_dict(nnx.split(model, nnx.Param, nnx.RngState, ...)[3])

        if key is None:
            # `nnx.RNN` and `nnx.scan` need keys even to act. Any key will do, so long as no output depends on it.
            key = jax.random.key(0)
            if jax.tree.leaves(random) and _depends_on_key(lambda key: call(key)[0], key):
                raise TroupeError(
                    f"network {self.name} draws random numbers in inference mode, where they would be the same on "
                    "every call. Give its call an argument `train`, and draw them only while that is true."
                )
        return call(key)


def _depends_on_key(function: Callable[[jax.Array], Any], key: jax.Array) -> bool:
    program = jax.make_jaxpr(function)(key).jaxpr
    return dce_jaxpr(program, [True] * len(program.outvars))[1][-1]


def _new_streams(like: Any, key: jax.Array) -> Any:
    """A module's own keys and counts are not kept: each call brings a key."""
    leaves, structure = jax.tree.flatten(like)
    streams = [
        jax.random.split(jax.random.fold_in(key, place), leaf.shape)
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        else jnp.zeros(leaf.shape, leaf.dtype)
        for place, leaf in enumerate(leaves)
    ]
    return jax.tree.unflatten(structure, streams)

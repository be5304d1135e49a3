"""Flax's two kinds of module. Both take batches."""

import inspect
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from ...runtime.extras import import_extra
from .bridge import Arrays, Foreign, check_arguments, mode_arguments


class Linen(Foreign):
    """A module, or a class that needs no arguments."""

    library = "linen"

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        if inspect.isclass(module):
            check_arguments(module, "NAME(). Give its fields defaults, or name an instance")
            self.module = module()

    def init(self, key: jax.Array, inputs: tuple[Any, ...], options: Mapping[str, Any]) -> tuple[Arrays, None]:
        collections = dict(self.module.init(key, *inputs, **mode_arguments(self.module.__call__, True), **options))
        return Arrays(collections.pop("params", {}), collections), None

    def apply(
        self, arrays: Arrays, rest: None, key: jax.Array | None, inputs: tuple[Any, ...], options: Mapping[str, Any]
    ) -> tuple[Any, Any]:
        options = {**mode_arguments(self.module.__call__, key is not None), **options}
        variables = {"params": arrays.weights, **arrays.state}
        return self.module.apply(variables, *inputs, rngs=key, mutable=list(arrays.state), **options)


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
        filled = jax.tree.unflatten(jax.tree.structure(like), jax.tree.leaves(arrays))
        model = nnx.merge(graph, *filled, random if key is None else _new_streams(random, key))
        model.eval() if key is None else model.train()
        outputs = model(*inputs, **mode_arguments(model.__call__, key is not None), **options)
        return outputs, nnx.to_pure_dict(nnx.split(model, nnx.Param, nnx.RngState, ...)[3])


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

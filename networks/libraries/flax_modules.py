"""Flax's two kinds of module, which both take batches. Linen's `Scope.has_rng` is not public, and is used only here."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ...runtime.errors import TroupeError
from ..jax_internals import depends_on
from .bridge import Bridge, mode_arguments


class Linen(Bridge):
    """Holds a module, or a class that needs no arguments. Its `structure` lists the random streams that it uses."""

    def init(self, key: jax.Array, inputs: Any, options: dict[str, Any]) -> tuple[Any, Any]:
        if inspect.isclass(self.module):
            self.check_constructor("NAME(). Give its fields defaults, or name an instance")
            self.module = self.module()
        options = mode_arguments(self.module.__call__, True) | options
        self.structure = streams = dict.fromkeys(["params", "dropout"])

        def note_streams(call: Callable[..., Any], arguments: Any, named: Any, context: Any) -> Any:
            if (scope := context.module.scope) is not None:  # `make_rng` asks `has_rng` first.
                scope.has_rng = lambda name: streams.setdefault(name) or type(scope).has_rng(scope, name)
            return call(*arguments, **named)

        while True:
            keys = self._keys(key)
            try:
                with self.library.intercept_methods(note_streams):
                    collections = dict(self.module.init(keys, *inputs, **options))
                return collections.pop("params", {}), collections
            except sys.modules["flax.errors"].InvalidRngError:
                # A scan passes on only the streams that it names. If it lacked one that is known now, try with that.
                if len(streams) == len(keys):
                    raise

    def apply(self, weights: Any, state: Any, key: jax.Array | None, inputs: Any, options: dict[str, Any]) -> Any:
        options = mode_arguments(self.module.__call__, key is not None) | options
        keys = None if key is None else self._keys(key)
        return self.module.apply({"params": weights, **state}, *inputs, rngs=keys, mutable=list(state), **options)

    def _keys(self, key: jax.Array) -> dict[str, jax.Array]:
        """A stream without a key of its own would fall back on that of `params`, which a scan seldom splits."""
        return {name: jax.random.fold_in(key, place) if place else key for place, name in enumerate(self.structure)}


class NNX(Bridge):
    """Holds a class that is made as `NAME(*inputs, rngs=...)`, with a batch of one."""

    def init(self, key: jax.Array, inputs: Any, options: dict[str, Any]) -> tuple[Any, Any]:
        nnx, examples = self.library, jax.tree.map(lambda leaf: jnp.zeros_like(leaf[:1]), inputs)
        self.check_constructor("NAME(observation, rngs=...)", *examples, rngs=None)
        model = self.module(*examples, rngs=nnx.Rngs(key))
        graph, weights, random, state = nnx.split(model, nnx.Param, nnx.RngState, ...)
        streams = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), random)
        self.structure = graph, jax.tree.structure((weights, state)), streams
        return nnx.to_pure_dict(weights), nnx.to_pure_dict(state)

    def apply(self, weights: Any, state: Any, key: jax.Array | None, inputs: Any, options: dict[str, Any]) -> Any:
        nnx, (graph, variables, streams), is_training = self.library, self.structure, key is not None

        def call(key: jax.Array) -> tuple[Any, Any]:
            filled = jax.tree.unflatten(variables, jax.tree.leaves((weights, state)))
            model = nnx.merge(graph, *filled, _new_streams(streams, key))
            model.train() if is_training else model.eval()
            outputs = model(*inputs, **mode_arguments(model.__call__, is_training), **options)
            return outputs, nnx.to_pure_dict(nnx.split(model, nnx.Param, nnx.RngState, ...)[3])

        if key is None:
            # `nnx.RNN` and `nnx.scan` need keys even to act. Any key will do, so long as no output depends on it.
            key = jax.random.key(0)
            if jax.tree.leaves(streams) and depends_on(lambda key: call(key)[0], key):
                raise TroupeError(
                    f"network {self.label} draws random numbers in inference mode, where they would be the same on "
                    "every call. Give its call an argument `train`, and draw them only while that is true."
                )
        return call(key)


def _new_streams(like: Any, key: jax.Array) -> Any:
    """Makes a module's keys and counts from the call's `key`, since they are not stored."""
    leaves, structure = jax.tree.flatten(like)
    streams = [
        jax.random.split(jax.random.fold_in(key, place), leaf.shape)
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        else jnp.zeros(leaf.shape, leaf.dtype)
        for place, leaf in enumerate(leaves)
    ]
    return jax.tree.unflatten(structure, streams)

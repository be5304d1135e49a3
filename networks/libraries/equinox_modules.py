"""Equinox's modules, which take one example, and are mapped over the batch."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp

from .bridge import Bridge, mode_arguments


class Equinox(Bridge):
    """Holds a class that is made as `NAME(*inputs, key=...)`. Its call gets a `state` and a `key` if it takes them."""

    def init(self, key: jax.Array, inputs: Any, options: dict[str, Any]) -> tuple[Any, Any]:
        eqx, examples = self.library, jax.tree.map(lambda leaf: jnp.zeros_like(leaf[0]), inputs)
        self.check_constructor("NAME(observation, key=...)", *examples, key=None)
        model, state = eqx.nn.make_with_state(self.module)(*examples, key=key)
        weights, others = eqx.partition(model, eqx.is_inexact_array)
        constants, self.structure = eqx.partition(others, eqx.is_array)
        return weights, {"constants": constants, "state": state}

    def apply(self, weights: Any, state: Any, key: jax.Array | None, inputs: Any, options: dict[str, Any]) -> Any:
        eqx, own = self.library, state["state"]
        model = eqx.nn.inference_mode(eqx.combine(weights, state["constants"], self.structure), key is None)
        taken, options = inspect.signature(model).parameters, mode_arguments(model, key is not None) | options

        def call(inputs: Any, key: jax.Array | None) -> tuple[Any, Any]:
            named = {**options, "key": key} if "key" in taken else options
            return model(*inputs, state=own, **named) if "state" in taken else (model(*inputs, **named), own)

        keys = None if key is None else jax.random.split(key, len(jax.tree.leaves(inputs)[0]))
        outputs, updated = jax.vmap(call, out_axes=(0, None), axis_name="batch")(inputs, keys)
        return outputs, state | {"state": updated}

"""Equinox's modules, which take one example, and are mapped over the batch."""

import inspect
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from ...runtime.extras import import_extra
from .bridge import Arrays, Foreign, check_arguments, mode_arguments

_AXIS = "batch"  # for BatchNorm's axis_name


class Equinox(Foreign):
    """A class that is made as `NAME(*inputs, key=...)`. Its call gets a `state` and a `key` if it takes them."""

    library = "equinox"

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._eqx = import_extra("equinox", "equinox", "a network in Equinox")

    def init(self, key: jax.Array, inputs: tuple[Any, ...], options: Mapping[str, Any]) -> tuple[Arrays, Any]:
        eqx, examples = self._eqx, jax.tree.map(lambda leaf: jnp.zeros_like(leaf[0]), inputs)
        check_arguments(self.module, "NAME(observation, key=...)", *examples, key=None)
        model, state = eqx.nn.make_with_state(self.module)(*examples, key=key)
        weights, others = eqx.partition(model, eqx.is_inexact_array)
        constants, rest = eqx.partition(others, eqx.is_array)
        return Arrays(weights, {"constants": constants, "state": state}), rest

    def apply(
        self, arrays: Arrays, rest: Any, key: jax.Array | None, inputs: tuple[Any, ...], options: Mapping[str, Any]
    ) -> tuple[Any, Any]:
        model = self._eqx.combine(arrays.weights, arrays.state["constants"], rest)
        model, state = self._eqx.nn.inference_mode(model, key is None), arrays.state["state"]
        taken, options = inspect.signature(model).parameters, {**mode_arguments(model, key is not None), **options}

        def call(inputs: tuple[Any, ...], key: jax.Array | None) -> tuple[Any, Any]:
            named = {**options, "key": key} if "key" in taken else options
            return model(*inputs, state=state, **named) if "state" in taken else (model(*inputs, **named), state)

        keys = None if key is None else jax.random.split(key, len(jax.tree.leaves(inputs)[0]))
        outputs, state = jax.vmap(call, out_axes=(0, None), axis_name=_AXIS)(inputs, keys)
        return outputs, {**arrays.state, "state": state}

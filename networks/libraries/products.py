"""Compute the matrix products and convolutions of any function in bfloat16.

Flax and Equinox have no switch for this that reaches every layer, so the traced program is rewritten instead.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxpr_as_fun

_PRODUCTS = (jax.lax.dot_general_p, jax.lax.conv_general_dilated_p)


def call_with_bfloat16_products(function: Callable[[], Any]) -> Any:
    """Returns `function()`, with the inputs of each float32 product rounded, and its result converted back."""
    program, shapes = jax.make_jaxpr(function, return_shape=True)()
    return jax.tree.unflatten(jax.tree.structure(shapes), jaxpr_as_fun(_rewritten(program))())


def _rewritten(value: Any) -> Any:
    """Rewrites a program, or those among an operation's parameters, such as the body of a scan."""
    if isinstance(value, Jaxpr):  # This comes first, since newer versions of JAX have one class for both.
        return value.replace(eqns=[_rewritten_operation(each) for each in value.eqns])
    if isinstance(value, ClosedJaxpr):
        return ClosedJaxpr(_rewritten(value.jaxpr), value.consts)
    return tuple(map(_rewritten, value)) if type(value) is tuple else value


def _rewritten_operation(operation: JaxprEqn) -> JaxprEqn:
    inputs: list[Any] = [each.aval for each in operation.invars]
    if operation.primitive not in _PRODUCTS or any(each.dtype != jnp.float32 for each in inputs):
        return operation.replace(params={name: _rewritten(value) for name, value in operation.params.items()})

    @jax.jit  # A jitted call is one operation, which can take the place of the product.
    def product(*factors: jax.Array) -> jax.Array:
        params = operation.params | {"preferred_element_type": None, "precision": None}
        return operation.primitive.bind(*(each.astype(jnp.bfloat16) for each in factors), **params).astype(jnp.float32)

    (call,) = jax.make_jaxpr(product)(*inputs).eqns
    return call.replace(invars=operation.invars, outvars=operation.outvars)

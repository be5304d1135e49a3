"""Inspects and rewrites what JAX traces, through the parts of JAX that come with no promise of stability."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, get_opaque_trace_state, jaxpr_as_fun
from jax.interpreters.partial_eval import dce_jaxpr

_PRODUCTS = (jax.lax.dot_general_p, jax.lax.conv_general_dilated_p)
outside_any_trace = jax.core.eval_context  # Arrays that are made in this context are concrete.
with outside_any_trace():
    _NO_TRACE = get_opaque_trace_state()


def is_tracing() -> bool:
    """Whether the caller runs under `jit`, `vmap` or another transformation, whatever its arguments are."""
    return get_opaque_trace_state() != _NO_TRACE


def depends_on(function: Callable[..., Any], first: Any, *others: Any) -> bool:
    """Whether any path in the traced program leads from the function's first argument to its result."""
    program = jax.make_jaxpr(function)(first, *others).jaxpr
    _, is_used = dce_jaxpr(program, [True] * len(program.outvars))
    return any(is_used[len(is_used) - len(jax.tree.leaves((first, others))) :][: len(jax.tree.leaves(first))])


def call_with_bfloat16_products(function: Callable[[], Any]) -> Any:
    """Returns `function()`, with the inputs of each float32 product rounded, and its result converted back.

    Flax and Equinox have no switch for this that reaches every layer, so the traced program is rewritten.
    """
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

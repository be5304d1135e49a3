"""Inspects and rewrites what JAX traces, through the parts of JAX that come with no promise of stability."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, get_opaque_trace_state, jaxpr_as_fun
from jax.interpreters.partial_eval import dce_jaxpr

Rule = Callable[[Any, list[Any], dict[str, Any]], Callable[..., Any] | None]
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


def call_rewritten(function: Callable[[], Any], rule: Rule) -> Any:
    """Returns `function()`, with each operation replaced for which `rule(primitive, inputs, params)` has a function."""
    program, shapes = jax.make_jaxpr(function, return_shape=True)()
    return jax.tree.unflatten(jax.tree.structure(shapes), jaxpr_as_fun(_rewritten(program, rule))())


def _rewritten(value: Any, rule: Rule) -> Any:
    """Rewrites a program, or those among an operation's parameters, such as the body of a scan.

    What has not changed is returned as it is, since JAX lowers a program that it has met before only once.
    """
    if isinstance(value, Jaxpr):  # This comes first, since newer versions of JAX have one class for both.
        operations = [_rewritten_operation(each, rule) for each in value.eqns]
        return value if _are_the_same(operations, value.eqns) else value.replace(eqns=operations)
    if isinstance(value, ClosedJaxpr):
        inner = _rewritten(value.jaxpr, rule)
        return value if inner is value.jaxpr else ClosedJaxpr(inner, value.consts)
    if type(value) is tuple:
        parts = tuple(_rewritten(each, rule) for each in value)
        return value if _are_the_same(parts, value) else parts
    return value


def _rewritten_operation(operation: JaxprEqn, rule: Rule) -> JaxprEqn:
    inputs: list[Any] = [each.aval for each in operation.invars]
    if replacement := rule(operation.primitive, inputs, operation.params):
        with operation.ctx.manager:  # A jitted call is one operation, which can take the place of another.
            (call,) = jax.make_jaxpr(jax.jit(replacement))(*inputs).eqns
        return call.replace(invars=operation.invars, outvars=operation.outvars)
    values = tuple(operation.params.values())
    if (rewritten := _rewritten(values, rule)) is values:
        return operation
    return operation.replace(params=dict(zip(operation.params, rewritten, strict=True)))


def _are_the_same(new: Sequence[Any], old: Sequence[Any]) -> bool:
    return all(map(operator.is_, new, old))

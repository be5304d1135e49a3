"""Inspects and rewrites what JAX traces, through the parts of JAX that come with no promise of stability."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import (
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    find_top_trace,
    get_opaque_trace_state,
    jaxpr_as_fun,
    jaxprs_in_params,
    set_current_trace,
)
from jax.interpreters.partial_eval import dce_jaxpr

Rule = Callable[[Any, list[Any], dict[str, Any]], Callable[..., Any] | None]
outside_any_trace = jax.core.eval_context  # Arrays that are made in this context are concrete.
with outside_any_trace():
    _NO_TRACE = get_opaque_trace_state()
    _Evaluation: Any = type(find_top_trace(()))  # the trace that computes, beneath all transformations


def is_tracing() -> bool:
    """Whether the caller runs under `jit`, `vmap` or another transformation, whatever its arguments are."""
    return get_opaque_trace_state() != _NO_TRACE


def depends_on(function: Callable[..., Any], first: Any, *others: Any) -> bool:
    """Whether any path in the traced program leads from the function's first argument to its result."""
    program = jax.make_jaxpr(function)(first, *others).jaxpr
    _, is_used = dce_jaxpr(program, [True] * len(program.outvars))
    return any(is_used[len(is_used) - len(jax.tree.leaves((first, others))) :][: len(jax.tree.leaves(first))])


def operations_in(program: Jaxpr) -> Iterator[JaxprEqn]:
    """Yields a program's operations in order, each followed by those inside it, such as the body of a scan."""
    for operation in program.eqns:
        yield operation
        for inner in jaxprs_in_params(operation.params):
            yield from operations_in(inner)


def current_stack() -> Any:
    """Returns the calls that led here, innermost first. In a backward pass, they are those of the forward operation."""
    return source_info_util.current().traceback


@contextlib.contextmanager
def seeing_operations(see: Callable[[str, Sequence[Any], Sequence[Any]], None]) -> Iterator[None]:
    """Calls `see(name, inputs, outputs)` after each operation that is computed in the block, gradients' included."""

    class Seeing(_Evaluation):
        def process_primitive(self, primitive: Any, inputs: Any, params: Any) -> Any:
            outputs = super().process_primitive(primitive, inputs, params)
            see(primitive.name, inputs, outputs if primitive.multiple_results else [outputs])
            return outputs

    with set_current_trace(Seeing()):
        yield


@functools.cache
def let_tracers_show_values() -> None:
    """Lets an array that is being differentiated be printed and converted, wherever `jit` is disabled."""

    def show(name: str) -> None:
        usual = getattr(jax.core.Tracer, name)

        def method(tracer: Any, *arguments: Any, **options: Any) -> Any:
            if not jax.config.values["jax_disable_jit"] or (value := tracer.to_concrete_value()) is None:
                return usual(tracer, *arguments, **options)
            return getattr(np.asarray(value), name)(*arguments, **options)

        setattr(jax.core.Tracer, name, method)

    for name in ("__repr__", "__str__", "__format__", "__float__", "__array__", "tolist"):
        show(name)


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

"""Translates a traced JAX function to ONNX nodes, one primitive at a time."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from ....networks.jax_internals import dce_jaxpr
from ....runtime.errors import TroupeError, import_extra

onnx = import_extra("onnx", "onnx", "an .onnx file")

BATCH = jax.export.symbolic_shape("batch")[0]
# These primitives only wrap a function.
_WRAPPERS = {"jit", "remat2", "closed_call", "custom_jvp_call", "custom_vjp_call"}


@dataclass(frozen=True)
class Tensor:
    """A value that depends on the inputs. Its shape may hold multiples of `BATCH`."""

    name: str
    shape: tuple[Any, ...]
    dtype: np.dtype


Value = Tensor | np.ndarray
Operand = Value | str  # or a node's output by name
# A rule adds a primitive's nodes. It gets the graph, the result's shape and dtype, the operands, and the parameters
# of the primitive that it takes as keywords.
Rule = Callable[..., Operand | Sequence[Operand]]


def unsupported(what: str) -> TroupeError:
    return TroupeError(f"this policy uses {what}, which Troupe cannot write as ONNX. Export it as .jax instead.")


class Graph:
    """Collects nodes. Each primitive needs a rule, or a formula: a JAX function that does its job with simpler ones."""

    def __init__(self, rules: Mapping[str, Rule], formulas: Mapping[str, Callable], batched_input: str) -> None:
        self._rules, self._formulas, self._nodes = rules, formulas, list[Any]()
        self._constants: dict[int, tuple[str, np.ndarray]] = {}
        self._batch = self.op("Shape", batched_input, end=1)

    def op(self, kind: str, *operands: Operand, output: str | None = None, **attributes: Any) -> str:
        output = output or f"{kind.lower()}_{len(self._nodes)}"
        self._nodes.append(onnx.helper.make_node(kind, [*map(self._name, operands)], [output], output, **attributes))
        return output

    def cast(self, operand: Operand, dtype: Any) -> Operand:
        if not isinstance(operand, str) and operand.dtype == dtype:
            return operand
        return self.op("Cast", operand, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, operand: Operand, shape: Sequence[Any]) -> Operand:
        if not isinstance(operand, str) and operand.shape == tuple(shape):
            return operand
        return self.op("Reshape", operand, self.sizes(shape), allowzero=1)

    def transpose(self, operand: Operand, order: Iterable[int]) -> Operand:
        order = [int(axis) for axis in order]
        return operand if order == sorted(order) else self.op("Transpose", operand, perm=order)

    def sizes(self, sizes: Sequence[Any]) -> Operand:
        """Returns a vector of sizes, in which multiples of the batch's size are computed when the model runs."""
        if not any(map(jax.export.is_symbolic_dim, sizes)):
            return np.array(sizes, np.int64)
        factors = [size // BATCH if jax.export.is_symbolic_dim(size) else 0 for size in sizes]
        rests = [size - factor * BATCH for size, factor in zip(sizes, factors, strict=True)]
        return self.op("Add", self.op("Mul", self._batch, np.array(factors, np.int64)), np.array(rests, np.int64))

    def call(self, function: Callable[..., Any], *operands: Value) -> list[Value]:
        """Adds what a JAX function computes, and returns the leaves of its result."""
        with jax.disable_jit():  # which unrolls every scan. A policy's own, over time, has one step
            traced = jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(each.shape, each.dtype) for each in operands))
        needed, _ = dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals), instantiate=True)
        return self.inline(ClosedJaxpr(needed, traced.consts), operands)

    def inline(self, traced: ClosedJaxpr | Jaxpr, operands: Sequence[Value]) -> list[Value]:
        jaxpr, constants = (traced.jaxpr, traced.consts) if isinstance(traced, ClosedJaxpr) else (traced, [])
        values = dict(zip(jaxpr.constvars, map(_on_host, constants), strict=True))
        values |= dict(zip(jaxpr.invars, operands, strict=True))

        def read(atom: Any) -> Value:
            aval = atom.aval
            return np.asarray(atom.val, aval.dtype) if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            results = self._translate(equation, [*map(read, equation.invars)])
            values |= dict(zip(equation.outvars, results, strict=True))
        return [*map(read, jaxpr.outvars)]

    def needed_for(self, outputs: Sequence[str]) -> tuple[list[Any], list[Any]]:
        """Returns the nodes and the initialisers on which these outputs depend."""
        needed, nodes = set(outputs), []
        for node in reversed(self._nodes):
            if node.output[0] in needed:
                needed.update(node.input)
                nodes.append(node)
        constants = [(name, array) for name, array in self._constants.values() if name in needed]
        return nodes[::-1], [onnx.numpy_helper.from_array(array, name) for name, array in constants]

    def _translate(self, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
        primitive, parameters = equation.primitive, equation.params
        if primitive.name in _WRAPPERS:
            (wrapped,) = (each for each in parameters.values() if isinstance(each, ClosedJaxpr | Jaxpr))
            return self.inline(wrapped, operands)
        results: list[Any] = [variable.aval for variable in equation.outvars]
        is_fixed = not any(jax.export.is_symbolic_dim(size) for result in results for size in result.shape)
        if is_fixed and not any(isinstance(operand, Tensor) for operand in operands):
            computed = primitive.bind(*operands, **parameters)
            return [*map(_on_host, computed if primitive.multiple_results else [computed])]
        name = primitive.name
        if (rule := self._formulas.get(name) or self._rules.get(name)) is None:
            raise unsupported(f"JAX's `{name}`")
        if any(result.dtype == jnp.bfloat16 for result in results):
            raise unsupported("bfloat16")
        # A rule ignores the parameters that it does not take. Each file's trial shows whether they matter.
        signature = inspect.getfullargspec(rule)
        try:
            taken = {key: parameters[key] for key in [*signature.kwonlyargs, *(parameters if signature.varkw else ())]}
            if name in self._formulas:
                return self.call(functools.partial(rule, **taken), *operands)
            made: Any = rule(self, results[0] if results else None, *operands, **taken)
        except KeyError as error:
            raise unsupported(f"`{name}` in the form that JAX {jax.__version__} gives it, without {error}") from error
        return [
            Tensor(each, result.shape, result.dtype) if isinstance(each, str) else each
            for each, result in zip(made if primitive.multiple_results else [made], results, strict=True)
        ]

    def _name(self, operand: Operand) -> str:
        if isinstance(operand, np.ndarray):
            return self._constants.setdefault(id(operand), (f"constant_{len(self._constants)}", operand))[0]
        return operand if isinstance(operand, str) else operand.name


def _on_host(value: Any) -> Any:
    is_key = isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
    return value if is_key else np.asarray(value, jax.dtypes.result_type(value))

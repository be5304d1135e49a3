"""Makes an ONNX model of a function, and checks that onnxruntime computes what JAX does."""

import importlib.metadata
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ....environments.specs.spaces import Space
from ....runtime.errors import TroupeError, import_extra
from ....runtime.processes import environment_variables
from .graph import BATCH, Graph, Operand, Tensor, onnx
from .rules import FORMULAS, RULES

_NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1"}  # read when it starts; by default it reports usage over the network
with environment_variables(_NO_TELEMETRY):
    onnxruntime = import_extra("onnxruntime", "onnx", "an .onnx file")

FORMAT_VERSION = 1
_OPERATOR_SET, _IR_VERSION = 18, 8  # those of ONNX 1.13, which older runtimes read too
_TRIAL_ROWS = 8


def to_onnx(
    function: Callable[..., Sequence[jax.Array]],
    inputs: Mapping[str, Space],
    outputs: Mapping[str, Space],
    notes: Mapping[str, str],
) -> bytes:
    """Returns a serialised model that applies `function` to batches. `function` has one array for each space."""
    batched = jax.vmap(function)
    graph, operands = Graph(RULES, FORMULAS, next(iter(inputs))), []
    for name, space in inputs.items():
        dtype = jax.dtypes.canonicalize_dtype(space.dtype)
        narrowed = name if dtype == space.dtype else str(graph.cast(name, dtype))
        operands.append(Tensor(narrowed, (BATCH, *space.shape), dtype))
    for (name, space), result in zip(outputs.items(), graph.call(batched, *operands), strict=True):
        widened: Operand = graph.cast(result, space.dtype)
        if space.dtype == np.float64:  # a bound that was rounded to 32 bits may lie outside the space
            widened = graph.op("Min", graph.op("Max", widened, np.array(space.low)), np.array(space.high))
        graph.op("Identity", widened, output=name)
    nodes, constants = graph.needed_for(list(outputs))
    title = f"troupe_policy_v{FORMAT_VERSION}"
    model = onnx.helper.make_model(
        onnx.helper.make_graph(nodes, title, _declare(inputs), _declare(outputs), constants),
        opset_imports=[onnx.helper.make_opsetid("", _OPERATOR_SET)],
        ir_version=_IR_VERSION,
        model_version=FORMAT_VERSION,
        producer_name="troupe",
        producer_version=importlib.metadata.version("troupe-rl"),
    )
    onnx.helper.set_model_props(model, {"format_version": str(FORMAT_VERSION), **notes})
    serialized = model.SerializeToString()
    _check_results(serialized, batched, inputs, list(outputs))
    return serialized


def _declare(spaces: Mapping[str, Space]) -> list[Any]:
    element_type = onnx.helper.np_dtype_to_tensor_dtype
    return [
        onnx.helper.make_tensor_value_info(name, element_type(space.dtype), [str(BATCH), *space.shape])
        for name, space in spaces.items()
    ]


def _check_results(model: bytes, batched: Callable[..., Any], inputs: Mapping[str, Space], outputs: list[str]) -> None:
    """Refuses a model whose results differ from JAX's on random inputs. A user's network may hold anything."""
    random = np.random.default_rng(0)
    trial = {name: _draw(space, random) for name, space in inputs.items()}
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        with environment_variables(_NO_TELEMETRY):
            found = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"]).run(outputs, trial)
    except Exception as error:  # its errors share no other class
        raise TroupeError(f"onnxruntime cannot run this policy ({error}). Export it as .jax instead.") from error
    with jax.default_matmul_precision("highest"):
        wanted = jax.jit(batched)(*trial.values())
    for name, ours, theirs in zip(outputs, map(np.asarray, wanted), found, strict=True):
        slack = 1e-3 * max(np.abs(ours[np.isfinite(ours)]).max(initial=0), 1) if ours.dtype.kind == "f" else 0
        agrees = np.isclose(theirs, ours, rtol=0, atol=slack, equal_nan=True).reshape(_TRIAL_ROWS, -1).all(axis=1)
        if agrees.sum() < _TRIAL_ROWS - 1:  # rounding may break a near tie between two actions the other way
            raise TroupeError(
                f"as ONNX, this policy would give another {name} than it does. Export it as .jax instead."
            )


def _draw(space: Space, random: np.random.Generator) -> np.ndarray:
    shape = (_TRIAL_ROWS, *space.shape)
    if not space.is_continuous:
        return random.integers(space.low, space.high, shape, endpoint=True).astype(space.dtype)
    if space.is_bounded:
        return random.uniform(space.low, space.high, shape).astype(space.dtype)
    return np.clip(random.normal(size=shape), space.low, space.high).astype(space.dtype)

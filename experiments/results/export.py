"""Writes a policy that runs without Troupe: on JAX alone, or as ONNX."""

import io
import json
import math
import os
import zipfile
from pathlib import Path

import flatbuffers
import jax
import jax.numpy as jnp
import numpy as np

from ...actors.game_policy import GamePolicy
from ...actors.trained_policy import TrainedPolicy
from ...configs.run import Which
from ...environments.specs.spaces import Nest, Space, by_path, flatten, map_spaces
from ...learners.layout import flatten_leaves
from ...runtime.errors import TroupeError
from ...runtime.files import PathLike, format_in_name, write_atomically
from ...runtime.users_code import showing_users_frames
from .loading import load_and_deploy

FORMAT_VERSION = 1
_TRACEBACK_LIMIT = "jax_traceback_in_locations_limit"


@showing_users_frames
def export_policy(
    folder: PathLike | TrainedPolicy | GamePolicy,
    out: PathLike | None = None,
    *,
    checkpoint: Which = "last",
    agent: str | None = None,
    action_repeat: int | None = None,
) -> Path:
    """Write `(observation, state) -> (action, state)` to a file, and return its path.

    `folder` is a run's, or a policy in its place, such as `parts.policy(learner)` from a loop of your own.
    A name that ends in `.onnx` gets an ONNX model, which takes batches. For `.jax`, `jax.export` writes the file.
    Observation and action are in the environment's own form. The state is one vector, zeros at an episode's
    start; a policy without memory takes the observation alone and returns the action alone.
    A game's policy takes and gives dicts by agent. With `agent`, or in a game of turns, it is one agent's.
    A run's policy holds each action for `action_repeat` steps, as in `load_policy`, and counts them in its state.
    """
    default = Path(folder if isinstance(folder, str | os.PathLike) else "", "policy.jax")
    path = default if out is None else Path(out)
    if (ending := format_in_name(path)) not in (None, ".jax", ".onnx"):
        raise TroupeError(f"Troupe does not export policies as {ending}. End the name in .jax or .onnx.")
    if not isinstance(folder, TrainedPolicy | GamePolicy):
        policy = load_and_deploy(folder, checkpoint, action_repeat, products="float32")  # which every runtime has
    elif action_repeat is not None:
        raise TroupeError("action_repeat needs a run's folder. A policy keeps the one with which it was loaded.")
    elif checkpoint != "last":
        raise TroupeError(f"checkpoint={checkpoint!r} needs a run's folder. A policy has only its own parameters.")
    else:
        policy = folder
    if isinstance(policy, GamePolicy):
        policy = policy.for_export(agent)
    elif agent is not None:
        raise TroupeError("--agent chooses among the agents of a game, and this policy is for one.")
    write_atomically(path, _as_onnx(policy) if ending == ".onnx" else _as_jax(policy), make_folder=True)
    return path


def _flat_step(policy: TrainedPolicy | GamePolicy, observation: Nest, state: jax.Array | None = None) -> Nest:
    """Returns the action, and the next state if it is given one. That is a vector, which is zero at the start."""
    if state is None:
        return policy.step(observation, policy.initial_state)[0]
    starts, structure = jax.tree.flatten(policy.initial_state)
    origin = flatten_leaves(starts, np)
    parts = jnp.split(origin + state, np.cumsum([math.prod(start.shape) for start in starts], dtype=int))
    leaves = [part.reshape(start.shape).astype(start.dtype) for part, start in zip(parts, starts, strict=False)]
    action, next_state = policy.step(observation, jax.tree.unflatten(structure, leaves))
    return action, flatten_leaves(next_state) - origin


def _state_spaces(policy: TrainedPolicy | GamePolicy) -> tuple[Space, ...]:
    """Returns the space of the flat state, or nothing if the policy has no state."""
    size = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(policy.initial_state))
    return (Space.of("Box", (size,), np.float32),) if size else ()


def _as_onnx(policy: TrainedPolicy | GamePolicy) -> bytes:
    from .onnx_format.model import to_onnx  # needs the extra

    spec, state = policy.spec, _state_spaces(policy)
    inputs, outputs = by_path(spec.observation, "observation"), by_path(spec.action, "action")
    if state:
        inputs["state"] = outputs["next_state"] = state[0]

    def on_arrays(*arrays: jax.Array) -> list[jax.Array]:
        parts = iter(arrays)
        result = _flat_step(policy, *map_spaces(lambda _: next(parts), (spec.observation, *state)))
        return flatten((spec.action, *state) if state else spec.action, result)

    return to_onnx(on_arrays, inputs, outputs, {"spec": json.dumps(spec.to_json())})


def _as_jax(policy: TrainedPolicy | GamePolicy) -> bytes:
    def describe(space: Space) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(space.shape, jax.dtypes.canonicalize_dtype(space.dtype))

    def function(*inputs: Nest) -> Nest:
        return _flat_step(policy, *inputs)

    function.__name__ = f"troupe_policy_v{FORMAT_VERSION}"
    inputs = map_spaces(describe, (policy.spec.observation, *_state_spaces(policy)))
    limit = jax.config.values[_TRACEBACK_LIMIT]
    jax.config.update(_TRACEBACK_LIMIT, 0)  # or the file would hold the paths of this machine's source files
    try:
        exported = jax.export.export(jax.jit(function), platforms=("cpu", "cuda", "tpu"))(*inputs)
    finally:
        jax.config.update(_TRACEBACK_LIMIT, limit)
    # JAX reads the file with `flatbuffers`, but does not install that package. So it is appended as a zip: JAX reads
    # from the front, and Python imports from the back.
    file = io.BytesIO(exported.serialize())
    with zipfile.ZipFile(file, "a", zipfile.ZIP_DEFLATED) as archive:
        for source in sorted(Path(flatbuffers.__file__).parent.glob("*.py")):
            archive.writestr(f"flatbuffers/{source.name}", source.read_bytes())
    return file.getvalue()

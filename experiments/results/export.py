"""Write a policy that runs without Troupe: on JAX alone, or as ONNX."""

import io
import json
import math
import os
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import flatbuffers
import jax
import jax.numpy as jnp
import numpy as np

from ...actors.game_policy import GamePolicy
from ...actors.trained_policy import TrainedPolicy
from ...configs.run import Which
from ...environments.specs.spaces import Nest, Space, by_path, flatten, map_spaces
from ...environments.specs.spec import EnvironmentSpec
from ...learners.layout import flatten_leaves
from ...runtime.errors import TroupeError
from ...runtime.file_formats import format_in_name
from ...runtime.files import PathLike, write_atomically
from ...runtime.users_code import showing_users_frames
from .loading import load, with_action_repeat

FORMAT_VERSION = 1
_TRACEBACK_LIMIT = "jax_traceback_in_locations_limit"


class Acting(NamedTuple):
    """A policy as a pure function of one observation, in the environment's own form, and a flat state."""

    step: Callable[[Nest, jax.Array], tuple[Nest, jax.Array]]
    spec: EnvironmentSpec
    state_size: int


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
    A name that ends in `.onnx` gets an ONNX model, which takes batches; otherwise `jax.export` writes the file.
    Observation and action are in the environment's own form. The state is one vector, zeros at an episode's
    start; a policy without memory takes the observation alone and returns the action alone.
    A game's takes and gives dicts by agent. With `agent`, or in a game of turns, it is one agent's.
    A run's policy holds each action for `action_repeat` steps, as in `load_policy`, and counts them in its state.
    """
    default = Path(folder if isinstance(folder, str | os.PathLike) else "", "policy.jax")
    path = default if out is None else Path(out)
    if (ending := format_in_name(path)) not in (None, ".jax", ".onnx"):
        raise TroupeError(f"Troupe does not export policies as {ending}. End the name in .jax or .onnx.")
    policy = _policy_of(folder, checkpoint, action_repeat)
    if agent is not None and not isinstance(policy, GamePolicy):
        raise TroupeError("--agent chooses among the agents of a game, and this policy is for one.")
    acting = as_function(policy.for_export(agent) if isinstance(policy, GamePolicy) else policy)
    data = as_onnx(acting) if ending == ".onnx" else _as_jax(acting)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, data)
    return path


def _policy_of(
    source: PathLike | TrainedPolicy | GamePolicy, checkpoint: Which, action_repeat: int | None
) -> TrainedPolicy | GamePolicy:
    if not isinstance(source, TrainedPolicy | GamePolicy):
        plan, vectors = load(source, checkpoint, {"products": "float32"})  # which every runtime has
        return with_action_repeat(plan.trained_policy(vectors), plan, action_repeat)
    if action_repeat is not None:
        raise TroupeError("action_repeat needs a run's folder. A policy keeps the one with which it was loaded.")
    if checkpoint != "last":
        raise TroupeError(f"checkpoint={checkpoint!r} needs a run's folder. A policy has only its own parameters.")
    return source


def as_function(policy: TrainedPolicy | GamePolicy) -> Acting:
    starts, structure = jax.tree.flatten(policy.initial_state)
    origin = flatten_leaves(starts, np)

    def step(observation: Nest, state: jax.Array) -> tuple[Nest, jax.Array]:
        parts = jnp.split(origin + state, np.cumsum([math.prod(start.shape) for start in starts], dtype=int))
        leaves = [part.reshape(start.shape).astype(start.dtype) for part, start in zip(parts, starts, strict=False)]
        action, next_state = policy.step(observation, jax.tree.unflatten(structure, leaves))
        return action, flatten_leaves(next_state) - origin

    return Acting(step, policy.spec, len(origin))


def as_onnx(acting: Acting) -> bytes:
    from .onnx_format.model import to_onnx  # needs the extra

    spec, state = acting.spec, Space.of("Box", (acting.state_size,), np.float32)
    observed, chosen = by_path(spec.observation, "observation"), by_path(spec.action, "action")

    def flat_step(*arrays: jax.Array) -> list[jax.Array]:
        parts = iter(arrays)
        observation = map_spaces(lambda _: next(parts), spec.observation)
        action, next_state = acting.step(observation, next(parts, jnp.zeros(0)))
        return flatten(spec.action, action) + ([next_state] if acting.state_size else [])

    if acting.state_size:
        observed["state"] = chosen["next_state"] = state
    return to_onnx(flat_step, observed, chosen, {"spec": json.dumps(spec.to_json())})


def _as_jax(acting: Acting) -> bytes:
    def stateless(observation: Nest) -> Nest:
        return acting.step(observation, jnp.zeros(0))[0]

    def describe(space: Space) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(space.shape, jax.dtypes.canonicalize_dtype(space.dtype))

    function: Any = acting.step if acting.state_size else stateless
    function.__name__ = f"troupe_policy_v{FORMAT_VERSION}"
    inputs = [map_spaces(describe, acting.spec.observation)]
    inputs += [jax.ShapeDtypeStruct((acting.state_size,), np.float32)] if acting.state_size else []
    limit = jax.config.values[_TRACEBACK_LIMIT]
    jax.config.update(_TRACEBACK_LIMIT, 0)  # or the file would hold the paths of this machine's source files
    try:
        exported = jax.export.export(jax.jit(function), platforms=("cpu", "cuda", "tpu"))(*inputs)
    finally:
        jax.config.update(_TRACEBACK_LIMIT, limit)
    return _with_reader(bytes(exported.serialize()))


def _with_reader(serialized: bytes) -> bytes:
    """JAX reads the file with `flatbuffers`, but does not install it. So that package is appended as a zip.

    JAX reads from the front and Python imports from the back, and neither minds the other.
    """
    file = io.BytesIO(serialized)
    with zipfile.ZipFile(file, "a", zipfile.ZIP_DEFLATED) as archive:
        for source in sorted(Path(flatbuffers.__file__).parent.glob("*.py")):
            archive.writestr(f"flatbuffers/{source.name}", source.read_bytes())
    return file.getvalue()

"""Write a policy that runs with JAX alone."""

import io
import math
import zipfile
from pathlib import Path
from typing import Any

import flatbuffers
import jax
import jax.numpy as jnp
import numpy as np

from ...environments.spaces import Nest, map_spaces
from ...learners.layout import flatten_leaves
from ...runtime.errors import TroupeError
from ...runtime.file_formats import format_in_name
from ...runtime.files import PathLike, write_atomically
from .loading import Which, load

FORMAT_VERSION = 1
_TRACEBACK_LIMIT = "jax_traceback_in_locations_limit"


def export_policy(folder: PathLike, out: PathLike | None = None, *, checkpoint: Which = "last") -> Path:
    """Serialise `(observation, state) -> (action, state)` with `jax.export`, and return the file's path.

    Observation and action are in the environment's own form. The state is one vector, zeros at an episode's
    start; a policy without memory takes the observation alone and returns the action alone.
    """
    path = Path(folder, "policy.jax") if out is None else Path(out)
    if (ending := format_in_name(path)) not in (None, ".jax"):
        raise TroupeError(f"Troupe does not export policies as {ending}. End the name in .jax.")
    blueprint, vectors = load(folder, checkpoint)
    spec, params = blueprint.spec, blueprint.unflatten(vectors)
    policy = blueprint.policy(np.zeros(1), [0], evaluating=True)
    starts, structure = jax.tree.flatten(policy.initial_state)
    origin = flatten_leaves(starts, np)

    def step(observation: Nest, state: jax.Array) -> tuple[Nest, jax.Array]:
        parts = jnp.split(origin + state, np.cumsum([math.prod(start.shape) for start in starts], dtype=int))
        leaves = [part.reshape(start.shape).astype(start.dtype) for part, start in zip(parts, starts, strict=False)]
        batch = map_spaces(lambda space, value: space.observe(value, jnp)[None], spec.observation, observation)
        decision = policy.decide(
            params, batch, jax.tree.unflatten(structure, leaves), jnp.zeros(2, jnp.uint32), jnp.array([0.0, 1.0])
        )
        action = map_spaces(lambda space, value: space.to_raw_action(value, jnp)[0], spec.action, decision.action)
        return action, flatten_leaves(decision.state) - origin

    def stateless(observation: Nest) -> Nest:
        return step(observation, jnp.zeros(0))[0]

    function: Any = step if starts else stateless
    function.__name__ = f"troupe_policy_v{FORMAT_VERSION}"
    inputs = [
        map_spaces(lambda space: jax.ShapeDtypeStruct(space.shape, jnp.result_type(space.dtype)), spec.observation)
    ]
    inputs += [jax.ShapeDtypeStruct(origin.shape, np.float32)] if starts else []
    limit = jax.config.values[_TRACEBACK_LIMIT]
    jax.config.update(_TRACEBACK_LIMIT, 0)  # or the file would hold the paths of this machine's source files
    try:
        exported = jax.export.export(jax.jit(function), platforms=("cpu", "cuda", "tpu"))(*inputs)
    finally:
        jax.config.update(_TRACEBACK_LIMIT, limit)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, _with_reader(bytes(exported.serialize())))
    return path


def _with_reader(serialized: bytes) -> bytes:
    """JAX reads the file with `flatbuffers`, but does not install it. So that package is appended as a zip.

    JAX reads from the front and Python imports from the back, and neither minds the other.
    """
    file = io.BytesIO(serialized)
    with zipfile.ZipFile(file, "a", zipfile.ZIP_DEFLATED) as archive:
        for source in sorted(Path(flatbuffers.__file__).parent.glob("*.py")):
            archive.writestr(f"flatbuffers/{source.name}", source.read_bytes())
    return file.getvalue()

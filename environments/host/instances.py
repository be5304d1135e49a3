"""Finds the spec of an environment that the user has made for a loop of their own."""

from typing import Any

from gymnasium.vector import AutoresetMode, SyncVectorEnv

from ...runtime.errors import TroupeError
from ...runtime.lending import id_of_instance
from ..episodes.info import row_of
from ..pure.libraries import library_of
from ..pure.opening import adapt_pure
from ..specs.conversion import make_spec
from ..specs.reading import Reading
from ..specs.spaces import MASK
from ..specs.spec import EnvironmentSpec
from .adapters import Environment
from .simulators import as_vector_env
from .vector_pool import autoreset_mode


def spec_of_instance(env: Any, reading: Reading) -> EnvironmentSpec:
    """Returns the spec that `train` would find. If that depends on a first observation, it resets once."""
    if isinstance(env, EnvironmentSpec):
        return env
    name = id_of_instance(env) or type(env).__name__
    if library_of(env):
        return adapt_pure(env, name, reading).spec
    batch = as_vector_env(env, name)
    if batch is not None and autoreset_mode(batch, default=None) == AutoresetMode.NEXT_STEP:
        raise TroupeError(
            f"{name} spends a step on each reset, which would be learned from as a real one. Make it with "
            "vectorization_mode='sync' and vector_kwargs={'autoreset_mode': gymnasium.vector.AutoresetMode.SAME_STEP}."
        )
    if batch is None or isinstance(batch, SyncVectorEnv):
        return Environment(env if batch is None else env.envs[0], name, reading).settle_spec(keeps_random_state=True)

    def look() -> tuple[Any, Any]:
        observations, info = batch.reset()
        return observations, row_of(info, 0).get(MASK)

    declared = make_spec(batch.single_observation_space, batch.single_action_space, name, reading)
    return reading.spec_for(declared, name, look)

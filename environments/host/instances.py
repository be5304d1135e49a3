"""Environments that the user has already made."""

from typing import Any

import gymnasium

from ...runtime.errors import TroupeError
from ...runtime.lending import id_of_instance, is_batch
from ..episodes.info import row_of
from ..pure.libraries import library_of
from ..pure.opening import adapt_pure
from ..specs.conversion import make_spec
from ..specs.reading import Reading
from ..specs.spaces import MASK
from ..specs.spec import EnvironmentSpec
from .adapters import adapt
from .simulators import as_vector_env
from .vector_pool import autoreset_mode


def spec_of_instance(env: Any, reading: Reading) -> EnvironmentSpec:
    """The spec that `train` would find. If masks or uint8 make that depend on an observation, it resets once."""
    if isinstance(env, EnvironmentSpec):
        return env
    name = id_of_instance(env) or type(env).__name__
    if library_of(env):
        return adapt_pure(env, name, reading).spec
    if not is_batch(env):
        return adapt(env, name, reading).settle_spec(is_borrowed=True)
    env = as_vector_env(env, name)
    if autoreset_mode(env, default=None) == gymnasium.vector.AutoresetMode.NEXT_STEP:
        raise TroupeError(
            f"{name} spends a step on each reset, which would be learned from as a real one. Make it with "
            "vectorization_mode='sync' and vector_kwargs={'autoreset_mode': gymnasium.vector.AutoresetMode.SAME_STEP}."
        )
    if isinstance(env, gymnasium.vector.SyncVectorEnv):
        return adapt(env.envs[0], name, reading).settle_spec(is_borrowed=True)
    declared = make_spec(env.single_observation_space, env.single_action_space, name, reading)

    def look() -> tuple[Any, Any]:
        observations, info = env.reset()
        return observations, row_of(info, 0).get(MASK)

    return reading.spec_for(declared, name, look)

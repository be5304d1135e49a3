"""Environments that the user has already made."""

from typing import Any

import gymnasium

from ..runtime.errors import TroupeError
from .adapters import adapt
from .conversion import make_spec
from .spaces import EnvironmentSpec


def is_instance(env: Any) -> bool:
    """As opposed to an id, or a function or class that makes one."""
    return not (env is None or isinstance(env, str) or (callable(env) and not _can_step(env)))


def describe_instance(env: Any) -> tuple[str | None, EnvironmentSpec]:
    """Its id, if it has one, and the spec of one of its environments."""
    if isinstance(env, EnvironmentSpec):
        return None, env
    name = getattr(getattr(env, "spec", None), "id", None)
    label = name or type(env).__name__
    if not isinstance(env, gymnasium.vector.VectorEnv):
        return name, adapt(env, label).spec
    if env.metadata.get("autoreset_mode") == gymnasium.vector.AutoresetMode.NEXT_STEP:
        raise TroupeError(
            f"{label} spends a step on each reset, which would be learned from as a real one. Make it with "
            "vectorization_mode='sync' and vector_kwargs={'autoreset_mode': gymnasium.vector.AutoresetMode.SAME_STEP}."
        )
    return name, make_spec(env.single_observation_space, env.single_action_space, label)


def _can_step(env: Any) -> bool:
    return hasattr(env, "step") and not isinstance(env, type)

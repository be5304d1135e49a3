"""One environment, whichever interface it was written for."""

import inspect
import traceback
from typing import Any, Protocol

import dm_env
import numpy as np

from ..runtime.errors import TroupeError
from .conversion import make_spec
from .spaces import EnvironmentSpec, map_spaces


class Environment(Protocol):
    spec: EnvironmentSpec

    def reset(self, seed: int) -> Any: ...

    def step(self, action: Any) -> tuple[Any, Any, Any, Any]:
        """Observation, reward, discount and whether the episode ended. A time limit keeps the discount."""

    def render(self) -> np.ndarray | None: ...

    def close(self) -> None: ...


def adapt(env: Any, name: str) -> Environment:
    if hasattr(env, "observation_spec") and hasattr(env, "action_spec"):
        return DmEnvironment(env, name)
    if hasattr(env, "num_envs") and hasattr(env, "single_action_space"):
        raise TroupeError(f"{name} is a vector environment. Return a single one, and set num_envs.")
    if hasattr(env, "observation_space") and hasattr(env, "action_space"):
        return GymnasiumEnvironment(env, name)
    raise TroupeError(
        f"{name} gave {type(env).__name__}, not an environment: that needs observation_space and "
        "action_space (gymnasium), or observation_spec() and action_spec() (dm_env)."
    )


class GymnasiumEnvironment:
    def __init__(self, env: Any, name: str) -> None:
        self._env, self._name = env, name
        if type(env.action_space).__module__.startswith("gym."):
            raise self._old_interface("its spaces come from the gym package")
        parameters = inspect.signature(getattr(env, "unwrapped", env).reset).parameters.values()
        if not any(each.name == "seed" or each.kind is each.VAR_KEYWORD for each in parameters):
            raise self._old_interface("reset() takes no seed")
        self.spec = make_spec(env.observation_space, env.action_space, name)

    def reset(self, seed: int) -> Any:
        result = self._env.reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise self._old_interface("reset() does not return (observation, info)")
        return result[0]

    def step(self, action: Any) -> tuple[Any, Any, Any, Any]:
        try:
            observation, reward, terminated, truncated, _ = self._env.step(action)
        except ValueError as error:
            # gymnasium's own wrappers unpack the result too, so the fault may surface in any of them.
            if "expected 5, got 4" in str(error):
                raise self._old_interface("step() returns four values") from None
            raise
        except TypeError as error:
            if "cannot unpack non-iterable NoneType" in str(error) and self._is_outside_the_environment(error):
                raise TroupeError(f"{self._name}: step() returned None. Does it lack its `return`?") from None
            raise
        return observation, reward, not terminated, bool(terminated or truncated)

    def render(self) -> np.ndarray | None:
        return self._env.render() if getattr(self._env, "render_mode", None) == "rgb_array" else None

    def close(self) -> None:
        if hasattr(self._env, "close"):
            self._env.close()

    @staticmethod
    def _is_outside_the_environment(error: Exception) -> bool:
        """Whether it arose here or in a gymnasium wrapper."""
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        return frame.f_globals["__name__"].startswith((__name__, "gymnasium.wrappers", "gymnasium.core"))

    def _old_interface(self, sign: str) -> TroupeError:
        return TroupeError(
            f"{self._name} is written for the old gym interface: {sign}. In gymnasium's, "
            "reset(seed=..., options=...) returns (observation, info), and step returns "
            "(observation, reward, terminated, truncated, info)."
        )


class DmEnvironment:
    """dm_env has no seed in `reset`: a factory that takes `seed` gets one when the environment is made."""

    def __init__(self, env: dm_env.Environment, name: str) -> None:
        self._env = env
        self.spec = make_spec(env.observation_spec(), env.action_spec(), name)

    def reset(self, seed: int) -> Any:
        return self._env.reset().observation

    def step(self, action: Any) -> tuple[Any, Any, Any, Any]:
        # A spec's `validate` wants its own dtype, which a Python int does not have.
        step = self._env.step(
            map_spaces(lambda space, part: np.asarray(part, space.dtype)[()], self.spec.action, action)
        )
        return step.observation, step.reward, step.discount, step.last()

    def render(self) -> np.ndarray | None:
        return self._env.physics.render(camera_id=0) if hasattr(self._env, "physics") else None

    def close(self) -> None:
        if hasattr(self._env, "close"):
            self._env.close()

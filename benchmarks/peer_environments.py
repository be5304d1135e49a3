"""The peers' environments, and their threads. This runs in their own virtual environment."""

import os
from typing import Any

import gymnasium
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv


def make_environments(name: str, count: int, seed: int) -> VecEnv:
    """In one process and without a monitor or a checker, which on two cores is their fastest form."""
    if name.startswith("ALE/"):
        environments: VecEnv = _Atari(name, count)
    else:
        environments = DummyVecEnv([lambda: gymnasium.make(name, disable_env_checker=True)] * count)
    environments.seed(seed)
    return environments


def use_threads(peer: str, threads: int) -> None:
    """Call it before the peer computes."""
    import torch

    torch.set_num_threads(threads if peer == "sb3" else 1)
    if peer == "sbx":
        import jax

        os.environ["PJRT_NPROC"] = str(threads)
        jax.config.update("jax_cpu_enable_async_dispatch", False)


class _Atari(VecEnv):
    """ALE's own vector environment, which Troupe uses too."""

    def __init__(self, name: str, count: int) -> None:
        from ale_py.vector_env import AtariVectorEnv

        rules = {key: value for key, value in gymnasium.spec(name).kwargs.items() if key != "frameskip"}
        self._env = AtariVectorEnv(num_envs=count, autoreset_mode="SameStep", use_fire_reset=False, **rules)
        super().__init__(count, self._env.single_observation_space, self._env.single_action_space)

    def reset(self) -> np.ndarray:
        return self._env.reset(seed=self._seeds[0])[0]

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> Any:
        observation, reward, terminated, truncated, info = self._env.step(self._actions)
        done = terminated | truncated
        infos = [
            {"terminal_observation": info["final_obs"][row], "TimeLimit.truncated": not terminated[row]}
            if ended
            else {}
            for row, ended in enumerate(done)
        ]
        return observation, reward.astype(np.float32), done, infos

    def close(self) -> None:
        self._env.close()

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [getattr(self._env, attr_name)] * self.num_envs

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        setattr(self._env, attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: Any = None, **kwargs: Any) -> list[Any]:
        return [getattr(self._env, method_name)(*args, **kwargs)]

    def env_is_wrapped(self, wrapper_class: Any, indices: Any = None) -> list[bool]:
        return [False] * self.num_envs

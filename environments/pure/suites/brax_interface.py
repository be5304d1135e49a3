"""The interface that Brax's tasks have, and MuJoCo Playground's after them."""

from typing import Any

import jax
import numpy as np

from ...specs.spaces import Nest, Space


class BraxInterface:
    """The state holds the observation, and no spaces are declared."""

    def __init__(self, env: Any) -> None:
        self._env, self._reset = env, jax.jit(env.reset, inline=True)
        observation = jax.eval_shape(lambda: self._reset(jax.random.key(0))).obs
        self.observation_space = jax.tree.map(lambda part: Space.of("Box", part.shape, np.float32), observation)
        self.action_space = Space.of("Box", (env.action_size,), np.float32, -1, 1)
        self.metadata = {"render_fps": 1 / float(env.dt)} if hasattr(env, "dt") else {}

    def reset(self, key: jax.Array) -> tuple[Any, Nest]:
        state = self._reset(key)
        return state, state.obs

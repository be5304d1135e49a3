"""Craftax and Craftax-Classic, which follow gymnax's interface as it was before 1.0."""

from typing import Any

import gymnasium
import jax

from .gymnax_suite import GymnaxEnvironment


class CraftaxEnvironment(GymnaxEnvironment):
    limit_field = "max_timesteps"
    hidden = "the world beyond the player's view"

    def convert(self, space: Any) -> gymnasium.Space:
        if hasattr(space, "n"):
            return gymnasium.spaces.Discrete(space.n)
        return gymnasium.spaces.Box(space.low, space.high, space.shape, space.dtype)

    def ends_without_limit(self, key: jax.Array, before: Any, action: Any, after: Any, unlimited: Any) -> jax.Array:
        """This spares tracing the whole game twice."""
        return self.core.is_terminal(after, unlimited)

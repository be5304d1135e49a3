"""XLand-MiniGrid, and its ports of MiniGrid."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ....runtime.errors import TroupeError
from ...specs.spaces import Nest, Space
from ..protocol import PureStep
from .shapes import spaces_of
from .wrappers import NO_LIMIT, usable_layers


class XMiniGridEnvironment:
    """`made` is an environment, or one and its parameters. Of a batch of rulesets, each episode draws one."""

    time_limit = None  # its own is a truncation
    hidden = "the grid beyond the agent's view"

    def __init__(self, made: Any, limit: int | None, name: str) -> None:
        env, params = made if isinstance(made, tuple) else (made, made.default_params())
        self._env = usable_layers(env, name)[0]
        self._params = params.replace(max_steps=NO_LIMIT if limit < 0 else limit) if limit else params
        self._rulesets = 0  # in a batch of them
        if ruleset := getattr(params, "ruleset", None):
            if not np.any(ruleset.goal):
                raise TroupeError(
                    f"{name} has the empty ruleset, with no goal, so nothing would ever pay. Return "
                    "`env, params.replace(ruleset=benchmark.get_ruleset(0))` from a MODULE:FACTORY, where `benchmark` "
                    "is from xminigrid.load_benchmark."
                )
            self._rulesets = len(ruleset.goal) if np.ndim(ruleset.goal) > 1 else 0
        self._reset = jax.jit(self._start, inline=True)
        self.observation_space = spaces_of(jax.eval_shape(lambda: self._reset(jax.random.key(0)))[1])
        self.action_space = Space.of("Discrete", (), np.int32, 0, env.num_actions(params) - 1)

    def reset(self, key: jax.Array) -> tuple[Any, Nest]:
        return self._reset(key)

    def step(self, key: jax.Array, state: Any, action: Nest) -> tuple[Any, PureStep]:
        choice, before = state
        step = self._env.step(self._params_with(choice), before, action)
        terminated = step.last() & (step.discount == 0)
        return (choice, step), PureStep(step.observation, step.reward, terminated, step.last() & ~terminated)

    def _start(self, key: jax.Array) -> tuple[Any, Nest]:
        choice = None
        if self._rulesets:
            key, choosing = jax.random.split(key)
            choice = jax.random.randint(choosing, (), 0, self._rulesets)
        timestep = self._env.reset(self._params_with(choice), key)
        return (choice, timestep), timestep.observation

    def _params_with(self, choice: jax.Array | None) -> Any:
        if choice is None:
            return self._params
        return self._params.replace(ruleset=jax.tree.map(lambda rows: jnp.asarray(rows)[choice], self._params.ruleset))

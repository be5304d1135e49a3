"""Adapters for Navix and XLand-MiniGrid. Both report their time limits as truncations themselves."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ....runtime.errors import TroupeError
from ...specs.spaces import Nest
from ..protocol import PureStep
from ..wrappers import without_resets
from .adapter import Adapter, discrete, spaces_of

_PARTIAL_VIEWS = ("categorical_first_person", "symbolic_first_person", "rgb_first_person")
_BEYOND_THE_VIEW = "the grid beyond the agent's view"


class NavixEnvironment(Adapter):
    def __init__(self, env: Any, limit: int | None, name: str) -> None:
        self._env = env.replace(max_steps=limit) if limit else env
        self.hidden = _BEYOND_THE_VIEW if getattr(env.observation_fn, "__name__", None) in _PARTIAL_VIEWS else None
        self.reset = jax.jit(self._reset, inline=True)
        self.observation_space = spaces_of(self.reset.eval_shape(jax.random.key(0))[1], keeps_bytes=True)
        self.action_space = discrete(len(env.action_set))

    def _reset(self, key: jax.Array) -> tuple[Any, Nest]:
        timestep = self._env.reset(key)
        return timestep, timestep.observation

    def step(self, key: jax.Array, timestep: Any, action: Nest) -> tuple[Any, PureStep]:
        # Navix resets after an episode's last step. With a constant step type, that branch is never computed.
        step = self._env.step(timestep.replace(step_type=jnp.zeros((), timestep.step_type.dtype)), action)
        return step, PureStep(step.observation, step.reward, step.is_termination(), step.is_truncation(), step.info)


class XMiniGridEnvironment(Adapter):
    """Takes an environment, or one and its parameters. Given a batch of rulesets, each episode draws one."""

    hidden = _BEYOND_THE_VIEW

    def __init__(self, made: Any, limit: int | None, name: str) -> None:
        env, params = made if isinstance(made, tuple) else (made, made.default_params())
        self._env, self._params = without_resets(env, name), params.replace(max_steps=limit) if limit else params
        ruleset = getattr(params, "ruleset", None)
        if ruleset and not np.any(ruleset.goal):
            raise TroupeError(
                f"{name} has the empty ruleset, with no goal, so nothing would ever pay. Return "
                "`env, params.replace(ruleset=benchmark.get_ruleset(0))` from a MODULE:FACTORY, where `benchmark` "
                "is from xminigrid.load_benchmark."
            )
        self._batch_size = len(ruleset.goal) if ruleset and np.ndim(ruleset.goal) > 1 else None
        self.reset = jax.jit(self._reset, inline=True)
        self.observation_space = spaces_of(self.reset.eval_shape(jax.random.key(0))[1], keeps_bytes=True)
        self.action_space = discrete(env.num_actions(params))

    def _reset(self, key: jax.Array) -> tuple[Any, Nest]:
        choice = None
        if self._batch_size:
            key, choosing = jax.random.split(key)
            choice = jax.random.randint(choosing, (), 0, self._batch_size)
        timestep = self._env.reset(self._params_with(choice), key)
        return (choice, timestep), timestep.observation

    def step(self, key: jax.Array, state: Any, action: Nest) -> tuple[Any, PureStep]:
        choice, before = state
        step = self._env.step(self._params_with(choice), before, action)
        terminated = step.last() & (step.discount == 0)
        return (choice, step), PureStep(step.observation, step.reward, terminated, step.last() & ~terminated)

    def _params_with(self, choice: jax.Array | None) -> Any:
        if choice is None:
            return self._params
        return self._params.replace(ruleset=jax.tree.map(lambda rows: jnp.asarray(rows)[choice], self._params.ruleset))

"""The optimiser of each group, from the config.

It works on the group's weights as one flat vector, so a step is a few operations, and not a few for each array.
"""

import inspect
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from ..configs.agent import OptimizerConfig
from ..configs.numbers import may_differ
from ..runtime.errors import TroupeError, suggestion
from ..runtime.references import resolve
from ..runtime.users_code import blaming
from .layout import Layout, flatten_leaves, unflatten_leaves
from .recipe import Group, Params

_BUILT_IN: dict[str, Callable[[float, OptimizerConfig], optax.GradientTransformation]] = {
    "adam": lambda rate, config: optax.adam(rate, b1=config.momentum, eps=config.optimizer_epsilon),
    "adamw": lambda rate, config: optax.adamw(
        rate, b1=config.momentum, eps=config.optimizer_epsilon, weight_decay=config.weight_decay
    ),
    "rmsprop": lambda rate, config: optax.rmsprop(rate, decay=0.99, eps=config.optimizer_epsilon),
    "sgd": lambda rate, config: optax.sgd(rate, momentum=config.momentum, nesterov=True),
}


_KL_STEP, _LOWEST_RATE, _HIGHEST_RATE = 1.5, 1e-5, 1e-2  # as in Brax and rsl_rl


class AdaptiveState(NamedTuple):
    inner: optax.OptState
    factor: jax.Array  # on the config's learning rate


class GroupOptimizer:
    def __init__(self, group: Group, layout: Layout, config: OptimizerConfig, is_adaptive: bool = False) -> None:
        self._is_adaptive = is_adaptive
        self._shapes, self._rate_factors = layout.held.weights, group.rate_factors
        self._config = config if group.optimizer is None else OptimizerConfig()
        self.max_norm = self._config.max_gradient_norm
        self._rate = rate = config.learning_rate if group.learning_rate is None else group.learning_rate
        # Ours treat every number alike. Another may depend on shapes and names, so it sees the tree.
        self._sees_tree = group.optimizer is not None or config.optimizer.lower() not in _BUILT_IN
        if self._sees_tree:
            self._optimizer = group.optimizer or _users_optimizer(config.optimizer, rate)
        else:
            self._optimizer = _BUILT_IN[config.optimizer.lower()](rate, config)

    def init(self, weights: Params) -> optax.OptState:
        state = self._optimizer.init(weights if self._sees_tree else flatten_leaves(weights))
        return AdaptiveState(state, jnp.float32(1)) if self._is_adaptive else state

    def adapted(self, state: AdaptiveState, kl: jax.Array, target: float) -> AdaptiveState:
        """A first rate that lies outside the bounds widens them."""
        step = jnp.select([kl > 2 * target, kl < target / 2], [1 / _KL_STEP, _KL_STEP], 1.0)
        lowest, highest = jnp.minimum(_LOWEST_RATE / self._rate, 1.0), jnp.maximum(_HIGHEST_RATE / self._rate, 1.0)
        return state._replace(factor=jnp.clip(state.factor * step, lowest, highest))

    def penalized(self, gradient: jax.Array, weights: Params) -> jax.Array:
        """Adds the gradient of the penalties to a flat gradient."""
        if may_differ(self._config.l1_penalty, 0):
            gradient += self._config.l1_penalty * jnp.sign(flatten_leaves(weights))
        if may_differ(self._config.l2_penalty, 0):
            gradient += self._config.l2_penalty * flatten_leaves(weights)
        return gradient

    def update(
        self, gradient: jax.Array, state: optax.OptState, weights: Params, steps: jax.Array, progress: jax.Array
    ) -> tuple[jax.Array, optax.OptState]:
        """From the vector that `penalized` gives to the vector that `apply` takes."""
        if isinstance(state, AdaptiveState):
            update, inner = self.update(gradient, state.inner, weights, steps, progress)
            return update * state.factor, state._replace(inner=inner)
        if self.max_norm is not None:
            gradient *= self.max_norm / jnp.maximum(jnp.linalg.norm(gradient), self.max_norm)
        if self._sees_tree:
            update, state = self._optimizer.update(self._as_tree(gradient), state, weights)
        else:
            update, state = self._optimizer.update(gradient, state, flatten_leaves(weights))
        update = flatten_leaves(update) * rate_factor(self._config, steps, progress)
        if self._rate_factors:  # on the update and not the gradient, so that the optimiser's moments stay true
            factors = self._rate_factors(weights, progress)
            update = flatten_leaves(jax.tree.map(jnp.multiply, self._as_tree(update), factors))
        return update, state

    def apply(self, weights: Params, update: jax.Array) -> Params:
        return jax.tree.map(jnp.add, weights, self._as_tree(update))

    def _as_tree(self, vector: jax.Array) -> Params:
        return unflatten_leaves(vector, self._shapes)


def rate_factor(config: OptimizerConfig, steps: jax.Array, progress: jax.Array) -> jax.Array | float:
    """The share of the peak learning rate. It follows the run's progress, so it holds with any number of actors."""
    decay = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + jnp.cos(jnp.pi * progress)) / 2}
    warmup = jnp.minimum((steps + 1) / config.warmup_updates, 1.0) if config.warmup_updates else 1.0
    return decay[config.learning_rate_schedule] * warmup  # type: ignore[operator]


def _users_optimizer(reference: str, rate: float) -> optax.GradientTransformation:
    if ":" not in reference:
        raise TroupeError(f"there is no optimizer '{reference}'.{suggestion(reference, [*_BUILT_IN, 'MODULE:NAME'])}")
    optimizer = resolve(reference)
    if callable(optimizer):
        with blaming(optimizer, f"optimizer {reference} cannot be made from a learning rate"):
            optimizer = optimizer(rate) if inspect.signature(optimizer).parameters else optimizer()
    if not isinstance(optimizer, optax.GradientTransformation):
        raise TroupeError(
            f"optimizer {reference} gave {type(optimizer).__name__}. It must be an optax optimiser, "
            "or a function from a learning rate to one."
        )
    return optimizer

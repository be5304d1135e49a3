"""The optimiser of each group, from the config.

It works on the group's weights as one flat vector, so a step is a few operations, and not a few for each array.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ..configs.agent import OptimizerConfig
from ..configs.hyperparameters import may_differ
from ..runtime.errors import TroupeError, suggestion
from ..runtime.references import resolve
from ..runtime.users_code import blaming
from .layout import Layout, Variables, flatten_leaves, unflatten_leaves
from .recipe import Group, LossInputs, Params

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
    """Clips a group's gradient, and turns it into a step at the scheduled rate."""

    def __init__(self, group: Group, layout: Layout, config: OptimizerConfig, is_adaptive: bool = False) -> None:
        self._group, self._layout, self._is_adaptive = group, layout, is_adaptive
        self._config = config if group.optimizer is None else OptimizerConfig()
        self._rate = config.learning_rate if group.learning_rate is None else group.learning_rate
        # The built-in optimisers treat every number alike. Another may depend on shapes and names, so it sees the tree.
        make = None if group.optimizer else _BUILT_IN.get(config.optimizer.lower())
        self._sees_tree = make is None
        optimizer = (
            make(self._rate, config) if make else group.optimizer or _users_optimizer(config.optimizer, self._rate)
        )
        self.max_norm = norm = self._config.max_gradient_norm
        self._optimizer = optimizer if norm is None else optax.chain(optax.clip_by_global_norm(norm), optimizer)

    def init(self, weights: Params) -> optax.OptState:
        state = self._optimizer.init(weights if self._sees_tree else flatten_leaves(weights))
        return AdaptiveState(state, jnp.float32(1)) if self._is_adaptive else state

    def adapted(self, state: AdaptiveState, kl: jax.Array, target: float) -> AdaptiveState:
        """Moves the rate so that the KL nears its target. A configured rate outside the bounds widens them."""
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
        self, gradient: jax.Array, state: optax.OptState, weights: Params, step: LossInputs[Any]
    ) -> tuple[jax.Array, optax.OptState]:
        """Turns the vector that `penalized` gives into the vector that `apply` takes."""
        if isinstance(state, AdaptiveState):
            update, inner = self.update(gradient, state.inner, weights, step)
            return update * state.factor, state._replace(inner=inner)
        if self._sees_tree:
            update, state = self._optimizer.update(unflatten_leaves(gradient, weights), state, weights)
        else:
            update, state = self._optimizer.update(gradient, state, flatten_leaves(weights))
        update = flatten_leaves(update) * rate_factor(self._config, step.learner_steps, step.progress)
        if (
            self._group.rate_factors
        ):  # They scale the update and not the gradient, so the optimiser's moments stay true.
            factors = self._group.rate_factors(weights, step.progress)
            update = flatten_leaves(jax.tree.map(jnp.multiply, unflatten_leaves(update, weights), factors))
        return update, state

    def apply(self, variables: Variables, update: jax.Array) -> Variables:
        """Adds the update to the weights, and then applies the group's projection."""
        weights, project = variables.weights, self._group.project
        variables = variables._replace(weights=jax.tree.map(jnp.add, weights, unflatten_leaves(update, weights)))
        return variables if project is None else self._layout.split(project(self._layout.join(variables)))


def rate_factor(config: OptimizerConfig, steps: jax.Array, progress: jax.Array) -> jax.Array | float:
    """Returns the share of the peak learning rate. It follows the run's progress, whatever the number of actors."""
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

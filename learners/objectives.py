"""Apply one objective: differentiate its loss, step its groups, and keep the result only if it is sound."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ..networks.network import STATE, Training
from ..runtime.errors import TroupeError
from .checks import check_has_gradient, checked_loss, name_of, naming_untraceable
from .gradients import PartUpdate, update_part
from .layout import Layout, Trees, Vectors, flatten_leaves, unflatten_all
from .metrics import Metrics
from .optimizers import GroupOptimizer
from .recipe import LossInputs, Recipe


@dataclasses.dataclass(frozen=True)
class UpdateInputs:
    """`LossInputs`, but with the parameters still as the flat vectors that are differentiated."""

    vectors: Vectors
    targets: Trees
    batch: Any
    weights: jax.Array
    key: jax.Array
    learner_steps: jax.Array
    progress: jax.Array
    axis_name: str | None

    def for_loss(self, params: Trees) -> LossInputs[Any]:
        return LossInputs(
            params, self.targets, self.batch, self.weights, self.key, self.learner_steps, self.progress, self.axis_name
        )


class Applied(NamedTuple):
    vectors: Vectors
    optimizers: dict[str, optax.OptState]
    sound: jax.Array
    within_limits: jax.Array
    metrics: Metrics
    priorities: Any


class _Byproducts(NamedTuple):
    metrics: Metrics
    priorities: Any
    states: dict[str, jax.Array]  # by group: the end of its vector, or all of it if no optimiser trains it


class ObjectiveStep:
    def __init__(
        self, name: str, recipe: Recipe, layouts: Mapping[str, Layout], optimizers: Mapping[str, GroupOptimizer]
    ) -> None:
        self.objective = recipe.objectives[name]
        self._recipe, self._layouts, self._optimizers = recipe, layouts, optimizers
        self._prefix = f"{name}/" if len(recipe.objectives) > 1 else ""

    def apply(
        self, step: UpdateInputs, optimizer_states: dict[str, Any], sound: jax.Array, within_limits: jax.Array
    ) -> Applied:
        """The last two are false if an earlier objective of this update was left out; then this one is too."""
        groups, config = self.objective.groups, self._recipe.config
        weights, old_states = self._weights(step), {name: optimizer_states[name] for name in groups}
        result = self._descend(step, weights, old_states)
        metrics, priorities, states = result.aux
        if config.accumulate > 1:
            states = {name: state.mean(axis=0) for name, state in states.items()}
        if step.axis_name:
            states = jax.lax.pmean(states, step.axis_name)

        norms = {n: jnp.linalg.norm(self._optimizers[n].penalized(result.gradients[n], weights[n])) for n in groups}
        norm = jnp.sqrt(sum(each**2 for each in norms.values()))
        sound &= jnp.isfinite(norm) & jnp.isfinite(result.loss) & all_finite(states)
        if config.skip_gradient_norm is not None:
            sound &= norm <= config.skip_gradient_norm

        within_limits &= self._is_within_limits(metrics.total(), step.axis_name)
        kept = sound & within_limits

        own = {"loss": result.loss, "gradient_norm": norm, "update_norm": optax.tree.norm(result.updates)}
        limits = {name: limit for name in groups if (limit := self._optimizers[name].max_norm) is not None}
        if limits:
            own["clipped_share"] = jnp.array([norms[name] > limit for name, limit in limits.items()]).any()
        metrics = Metrics.join([Metrics.of(own), metrics.total()])
        changed = states | {name: self._finish(name, result.params[name], states.get(name)) for name in groups}
        return Applied(
            vectors=Vectors(step.vectors | keep_if(kept, changed, step.vectors)),
            optimizers=optimizer_states | keep_if(kept, result.optimizer_state, old_states),  # type: ignore[arg-type]
            sound=sound,
            within_limits=within_limits,
            metrics=self._named(metrics, counted=sound),
            priorities=None if priorities is None else jnp.where(sound, jnp.abs(priorities).reshape(-1), jnp.nan),
        )

    def measure(self, step: UpdateInputs) -> Metrics:
        """The loss and its metrics, with every network in inference mode."""
        loss = self._call(step.for_loss(unflatten_all(self._layouts, step.vectors)))
        return self._named(Metrics.of({"loss": loss.value, **loss.metrics}), counted=True)

    def check(self, step: UpdateInputs) -> None:
        check_has_gradient(lambda weights: self._loss(weights, step)[0], self._weights(step), self.objective.loss)

    def _descend(self, step: UpdateInputs, weights: dict[str, jax.Array], states: dict[str, Any]) -> PartUpdate:
        """One step of each group's optimiser, on the gradient averaged over accumulated batches and devices."""
        groups, accumulate = self.objective.groups, self._recipe.config.accumulate
        batch: tuple[Any, ...] = (step.batch, step.weights, step.key)
        if accumulate > 1:
            split = jax.tree.map(lambda leaf: leaf.reshape(accumulate, -1, *leaf.shape[1:]), batch[:2])
            batch = (*split, jax.random.split(step.key, accumulate))

        def loss(weights: dict[str, jax.Array], batch: Any) -> tuple[jax.Array, _Byproducts]:
            return self._loss(weights, dataclasses.replace(step, batch=batch[0], weights=batch[1], key=batch[2]))

        def optimize(gradients: Any, states: Any, weights: Any) -> tuple[Any, Any]:
            clock = (step.learner_steps, step.progress)
            results = {n: self._optimizers[n].update(gradients[n], states[n], weights[n], *clock) for n in groups}
            return {name: results[name][0] for name in groups}, {name: results[name][1] for name in groups}

        optimizer = optax.GradientTransformation(lambda _: states, optimize)  # type: ignore[arg-type]
        options: dict[str, Any] = {"axis_name": step.axis_name, "has_aux": True, "accumulate": accumulate > 1}
        return update_part(loss, weights, groups, optimizer, states, batch, **options)

    def _is_within_limits(self, metrics: Metrics, axis_name: str | None) -> jax.Array:
        within = jnp.array(True)
        for name, limit in self.objective.limits.items():
            if name not in metrics.names:
                raise TroupeError(
                    f"there is a limit on '{name}', but loss {name_of(self.objective.loss)} returns no such metric. "
                    "Return it, or lift the limit."
                )
            sums = metrics.sums[metrics.names.index(name)]
            numerator, denominator = jax.lax.psum(sums, axis_name) if axis_name else sums
            within &= ~(numerator > limit * denominator)
        return within

    def _weights(self, step: UpdateInputs) -> dict[str, jax.Array]:
        return {name: step.vectors[name][: self._layouts[name].trained_size] for name in self.objective.groups}

    def _loss(self, weights: Mapping[str, jax.Array], step: UpdateInputs) -> tuple[jax.Array, _Byproducts]:
        vectors, training = Vectors(dict(step.vectors)), {}
        for name, trained in weights.items():
            has_state = len(trained) < len(vectors[name])
            vectors[name] = jnp.concatenate([trained, vectors[name][len(trained) :]]) if has_state else trained
        params = unflatten_all(self._layouts, vectors)
        for index, name in enumerate(weights):
            if self._layouts[name].is_network:
                training[name] = Training(params[name][STATE], jax.random.fold_in(step.key, 2**20 + index))
                params[name] = {**params[name], STATE: training[name]}
        loss = self._call(step.for_loss(params))
        states = {name: flatten_leaves(held.state) for name, held in training.items() if jax.tree.leaves(held.state)}
        for name, value in loss.state.items():
            if name not in self._layouts or name in self._optimizers:
                raise TroupeError(
                    f"loss {name_of(self.objective.loss)} returned state for '{name}', "
                    "which must be a group that no objective trains."
                )
            states[name] = self._layouts[name].flatten(value)
        priorities = None if loss.priorities is None else jnp.asarray(loss.priorities, jnp.float32)
        return jnp.asarray(loss.value, jnp.float32), _Byproducts(Metrics.of(loss.metrics), priorities, states)

    def _call(self, step: LossInputs[Any]) -> Any:
        with naming_untraceable(self.objective.loss):
            output = self.objective.loss(step, self._recipe.config, self._recipe.networks)
        return checked_loss(output, self.objective.loss, len(step.weights))

    def _finish(self, name: str, weights: jax.Array, state: jax.Array | None) -> jax.Array:
        vector = weights if state is None else jnp.concatenate([weights, state])
        project, layout = self._recipe.groups[name].project, self._layouts[name]
        return vector if project is None else layout.flatten(project(layout.unflatten(vector)))

    def _named(self, metrics: Metrics, counted: Any) -> Metrics:
        return Metrics(tuple(self._prefix + name for name in metrics.names), jnp.where(counted, metrics.sums, 0.0))


def all_finite(vectors: Mapping[str, jax.Array]) -> jax.Array:
    return jnp.array([jnp.isfinite(vector).all() for vector in vectors.values()], bool).all()


def keep_if(condition: jax.Array, new: Mapping[str, Any], old: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of `new` where the condition holds, else the same entries of `old`."""
    return {name: jax.tree.map(lambda *pair: jnp.where(condition, *pair), new[name], old[name]) for name in new}

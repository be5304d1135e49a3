"""Apply one objective: differentiate its loss, step its groups, and keep the result only if it is sound."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ..networks.network import STATE, Training
from ..runtime.errors import TroupeError
from ..runtime.fixed_loops import keep_if
from .checks import check_has_gradient, check_state_is_fixed, checked_loss, name_of, naming_untraceable
from .gradients import mean_gradient
from .layout import Layout, Trees, Variables, flatten_leaves, is_whole, join_all
from .metrics import Metrics
from .optimizers import GroupOptimizer
from .recipe import Loss, LossInputs, Recipe


@dataclasses.dataclass(frozen=True)
class UpdateInputs:
    """`LossInputs`, but with weights and state still apart."""

    params: dict[str, Variables]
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
    params: dict[str, Variables]
    optimizers: dict[str, optax.OptState]
    sound: jax.Array
    within_limits: jax.Array
    metrics: Metrics
    priorities: Any
    passed_on: dict[str, jax.Array]  # flat gradients for the groups that another objective steps


class _Byproducts(NamedTuple):
    metrics: Metrics
    priorities: Any
    states: dict[str, Any]  # by group


class ObjectiveStep:
    """Steps the groups that its objective is the first to name, and passes on its gradients for the others."""

    def __init__(
        self, name: str, recipe: Recipe, layouts: Mapping[str, Layout], optimizers: Mapping[str, GroupOptimizer]
    ) -> None:
        self.name, self.objective = name, recipe.objectives[name]
        earlier = list(recipe.objectives.values())[: list(recipe.objectives).index(name)]
        self.shared_groups = [group for group in self.objective.groups if any(group in each.groups for each in earlier)]
        self.own_groups = [group for group in self.objective.groups if group not in self.shared_groups]
        self._recipe, self._layouts, self._optimizers = recipe, layouts, optimizers
        self._prefix = f"{name}/" if len(recipe.objectives) > 1 else ""

    def apply(
        self,
        step: UpdateInputs,
        optimizer_states: dict[str, Any],
        sound: jax.Array,
        within_limits: jax.Array,
        received: Sequence[Mapping[str, jax.Array]],
    ) -> Applied:
        """Applies the objective. `received` has what the objectives before it in this update have passed on.

        `sound` or `within_limits` is false if one of those was left out, and then this one is left out too.
        """
        groups, config, weights = self.own_groups, self._recipe.config, self._weights(step)
        loss, (metrics, priorities, states), gradients = self._differentiate(step, weights)
        if config.accumulate > 1:
            states = average(states, config.accumulate, lambda leaf: leaf.sum(axis=0))
        states = average_over_devices(states, step.axis_name)
        gradients = {name: flatten_leaves(gradients[name]) for name in self.objective.groups}
        for name in groups:
            total = sum((each[name] for each in received if name in each), gradients[name])
            gradients[name] = self._optimizers[name].penalized(total, weights[name])

        norms = {name: jnp.linalg.norm(gradient) for name, gradient in gradients.items()}
        norm = jnp.sqrt(sum(each**2 for each in norms.values()))
        is_sound = jnp.isfinite(norm) & jnp.isfinite(loss) & all_finite(states)
        if config.skip_gradient_norm is not None:
            is_sound &= norm <= config.skip_gradient_norm
        is_within_limits = self._is_within_limits(metrics.total(), step.axis_name)
        before = sound
        counts = sound = before & is_sound
        if self.objective.when:  # what is left out cannot hold up the other objectives
            is_wanted = self.objective.when(step.batch)
            counts, sound = counts & is_wanted, before & (is_sound | ~is_wanted)
            is_within_limits |= ~is_wanted
        within_limits &= is_within_limits

        params = step.params | {name: step.params[name]._replace(state=state) for name, state in states.items()}
        updates, new_states = {}, dict(optimizer_states)
        if (target := self.objective.target_kl) is not None:
            kl = jnp.divide(*self._sums(metrics.total(), "kl", step.axis_name))
            for name in self.objective.groups:
                new_states[name] = self._optimizers[name].adapted(new_states[name], kl, target)
        for name in groups:
            optimizer = self._optimizers[name]
            updates[name], new_states[name] = optimizer.update(
                gradients[name], new_states[name], weights[name], step.learner_steps, step.progress
            )
            params[name] = self._project(
                name, Variables(optimizer.apply(weights[name], updates[name]), params[name].state)
            )

        own = {"loss": loss, "gradient_norm": norm, "update_norm": optax.tree.norm(updates)}
        limits = {name: limit for name in groups if (limit := self._optimizers[name].max_norm) is not None}
        if limits:
            own["clipped_share"] = jnp.array([norms[name] > limit for name, limit in limits.items()]).any()
        return Applied(
            *keep_if(counts & within_limits, (params, new_states), (step.params, optimizer_states)),
            sound=sound,
            within_limits=within_limits,
            metrics=self._named(Metrics.join([Metrics.of(own), metrics.total()]), counted=counts),
            priorities=None if priorities is None else jnp.where(counts, jnp.abs(priorities).reshape(-1), jnp.nan),
            passed_on={name: jnp.where(counts, gradients[name], 0.0) for name in self.shared_groups},
        )

    def measure(self, step: UpdateInputs) -> Metrics:
        """The loss and its metrics, with every network in inference mode."""
        loss = self._call(step.for_loss(join_all(self._layouts, step.params)))
        return self._named(Metrics.of({"loss": loss.value, **loss.metrics}), counted=True)

    def check(self, step: UpdateInputs) -> None:
        """Traces the loss, to refuse one that could not train its groups."""
        groups, weights = self._recipe.groups, self._weights(step)
        if not name_of(self.objective.loss).startswith("troupe."):
            needed = [name for name in weights if groups[name].needs_gradient and jax.tree.leaves(weights[name])]
            check_has_gradient(lambda weights: self._loss(weights, step)[0], weights, needed, self.objective.loss)
        for name in self.own_groups:
            if groups[name].inference_only and jax.tree.leaves(step.params[name].state):
                params = join_all(self._layouts, step.params)
                training = Training(params[name][STATE], step.key)
                self._call(step.for_loss(Trees(params | {name: {**params[name], STATE: training}})))
                check_state_is_fixed(name, training.first_state, training.state)

    def _differentiate(self, step: UpdateInputs, weights: dict[str, Any]) -> tuple[jax.Array, _Byproducts, Any]:
        """The loss and its gradient are means over accumulated batches and devices."""
        accumulate = self._recipe.config.accumulate
        batch: tuple[Any, ...] = (step.batch, step.weights, step.key)
        if accumulate > 1:
            split = jax.tree.map(lambda leaf: leaf.reshape(accumulate, -1, *leaf.shape[1:]), batch[:2])
            batch = (*split, jax.random.split(step.key, accumulate))

        def loss(weights: dict[str, Any], batch: Any) -> tuple[jax.Array, _Byproducts]:
            return self._loss(weights, dataclasses.replace(step, batch=batch[0], weights=batch[1], key=batch[2]))

        return mean_gradient(loss, weights, batch, step.axis_name, accumulate > 1)

    def _is_within_limits(self, metrics: Metrics, axis_name: str | None) -> jax.Array:
        within = jnp.array(True)
        for name, limit in self.objective.limits.items():
            numerator, denominator = self._sums(metrics, name, axis_name)
            within &= ~(numerator > limit * denominator)
        return within

    def _sums(self, metrics: Metrics, name: str, axis_name: str | None) -> jax.Array:
        """A metric's numerator and denominator, over all devices."""
        if name not in metrics.names:
            raise TroupeError(
                f"there is a limit on '{name}', or a target, but loss {name_of(self.objective.loss)} returns no such "
                "metric. Return it, or lift the limit."
            )
        sums = metrics.sums[metrics.names.index(name)]
        return jax.lax.psum(sums, axis_name) if axis_name else sums

    def _weights(self, step: UpdateInputs) -> dict[str, Any]:
        return {name: step.params[name].weights for name in self.objective.groups}

    def _loss(self, weights: Mapping[str, Any], step: UpdateInputs) -> tuple[jax.Array, _Byproducts]:
        trained = {name: Variables(each, step.params[name].state) for name, each in weights.items()}
        params, training = join_all(self._layouts, step.params | trained), {}
        for index, name in enumerate(weights):
            if self._layouts[name].is_network and not self._recipe.groups[name].inference_only:
                training[name] = Training(params[name][STATE], jax.random.fold_in(step.key, 2**20 + index))
                params[name] = {**params[name], STATE: training[name]}
        loss = self._call(step.for_loss(params))
        states = {
            name: self._layouts[name].split({**weights[name], STATE: held.state}).state
            for name, held in training.items()
            if name in self.own_groups  # Batch norm's statistics see each batch once, however many losses run on it.
        }
        for name, value in loss.state.items():
            if name not in self._layouts or name in self._optimizers:
                raise TroupeError(
                    f"loss {name_of(self.objective.loss)} returned state for '{name}', "
                    "which must be a group that no objective trains."
                )
            states[name] = self._layouts[name].split(value).state
        priorities = None if loss.priorities is None else jnp.asarray(loss.priorities, jnp.float32)
        return jnp.asarray(loss.value, jnp.float32), _Byproducts(Metrics.of(loss.metrics), priorities, states)

    def _call(self, step: LossInputs[Any]) -> Loss:
        def call(step: LossInputs[Any], networks: Any) -> Loss:
            with naming_untraceable(self.objective.loss):
                output = self.objective.loss(step, self._recipe.config, networks)
            return checked_loss(output, self.objective.loss, len(step.weights))

        return self.objective.around(call, step, self._recipe.networks)

    def _project(self, name: str, variables: Variables) -> Variables:
        project, layout = self._recipe.groups[name].project, self._layouts[name]
        return variables if project is None else layout.split(project(layout.join(variables)))

    def _named(self, metrics: Metrics, counted: Any) -> Metrics:
        return Metrics(tuple(self._prefix + name for name in metrics.names), jnp.where(counted, metrics.sums, 0.0))


def in_order_of_application(objectives: Sequence[ObjectiveStep]) -> list[ObjectiveStep]:
    """Keeps their order, but moves each that passes on gradients to just before the first that receives them."""
    order: list[ObjectiveStep] = []
    for objective in objectives:
        receivers = (place for place, each in enumerate(order) if set(each.own_groups) & set(objective.shared_groups))
        order.insert(next(receivers, len(order)), objective)
    return order


def all_finite(tree: Any) -> jax.Array:
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)], bool).all()


def average(tree: Any, count: int, total: Callable[[jax.Array], jax.Array]) -> Any:
    """The mean of the `count` values that `total` adds up. Whole numbers stay whole, and cannot overflow."""

    def mean(leaf: jax.Array) -> jax.Array:
        if not is_whole(leaf):
            return total(leaf) / count
        return (total(leaf // count) + total(leaf % count) // count).astype(leaf.dtype)

    return jax.tree.map(mean, tree)


def average_over_devices(tree: Any, axis_name: str | None) -> Any:
    """Each device has seen only its share of a batch, and the replicas must stay equal."""
    if axis_name is None:
        return tree
    return average(tree, jax.lax.axis_size(axis_name), lambda leaf: jax.lax.psum(leaf, axis_name))

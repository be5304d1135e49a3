"""Applies one objective: differentiates its loss, steps its groups, and keeps the result only if it is sound."""

import contextlib
import dataclasses
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ..networks.network import STATE, Training, for_inference
from ..runtime.errors import TroupeError
from ..runtime.fixed_loops import change_if, keep_if
from .checks import AsksForValuesError, check_has_gradient, check_state_is_fixed, checked_loss
from .debugging.broadcasts import find_crossing
from .debugging.eager import is_eager, shapes_of
from .debugging.watching import check_finite, is_watching
from .gradients import mean_gradient, sum_over_devices
from .layout import Layout, Variables, flatten_leaves, is_whole, join_all, unflatten_leaves
from .metrics import Metrics
from .optimizers import GroupOptimizer
from .recipe import Loss, LossInputs, Recipe, name_of


class Update(NamedTuple):
    """An update in progress, which each objective passes to the next."""

    params: dict[str, Variables]
    optimizers: dict[str, optax.OptState]
    gradients: dict[str, jax.Array]  # flat sums that wait for the objective that steps their group
    sound: jax.Array  # Once this or the next is false, the later objectives change nothing.
    within_limits: jax.Array


class Report(NamedTuple):
    """What an objective gives beside its gradient."""

    metrics: Metrics
    priorities: Any
    results: dict[str, Any]  # With accumulation, each array starts with [accumulate].


class ObjectiveStep:
    """Steps the groups that its objective is the first to name, and passes on its gradients for the others."""

    def __init__(
        self, name: str, recipe: Recipe, layouts: Mapping[str, Layout], optimizers: Mapping[str, GroupOptimizer]
    ) -> None:
        self.name, self.objective = name, recipe.objectives[name]
        earlier = list(recipe.objectives.values())[: list(recipe.objectives).index(name)]
        self.shared_groups = [group for group in self.objective.groups if any(group in each.groups for each in earlier)]
        self.own_groups = [group for group in self.objective.groups if group not in self.shared_groups]
        losses = [name_of(self.objective.loss), *(name_of(term.loss) for term in self.objective.terms)]
        self.is_users = not all(loss.startswith("troupe.") for loss in losses)
        self._loss_name = " + ".join(losses)
        self._recipe, self._layouts, self._optimizers = recipe, layouts, optimizers
        self._prefix = f"{name}/" if len(recipe.objectives) > 1 else ""

    def apply_if_due(self, step: LossInputs[Any], update: Update) -> tuple[Update, Report]:
        if self.objective.every == 1:
            return self._apply(step, update)
        # The optimiser is skipped too: a zero gradient would still move Adam.
        metrics, priorities, results = shapes_of(lambda: self._apply(step, update)[1])
        if results:
            raise TroupeError(f"objective '{self.name}' is not part of every update, so it cannot return results.")
        no_priorities = priorities and jnp.full(len(step.weights), jnp.nan)
        no_report = Report(jax.tree.map(jnp.zeros_like, metrics), no_priorities, {})
        is_due = (step.learner_steps + 1) % self.objective.every == 0
        return change_if(is_due, lambda before: self._apply(step, before[0]), (update, no_report))

    def measure(self, step: LossInputs[Any]) -> Report:
        """Computes the loss and its metrics, with every network in inference mode."""
        loss = self._call(step)
        return Report(self._named(Metrics.of({"loss": loss.value, **loss.metrics}), True), None, dict(loss.results))

    def arguments(self, step: LossInputs[Any]) -> tuple[LossInputs[Any], Any]:
        """Returns the inputs and the networks that the loss gets, once `around` has transformed them."""
        seen = []

        def note(step: LossInputs[Any], networks: Any) -> Loss:
            seen.append((step, networks))
            return Loss(0.0)

        self.objective.around(note, step, self._recipe.networks)
        return seen[0]

    def check(self, step: LossInputs[Any], params: dict[str, Variables]) -> None:
        """Traces the loss, to refuse one that could not train its groups."""
        groups, weights = self._recipe.groups, {name: params[name].weights for name in self.objective.groups}
        if self.is_users:
            needed = [name for name in weights if groups[name].needs_gradient and jax.tree.leaves(weights[name])]
            check_has_gradient(lambda weights: self._loss(weights, params, step)[0], weights, needed, self._loss_name)
            self._check_broadcasts(step)
        for name in self.own_groups:
            if groups[name].inference_only and jax.tree.leaves(params[name].state):
                training = Training(step.params[name][STATE], step.key)
                changed = {name: {**step.params[name], STATE: training}}
                self._call(dataclasses.replace(step, params={**step.params, **changed}))
                check_state_is_fixed(name, training.first_state, training.state)

    def _check_broadcasts(self, step: LossInputs[Any]) -> None:
        def loss_on_rows(count: int) -> Any:
            rows = np.arange(count) % len(step.weights)
            resized = jax.tree.map(lambda leaf: leaf[rows], fields_with_rows(step))
            return self._call(dataclasses.replace(step, **resized)).value

        # While it is being debugged, a loss may look at its values, and so cannot be traced.
        with contextlib.suppress(*[AsksForValuesError] * is_eager()):
            if crossing := find_crossing(loss_on_rows, len(step.weights)):
                raise TroupeError(f"the loss of objective '{self.name}' {crossing}")

    def _apply(self, step: LossInputs[Any], before: Update) -> tuple[Update, Report]:
        objective, config = self.objective, self._recipe.config
        weights = {name: before.params[name].weights for name in objective.groups}
        loss, report, states, gradients = self._differentiate(weights, before.params, step)
        for name in self.own_groups:
            total = gradients[name] + before.gradients[name] if name in before.gradients else gradients[name]
            gradients[name] = self._optimizers[name].penalized(total, weights[name])

        norms = {name: jnp.linalg.norm(gradient) for name, gradient in gradients.items()}
        norm = jnp.sqrt(sum(each**2 for each in norms.values()))
        is_sound = jnp.isfinite(norm) & jnp.isfinite(loss) & all_finite(states)
        if config.skip_gradient_norm is not None:
            is_sound &= norm <= config.skip_gradient_norm
        is_wanted = objective.when(step.batch) if objective.when else jnp.array(True)
        if is_watching() and is_wanted:
            by_array = {name: unflatten_leaves(gradients[name], weights[name]) for name in weights}
            for part, tree in {"loss": loss, "gradient": by_array, "gradient's norm": norm, "state": states}.items():
                check_finite(f"the {part} of objective '{self.name}'", tree)
        counts, within_limits = before.sound & is_sound & is_wanted, before.within_limits
        for name, limit in objective.limits.items():
            numerator, denominator = self._sums(report.metrics, name)
            within_limits &= ~(is_wanted & (numerator > limit * denominator))

        params = before.params | {name: before.params[name]._replace(state=state) for name, state in states.items()}
        optimizers, changes = dict(before.optimizers), {}
        if objective.target_kl is not None:
            kl = jnp.divide(*self._sums(report.metrics, "kl"))
            for name in objective.groups:
                optimizers[name] = self._optimizers[name].adapted(optimizers[name], kl, objective.target_kl)
        for name in self.own_groups:
            optimizer = self._optimizers[name]
            changes[name], optimizers[name] = optimizer.update(gradients[name], optimizers[name], weights[name], step)
            params[name] = optimizer.apply(params[name], changes[name])
        params, optimizers = keep_if(counts & within_limits, (params, optimizers), (before.params, before.optimizers))
        passed = {name: before.gradients[name] + jnp.where(counts, gradients[name], 0.0) for name in self.shared_groups}
        sound = before.sound & (is_sound | ~is_wanted)  # An objective that is left out cannot hold up the others.

        own = {"loss": loss, "gradient_norm": norm, "update_norm": optax.tree.norm(changes)}
        limits = {name: self._optimizers[name].max_norm for name in self.own_groups}
        if clipped := [norms[name] > limit for name, limit in limits.items() if limit is not None]:
            own["clipped_share"] = jnp.array(clipped).any()
        for name in self.own_groups if config.log_layers else ():
            gradient = unflatten_leaves(gradients[name], weights[name])
            own |= _norms_by_layer(name, gradient, weights[name], params[name].weights)
        return Update(params, optimizers, before.gradients | passed, sound, within_limits), report._replace(
            metrics=self._named(Metrics.join([Metrics.of(own), report.metrics]), counted=counts),
            priorities=jax.tree.map(lambda each: jnp.where(counts, jnp.abs(each).ravel(), jnp.nan), report.priorities),
        )

    def _differentiate(
        self, weights: dict[str, Any], params: dict[str, Variables], step: LossInputs[Any]
    ) -> tuple[jax.Array, Report, dict[str, Any], dict[str, jax.Array]]:
        """Returns the loss, report, new states and flat gradients, averaged over accumulated batches and devices."""
        accumulate, parts = self._recipe.config.accumulate, {}
        if accumulate > 1:
            parts = jax.tree.map(lambda leaf: leaf.reshape(accumulate, -1, *leaf.shape[1:]), fields_with_rows(step))
            parts |= {"key": jax.random.split(step.key, accumulate), "results": step.results}

        def loss_of(weights: dict[str, Any], part: dict[str, Any]) -> tuple[jax.Array, Any]:
            return self._loss(weights, params, dataclasses.replace(step, **part))

        loss, (report, states), gradients = mean_gradient(loss_of, weights, parts, None, accumulate > 1)
        if accumulate > 1:
            states = average(states, accumulate, lambda leaf: leaf.sum(axis=0))
        flat = {name: flatten_leaves(gradients[name]) for name in weights}
        loss, metrics, states, flat = average_over_devices((loss, report.metrics.total(), states, flat), step.axis_name)
        return loss, report._replace(metrics=metrics), states, flat

    def _loss(
        self, weights: Mapping[str, Any], variables: dict[str, Variables], step: LossInputs[Any]
    ) -> tuple[jax.Array, tuple[Report, dict[str, Any]]]:
        """Returns the loss with its groups' networks in training mode, its report, and the groups' new states."""
        groups, layouts, training = self._recipe.groups, self._layouts, {}
        params = join_all(
            layouts, variables | {name: variables[name]._replace(weights=weights[name]) for name in weights}
        )
        for index, name in enumerate(sorted(weights, key=lambda name: (groups[name].is_added, name))):
            if layouts[name].is_network and not groups[name].inference_only:
                training[name] = Training(params[name][STATE], jax.random.fold_in(step.key, 2**20 + index))
                params[name] = {**params[name], STATE: training[name]}
        loss = self._call(dataclasses.replace(step, params=params))
        states = {
            name: layouts[name].split({**weights[name], STATE: held.state}).state
            for name, held in training.items()
            if name in self.own_groups  # Batch norm's statistics see each batch once, however many losses run on it.
        }
        for name, value in loss.state.items():
            if name not in layouts or name in self._optimizers:
                raise TroupeError(
                    f"loss {self._loss_name} returned state for '{name}', which must be a group that nothing trains."
                )
            states[name] = layouts[name].split(value).state
        priorities = None if loss.priorities is None else jnp.asarray(loss.priorities, jnp.float32)
        report = Report(Metrics.of(loss.metrics), priorities, dict(loss.results))
        return jnp.asarray(loss.value, jnp.float32), (report, states)

    def _call(self, step: LossInputs[Any]) -> Loss:
        def call(step: LossInputs[Any], networks: Any) -> Loss:
            total = checked_loss(self.objective.loss, step, self._recipe.config, networks)
            for index, term in enumerate(self.objective.terms):
                # The agent's own networks run in inference mode, so that a term moves none of their statistics or keys.
                params = {
                    name: each if name in term.groups else for_inference(each) for name, each in step.params.items()
                }
                key, results = named_key(step.key, f"term {index}"), {**step.results, **total.results}
                inputs = dataclasses.replace(step, params=params, key=key, results=results)
                total += checked_loss(term.loss, inputs, self._recipe.config, networks)
            return total

        return self.objective.around(call, step, self._recipe.networks)

    def _sums(self, metrics: Metrics, name: str) -> jax.Array:
        """Returns a metric's numerator and denominator."""
        if name not in metrics.names:
            raise TroupeError(
                f"there is a limit on '{name}', or a target, but loss {self._loss_name} returns no such "
                "metric. Return it, or lift the limit."
            )
        return metrics.sums[metrics.names.index(name)]

    def _named(self, metrics: Metrics, counted: Any) -> Metrics:
        return Metrics(tuple(self._prefix + name for name in metrics.names), jnp.where(counted, metrics.sums, 0.0))


def _norms_by_layer(group: str, gradient: Any, before: Any, after: Any) -> dict[str, jax.Array]:
    """Each of Haiku's modules is a layer. A group that is no dict counts as one."""
    trees = {"gradient": gradient, "update": jax.tree.map(jnp.subtract, after, before), "weight": after}
    norms = dict[str, jax.Array]()
    for kind, tree in trees.items():
        layers = {f"{group}/{key}": each for key, each in tree.items()} if isinstance(tree, Mapping) else {group: tree}
        norms |= {f"{kind}_norm/{layer}": optax.tree.norm(arrays) for layer, arrays in layers.items()}
    return norms


def in_order_of_application(objectives: Sequence[ObjectiveStep]) -> list[ObjectiveStep]:
    """Keeps their order, but moves each that passes on gradients to just before the first that receives them."""
    order: list[ObjectiveStep] = []
    for objective in objectives:
        receivers = (place for place, each in enumerate(order) if set(each.own_groups) & set(objective.shared_groups))
        order.insert(next(receivers, len(order)), objective)
    return order


def fields_with_rows(step: LossInputs[Any]) -> dict[str, Any]:
    """Returns the fields that a minibatch takes its rows from.

    The raw batch is not among them if a `prepare` step has changed the number of rows in the batch alone.
    """
    rows = {"batch": step.batch, "weights": step.weights}
    return rows | {"raw_batch": step.raw_batch} if count_rows(step.raw_batch) == len(step.weights) else rows


def count_rows(batch: Any) -> int:
    return len(jax.tree.leaves(batch)[0])


def named_key(key: jax.Array, name: str) -> jax.Array:
    """Returns the key of an added part. It depends on the name alone, and so moves no other key."""
    return jax.random.fold_in(key, np.uint32(zlib.crc32(name.encode())))


def all_finite(tree: Any) -> jax.Array:
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)], bool).all()


def average(tree: Any, count: int, total: Callable[[jax.Array], jax.Array]) -> Any:
    """Returns the mean of the `count` values that `total` adds up. Whole numbers stay whole, and cannot overflow."""

    def mean(leaf: jax.Array) -> jax.Array:
        if not is_whole(leaf):
            return total(leaf) / count
        parts = total(jnp.stack([leaf // count, leaf % count], axis=-1))
        return (parts[..., 0] + parts[..., 1] // count).astype(leaf.dtype)

    return jax.tree.map(mean, tree)


def average_over_devices(tree: Any, axis_name: str | None) -> Any:
    """Keeps the replicas equal, although each device has seen only its share of a batch.

    Every array that is exchanged costs trips between hosts, so all travel as one vector, and whole numbers as another.
    """
    if axis_name is None:
        return tree
    leaves, averaged = jax.tree.leaves(tree), dict[int, jax.Array]()
    for dtype in (jnp.float32, jnp.int32):
        own = {place: leaf for place, leaf in enumerate(leaves) if is_whole(leaf) == (dtype == jnp.int32)}
        if own:
            vector = flatten_leaves(own, jnp, dtype)
            vector = average(vector, jax.lax.axis_size(axis_name), lambda each: sum_over_devices(each, axis_name))
            averaged |= unflatten_leaves(vector, own)
    return jax.tree.unflatten(jax.tree.structure(tree), [averaged[place] for place in range(len(leaves))])

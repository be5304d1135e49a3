"""The pure step that every agent learns by: prepare, scan over minibatches, apply objectives, update targets."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ..runtime.errors import TroupeError, suggestion
from ..runtime.xla import KEY_KIND
from .checks import check_recipe, checked_prepared, name_of
from .gradients import key_per_device
from .layout import Vectors, layouts_of, unflatten_all
from .metrics import Metrics
from .objectives import Applied, ObjectiveStep, UpdateInputs, all_finite, keep_if
from .optimizers import GroupOptimizer, rate_factor
from .recipe import Recipe


class LearnerState(NamedTuple):
    params: Vectors
    targets: Vectors
    averages: Vectors
    optimizers: dict[str, optax.OptState]
    key: jax.Array  # raw key data; each update folds in its number
    counts: jax.Array  # updates, skipped updates, and the longest run of skipped ones that is not yet over


class Batches(NamedTuple):
    """One device's input to one call. Each field but `progress` starts with [batches]."""

    items: Any
    weights: Any  # None unless replay is prioritised
    order: Any  # [batches, updates, examples]: the rows of each minibatch; None to use a batch whole
    progress: Any


class _Update(NamedTuple):
    metrics: Metrics
    priorities: Any
    within_limits: jax.Array


class SGDStep:
    def __init__(self, recipe: Recipe, axis_name: str | None) -> None:
        check_recipe(recipe)
        self._recipe, self._axis_name = recipe, axis_name
        self.layouts = layouts_of(recipe.groups)
        trained = {name for objective in recipe.objectives.values() for name in objective.groups}
        self._optimizers = {
            name: GroupOptimizer(recipe.groups[name], self.layouts[name], recipe.config) for name in sorted(trained)
        }
        self._objectives = [ObjectiveStep(name, recipe, self.layouts, self._optimizers) for name in recipe.objectives]

    def init(self, key_data: jax.Array) -> LearnerState:
        groups = self._recipe.groups
        key, *keys = jax.random.split(jax.random.wrap_key_data(key_data, impl=KEY_KIND), len(groups) + 1)
        params = {
            name: self.layouts[name].flatten(groups[name].init(key)) for name, key in zip(groups, keys, strict=True)
        }
        return LearnerState(
            params=Vectors(params),
            targets=Vectors({name: params[name] for name in groups if groups[name].target}),
            averages=Vectors({name: params[name] for name in self._optimizers if self._recipe.config.average_decay}),
            optimizers={
                name: each.init(self._weights(Vectors(params), name)) for name, each in self._optimizers.items()
            },
            key=jax.random.key_data(key),
            counts=jnp.zeros(3, jnp.int32),
        )

    def __call__(self, state: LearnerState, batches: Batches) -> tuple[LearnerState, Metrics, Any]:
        """The new state, the metrics, and priorities [batches, B]: NaN where none was made, None if never."""

        def learn_from(state: LearnerState, batch: Any) -> tuple[LearnerState, Any]:
            items, weights, order = batch
            state, items, metrics = self.prepare(state, items, batches.progress)
            if order is None:
                state, (updated, priorities, _) = self._update(state, items, weights, batches.progress)
            else:
                (state, updated), priorities = self._run_epochs(state, items, order, batches.progress), None
            return state, (Metrics.join([metrics, updated.total()]), priorities)

        state, (metrics, priorities) = jax.lax.scan(learn_from, state, batches[:3])
        if batches.weights is not None and priorities is None:
            raise TroupeError(
                "replay is prioritised, but no loss returns priorities, so it would be sampled uniformly. "
                "Return Loss(value, priorities=...) with one for each item, or add --no-prioritized."
            )
        config = self._recipe.config
        overall = {
            "parameter_norm": optax.tree.norm([self._weights(state.params, name) for name in self._optimizers]),
            "learning_rate": config.learning_rate * rate_factor(config, state.counts[0] - 1, batches.progress),
        }
        return state, Metrics.join([metrics.total(), Metrics.of(overall)]), priorities

    def prepare(self, state: LearnerState, items: Any, progress: jax.Array) -> tuple[LearnerState, Any, Metrics]:
        prepare = self._recipe.schedule.prepare
        if prepare is None:
            return state, items, Metrics.of({})
        inputs = self._inputs(state, items, None, progress, stream=len(self._objectives))
        step = inputs.for_loss(unflatten_all(self.layouts, state.params))
        prepared = checked_prepared(prepare(step, self._recipe.config, self._recipe.networks), prepare)
        if unknown := sorted(prepared.params.keys() - self.layouts.keys()):
            hint = suggestion(unknown[0], self.layouts)
            raise TroupeError(f"{name_of(prepare)} changes '{unknown[0]}', which is no group.{hint}")
        changed = {name: self.layouts[name].flatten(value) for name, value in prepared.params.items()}
        if self._axis_name:  # each device saw only its share, and the replicas must stay equal
            changed = jax.lax.pmean(changed, self._axis_name)
        sound = all_finite(changed) & self._is_finite_everywhere(items)
        params = Vectors(state.params | keep_if(sound, changed, state.params))
        return state._replace(params=params), prepared.batch, Metrics.of(prepared.metrics, counted=sound)

    def measure(self, state: LearnerState, items: Any, progress: jax.Array) -> Metrics:
        """Every objective's loss and metrics on `items`, with no update."""
        _, items, _ = self.prepare(state, items, progress)
        step = self._inputs(state, items, None, progress, stream=0)
        return Metrics.join([objective.measure(step) for objective in self._objectives])

    def check(self, state: LearnerState, items: Any) -> None:
        """Trace each loss that is not one of Troupe's, to see that it has a gradient."""
        for objective in self._objectives:
            if not name_of(objective.objective.loss).startswith("troupe."):
                objective.check(self._inputs(state, items, None, jnp.zeros(()), stream=0))

    def _weights(self, params: Vectors, group: str) -> jax.Array:
        """Without the network's state, such as batch norm's counters."""
        return params[group][: self.layouts[group].trained_size]

    def _run_epochs(
        self, state: LearnerState, items: Any, order: jax.Array, progress: jax.Array
    ) -> tuple[LearnerState, Metrics]:
        """An update on each minibatch in `order`, up to the first that is over a limit."""
        # A CPU copies a flat row whole, but an image a few numbers at a time.
        flat = jax.tree.map(jax.vmap(jnp.ravel), items)

        def update(state: LearnerState, rows: jax.Array) -> tuple[LearnerState, _Update]:
            def take(held: jax.Array, like: jax.Array) -> jax.Array:
                taken = held.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)
                return taken.reshape(len(rows), *like.shape[1:])

            minibatch = jax.tree.map(take, flat, items)
            return self._update(state, minibatch, None, progress)

        if not any(each.objective.limits for each in self._objectives):
            state, updates = jax.lax.scan(update, state, order)
            return state, updates.metrics

        def next_update(loop: tuple[LearnerState, Metrics, Any, Any]) -> tuple[LearnerState, Metrics, Any, Any]:
            state, total, index, _ = loop
            state, (metrics, _, within_limits) = update(state, order[index])
            return state, jax.tree.map(jnp.add, total, metrics), index + 1, within_limits & (index + 1 < len(order))

        no_metrics = jax.tree.map(jnp.zeros_like, jax.eval_shape(update, state, order[0])[1].metrics)
        return jax.lax.while_loop(lambda loop: loop[3], next_update, (state, no_metrics, 0, True))[:2]

    def _update(
        self, state: LearnerState, items: Any, weights: Any, progress: jax.Array
    ) -> tuple[LearnerState, _Update]:
        steps, skipped, streak = state.counts
        sound = within_limits = jnp.array(True)
        metrics, priorities = [Metrics.of({})], None
        for stream, objective in enumerate(self._objectives):
            step = self._inputs(state, items, weights, progress, stream)
            applied = self._apply_if_due(objective, step, state.optimizers, sound, within_limits)
            state = state._replace(params=applied.vectors, optimizers=applied.optimizers)
            sound, within_limits = applied.sound, applied.within_limits
            metrics.append(applied.metrics)
            if applied.priorities is not None:
                earlier = applied.priorities if priorities is None else priorities
                priorities = jnp.where(jnp.isnan(applied.priorities), earlier, applied.priorities)

        schedule, decay = self._recipe.schedule, self._recipe.config.average_decay
        targets_are_due = sound & ((steps + 1) % schedule.target_period == 0)
        # Until it has seen 1 / (1 - decay) updates, the average is a plain mean, which forgets the start.
        average_rate = jnp.maximum(1 - (decay or 0), 1 / (steps + 1 - skipped))
        # A delayed objective that is always skipped has sound updates between its turns.
        all_took_part = jnp.array([(steps + 1) % each.objective.every == 0 for each in self._objectives], bool).all()
        streak_ends = sound & all_took_part & (streak < self._recipe.config.max_skipped_updates)
        state = state._replace(
            targets=self._follow(state, targets_are_due),
            averages=_blend(state.averages, state.params, sound * average_rate),
            counts=jnp.stack([steps + 1, skipped + ~sound, jnp.where(streak_ends, 0, streak + ~sound)]),
        )
        return state, _Update(Metrics.join(metrics), priorities, within_limits)

    def _follow(self, state: LearnerState, is_due: jax.Array) -> Vectors:
        rate, period = self._recipe.schedule.target_rate, self._recipe.schedule.target_period
        if period == 1:
            return _blend(state.targets, state.params, is_due * rate)
        return _if(is_due, functools.partial(_blend, params=state.params, rate=rate), state.targets)

    def _apply_if_due(
        self, objective: ObjectiveStep, step: UpdateInputs, optimizers: Any, sound: Any, within_limits: Any
    ) -> Applied:
        if objective.objective.every == 1:
            return objective.apply(step, optimizers, sound, within_limits)

        def apply(before: Applied) -> Applied:
            inputs = dataclasses.replace(step, vectors=before.vectors)
            return objective.apply(inputs, before.optimizers, before.sound, before.within_limits)

        # The optimiser is skipped too: a zero gradient would still move Adam.
        shapes = jax.eval_shape(lambda: objective.apply(step, optimizers, sound, within_limits))
        no_metrics = Metrics(shapes.metrics.names, jnp.zeros(shapes.metrics.sums.shape))
        no_priorities = shapes.priorities and jnp.full(len(step.weights), jnp.nan)
        unchanged = Applied(step.vectors, optimizers, sound, within_limits, no_metrics, no_priorities)
        return _if((step.learner_steps + 1) % objective.objective.every == 0, apply, unchanged)

    def _inputs(self, state: LearnerState, items: Any, weights: Any, progress: Any, stream: int) -> UpdateInputs:
        steps = state.counts[0]
        number = steps.astype(jnp.uint32) * (len(self._objectives) + 1) + stream
        key = key_per_device(
            jax.random.fold_in(jax.random.wrap_key_data(state.key, impl=KEY_KIND), number), self._axis_name
        )
        weights = jnp.ones(len(jax.tree.leaves(items)[0])) if weights is None else weights
        targets = unflatten_all(self.layouts, state.targets)
        return UpdateInputs(state.params, targets, items, weights, key, steps, progress, self._axis_name)

    def _is_finite_everywhere(self, items: Any) -> jax.Array:
        finite = all_finite(dict(enumerate(jax.tree.leaves(items))))  # type: ignore[arg-type]
        return jax.lax.pmin(finite.astype(jnp.int32), self._axis_name) > 0 if self._axis_name else finite


def _if(condition: jax.Array, change: Callable[[Any], Any], value: Any) -> Any:
    """A loop of one turn or none: it works in place, where `lax.cond` would copy `value`."""
    return jax.lax.while_loop(lambda pair: pair[0], lambda pair: (~pair[0], change(pair[1])), (condition, value))[1]


def _blend(old: Vectors, params: Vectors, rate: jax.Array | float) -> Vectors:
    return Vectors({name: optax.incremental_update(params[name], old[name], rate) for name in old})

"""The pure step that every agent learns by: prepare, scan over minibatches, apply objectives, update targets."""

import dataclasses
import functools
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ..configs.agent import OffPolicyConfig
from ..runtime.errors import TroupeError, suggestion
from ..runtime.fixed_loops import Flag, change_if, keep_if, repeat
from ..runtime.seeds import KEY_KIND
from .checks import check_recipe, checked_prepared, name_of
from .gradients import key_per_device
from .layout import Variables, is_whole, join_all, layouts_of
from .metrics import Metrics
from .objectives import Applied, ObjectiveStep, UpdateInputs, all_finite, average_over_devices, in_order_of_application
from .optimizers import GroupOptimizer, rate_factor
from .recipe import Recipe


class Counts(NamedTuple):
    updates: Any
    skipped: Any
    skipped_in_a_row: Any


class LearnerState(NamedTuple):
    params: dict[str, Variables]
    targets: dict[str, Variables]
    averages: dict[str, Variables]
    optimizers: dict[str, optax.OptState]
    key: jax.Array  # raw key data; each update folds in its number
    counts: Counts

    def groups(self, names: Iterable[str], copy: str) -> dict[str, Variables]:
        """Of `params`, `targets` or `averages`. A group that has no such copy gives its parameters."""
        groups = self.params | getattr(self, copy)
        return {name: groups[name] for name in names}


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
        trained = {name for objective in recipe.objectives.values() for name in objective.groups}
        self.layouts = layouts_of(recipe.groups, trained)
        self._adaptive = [
            name for each in recipe.objectives.values() if each.target_kl is not None for name in each.groups
        ]
        self._optimizers = {
            name: GroupOptimizer(recipe.groups[name], self.layouts[name], recipe.config, name in self._adaptive)
            for name in sorted(trained)
        }
        self._objectives = [ObjectiveStep(name, recipe, self.layouts, self._optimizers) for name in recipe.objectives]
        # Each of the agent's own objectives has a stream of random keys. The last stream, None, is for `prepare`.
        self._streams = [*(name for name, each in recipe.objectives.items() if not each.is_added), None]

    def init(self, key_data: jax.Array) -> LearnerState:
        groups, root = self._recipe.groups, jax.random.wrap_key_data(key_data, impl=KEY_KIND)
        own = [name for name in groups if not groups[name].is_added]
        key, *keys = jax.random.split(root, len(own) + 1)
        params = {
            name: self.layouts[name].split(group.init(keys[own.index(name)] if name in own else _named_key(root, name)))
            for name, group in groups.items()
        }
        return LearnerState(
            params=params,
            targets={name: params[name] for name in groups if groups[name].target},
            averages={name: params[name] for name in self._optimizers if self._recipe.config.average_decay},
            optimizers={name: each.init(params[name].weights) for name, each in self._optimizers.items()},
            key=jax.random.key_data(key),
            counts=Counts(*jnp.zeros(3, jnp.int32)),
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

        state, resets = self._reset_if_due(state, batches)
        state, (metrics, priorities) = jax.lax.scan(learn_from, state, batches[:3])
        config = self._recipe.config
        if batches.weights is not None and priorities is None:
            if getattr(config, "prioritized", None) != "auto":
                raise TroupeError(
                    "replay is prioritised, but no loss returns priorities, so it would be sampled uniformly. "
                    "Return Loss(value, priorities=...) with one for each item, or add --no-prioritized."
                )
            priorities = jnp.full(batches.weights.shape, jnp.nan)  # All items keep one priority, and are drawn evenly.
        rate = config.learning_rate * (state.optimizers[self._adaptive[0]].factor if self._adaptive else 1)
        overall = {
            "parameter_norm": optax.tree.norm([each.weights for each in state.params.values()]),
            "learning_rate": rate * rate_factor(config, state.counts.updates - 1, batches.progress),
        }
        return state, Metrics.join([metrics.total(), Metrics.of(overall | resets)]), priorities

    def prepare(self, state: LearnerState, items: Any, progress: jax.Array) -> tuple[LearnerState, Any, Metrics]:
        prepare = self._recipe.schedule.prepare
        if prepare is None:
            return state, items, Metrics.of({})
        inputs = self._inputs(state, items, None, progress, None)
        step = inputs.for_loss(join_all(self.layouts, state.params))
        prepared = checked_prepared(prepare(step, self._recipe.config, self._recipe.networks), prepare)
        if unknown := sorted(prepared.params.keys() - self.layouts.keys()):
            hint = suggestion(unknown[0], self.layouts)
            raise TroupeError(f"{name_of(prepare)} changes '{unknown[0]}', which is no group.{hint}")
        changed = {name: self.layouts[name].split(value) for name, value in prepared.params.items()}
        changed = average_over_devices(changed, self._axis_name)
        sound = all_finite(changed) & self._is_finite_everywhere(items)
        params = keep_if(sound, state.params | changed, state.params)
        return state._replace(params=params), prepared.batch, Metrics.of(prepared.metrics, counted=sound)

    def measure(self, state: LearnerState, items: Any, progress: jax.Array) -> Metrics:
        """Every objective's loss and metrics on `items`, with no update."""
        _, items, _ = self.prepare(state, items, progress)
        step = self._inputs(state, items, None, progress, self._streams[0])
        return Metrics.join([objective.measure(step) for objective in self._objectives])

    def check(self, state: LearnerState, items: Any) -> None:
        """Refuses an objective that could not train its groups."""
        for objective in self._objectives:
            objective.check(self._inputs(state, items, None, jnp.zeros(()), objective.name))

    def _reset_if_due(self, state: LearnerState, batches: Batches) -> tuple[LearnerState, dict[str, Any]]:
        """Before the first call after each period (Nikishin et al., 2022), if half of another is left to learn in."""
        config = self._recipe.config
        if not isinstance(config, OffPolicyConfig) or not config.reset_every:
            return state, {}
        period, updates = config.reset_every, state.counts.updates
        per_call = len(jax.tree.leaves(batches.items)[0]) * (1 if batches.order is None else batches.order.shape[1])
        has_time = updates * (1 - batches.progress) >= batches.progress * period / 2
        is_due = (updates >= period) & (updates % period < per_call) & has_time

        def reset(old: LearnerState) -> LearnerState:
            key = jax.random.fold_in(jax.random.wrap_key_data(~old.key, impl=KEY_KIND), updates)
            new = self.init(jax.random.key_data(key))
            params, targets = (
                {name: (theirs if name in self._optimizers else ours)[name] for name in ours}  # statistics stay
                for ours, theirs in ((old.params, new.params), (old.targets, new.targets))
            )
            return old._replace(params=params, targets=targets, averages=new.averages, optimizers=new.optimizers)

        return change_if(is_due, reset, state), {"resets": is_due}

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

        def next_update(index: jax.Array, before: tuple[LearnerState, Metrics, Any], due: Flag) -> Any:
            state, (metrics, _, within_limits) = update(before[0], order[index])
            return keep_if(due, (state, jax.tree.map(jnp.add, before[1], metrics), within_limits), before)

        no_metrics = jax.tree.map(jnp.zeros_like, jax.eval_shape(update, state, order[0])[1].metrics)
        return repeat(next_update, (state, no_metrics, jnp.array(True)), len(order), lambda _, loop: loop[2])[:2]

    def _update(
        self, state: LearnerState, items: Any, weights: Any, progress: jax.Array
    ) -> tuple[LearnerState, _Update]:
        steps, skipped, streak = state.counts
        sound = within_limits = jnp.array(True)
        results: dict[str, Applied] = {}
        for objective in in_order_of_application(self._objectives):
            step = self._inputs(state, items, weights, progress, objective.name)
            received = [each.passed_on for each in results.values()]
            applied = self._apply_if_due(objective, step, state.optimizers, sound, within_limits, received)
            results[objective.name] = applied
            state = state._replace(params=applied.params, optimizers=applied.optimizers)
            sound, within_limits = applied.sound, applied.within_limits

        metrics, priorities = [Metrics.of({})], None
        for applied in (results[each.name] for each in self._objectives):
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
            counts=Counts(steps + 1, skipped + ~sound, jnp.where(streak_ends, 0, streak + ~sound)),
        )
        return state, _Update(Metrics.join(metrics), priorities, within_limits)

    def _follow(self, state: LearnerState, is_due: jax.Array) -> dict[str, Variables]:
        rate, period = self._recipe.schedule.target_rate, self._recipe.schedule.target_period
        if period == 1:
            return _blend(state.targets, state.params, is_due * rate)
        return change_if(is_due, functools.partial(_blend, params=state.params, rate=rate), state.targets)

    def _apply_if_due(
        self,
        objective: ObjectiveStep,
        step: UpdateInputs,
        optimizers: Any,
        sound: Any,
        within_limits: Any,
        received: Any,
    ) -> Applied:
        if objective.objective.every == 1:
            return objective.apply(step, optimizers, sound, within_limits, received)

        def apply(before: Applied) -> Applied:
            inputs = dataclasses.replace(step, params=before.params)
            return objective.apply(inputs, before.optimizers, before.sound, before.within_limits, received)

        # The optimiser is skipped too: a zero gradient would still move Adam.
        shapes = jax.eval_shape(lambda: objective.apply(step, optimizers, sound, within_limits, received))
        no_metrics = Metrics(shapes.metrics.names, jnp.zeros(shapes.metrics.sums.shape))
        no_priorities = shapes.priorities and jnp.full(len(step.weights), jnp.nan)
        no_gradients = jax.tree.map(jnp.zeros_like, shapes.passed_on)
        unchanged = Applied(step.params, optimizers, sound, within_limits, no_metrics, no_priorities, no_gradients)
        return change_if((step.learner_steps + 1) % objective.objective.every == 0, apply, unchanged)

    def _inputs(self, state: LearnerState, items: Any, weights: Any, progress: Any, name: str | None) -> UpdateInputs:
        """Returns the inputs of the objective `name`, or of `prepare` if that is None."""
        steps, is_own = state.counts.updates, name in self._streams
        number = steps.astype(jnp.uint32) * len(self._streams) + self._streams.index(name if is_own else None)
        key = jax.random.fold_in(jax.random.wrap_key_data(state.key, impl=KEY_KIND), number)
        key = key_per_device(key if is_own else _named_key(key, str(name)), self._axis_name)
        weights = jnp.ones(len(jax.tree.leaves(items)[0])) if weights is None else weights
        targets = join_all(self.layouts, state.targets)
        return UpdateInputs(state.params, targets, items, weights, key, steps, progress, self._axis_name)

    def _is_finite_everywhere(self, items: Any) -> jax.Array:
        finite = all_finite(items)
        return jax.lax.pmin(finite.astype(jnp.int32), self._axis_name) > 0 if self._axis_name else finite


def _named_key(key: jax.Array, name: str) -> jax.Array:
    """Returns the key of an added group or objective. It depends on the name alone, and so moves no other key."""
    return jax.random.fold_in(key, np.uint32(zlib.crc32(name.encode())))


def _blend(old: dict[str, Variables], params: dict[str, Variables], rate: Any) -> dict[str, Variables]:
    def blend(new: jax.Array, old: jax.Array) -> Any:
        return jnp.where(rate > 0, new, old) if is_whole(new) else optax.incremental_update(new, old, rate)

    return jax.tree.map(blend, {name: params[name] for name in old}, old)

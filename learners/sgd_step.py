"""The pure step that every agent learns by: prepare, scan over minibatches, apply objectives, update targets."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ..networks.precision import call_with_bfloat16_products
from ..runtime.errors import TroupeError, suggestion
from ..runtime.fixed_loops import Flag, change_if, keep_if, repeat
from ..runtime.seeds import KEY_KIND
from .checks import check_recipe
from .debugging.eager import is_eager, shapes_of
from .debugging.watching import name_inputs, watching
from .gradients import key_per_device
from .layout import Variables, is_whole, join_all, layouts_of
from .metrics import Metrics
from .objectives import (
    ObjectiveStep,
    Report,
    Update,
    all_finite,
    average_over_devices,
    count_rows,
    fields_with_rows,
    in_order_of_application,
    named_key,
)
from .optimizers import GroupOptimizer, rate_factor
from .recipe import LossInputs, Recipe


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
        """Returns these groups of `params`, `targets` or `averages`. One with no such copy gives its parameters."""
        groups = self.params | getattr(self, copy)
        return {name: groups[name] for name in names}


class Batches(NamedTuple):
    """One device's input to one call. Each field but `progress` starts with [batches]."""

    items: Any
    weights: Any  # None unless replay is prioritised
    order: Any  # [batches, updates, examples]: the rows of each minibatch; None to use a batch whole
    progress: Any


def update_inputs(state: LearnerState, items: Any, progress: Any) -> dict[str, Any]:
    """Returns all that the losses of an update depend on."""
    fields = ("params", "targets", "key", "counts")
    return {"batch": items, "progress": progress} | {name: getattr(state, name) for name in fields}


class SGDStep:
    """Learns from several batches in one call. It is a pure function of the learner's state."""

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
        self._order = in_order_of_application(self._objectives)
        self._datasets = {name: functools.cache(source.load) for name, source in recipe.datasets.items()}
        # Each of the agent's own objectives has a stream of random keys. The last stream, None, is for `prepare`.
        self._streams = [*(name for name, each in recipe.objectives.items() if not each.is_added), None]

    def init(self, key_data: jax.Array) -> LearnerState:
        groups, root = self._recipe.groups, jax.random.wrap_key_data(key_data, impl=KEY_KIND)
        own = [name for name in groups if not groups[name].is_added]
        key, *keys = jax.random.split(root, len(own) + 1)
        params = {
            name: self.layouts[name].split(group.init(keys[own.index(name)] if name in own else named_key(root, name)))
            for name, group in groups.items()
        }
        return LearnerState(
            params=params,
            targets={name: params[name] for name in groups if groups[name].target},
            averages={name: params[name] for name in self._optimizers if self._recipe.config.average_decay is not None},
            optimizers={name: each.init(params[name].weights) for name, each in self._optimizers.items()},
            key=jax.random.key_data(key),
            counts=Counts(*jnp.zeros(3, jnp.int32)),
        )

    def __call__(self, state: LearnerState, batches: Batches) -> tuple[LearnerState, Metrics, Any]:
        """Returns the new state, the metrics, and priorities [batches, B]: NaN where none was made, None if never."""
        learn, products = functools.partial(self._learn, state, batches), self._recipe.config.products
        on_cpu = jax.default_backend() == "cpu"
        if is_eager():  # Only a traced program can be rewritten for bfloat16.
            with watching():
                return learn()
        if products == "bfloat16" or (products == "auto" and on_cpu):
            return call_with_bfloat16_products(learn, on_cpu)
        return learn()

    def _learn(self, state: LearnerState, batches: Batches) -> tuple[LearnerState, Metrics, Any]:
        def learn_from(state: LearnerState, batch: Any) -> tuple[LearnerState, Any]:
            items, weights, order = batch
            name_inputs(**update_inputs(state, items, batches.progress))
            state, step, metrics = self._prepare(state, items, batches.progress, 1 if order is None else len(order))
            if order is None:
                step = step if weights is None else dataclasses.replace(step, weights=weights)
                state, updated, priorities, _ = self._update(state, step)
            else:
                (state, updated), priorities = self._run_epochs(state, step, order), None
            return state, (Metrics.join([metrics, updated.total()]), priorities)

        state, resets = self._reset_if_due(state, batches)
        state, (metrics, priorities) = jax.lax.scan(learn_from, state, batches[:3])
        if batches.weights is not None and priorities is None:
            if self._recipe.schedule.needs_priorities:
                raise TroupeError(
                    "replay is prioritised, but no loss returns priorities, so it would be sampled uniformly. "
                    "Return Loss(value, priorities=...) with one for each item, or add --no-prioritized."
                )
            priorities = jnp.full(batches.weights.shape, jnp.nan)  # All items keep one priority, and are drawn evenly.
        config = self._recipe.config
        rate = config.learning_rate * (state.optimizers[self._adaptive[0]].factor if self._adaptive else 1)
        overall = {
            "parameter_norm": optax.tree.norm([each.weights for each in state.params.values()]),
            "learning_rate": rate * rate_factor(config, state.counts.updates - 1, batches.progress),
            **self._recipe.describe_items(batches.items),
        }
        return state, Metrics.join([metrics.total(), Metrics.of(overall | resets)]), priorities

    def measure(self, state: LearnerState, items: Any, progress: jax.Array) -> Metrics:
        """Returns every objective's loss and metrics on `items`, with no update."""
        _, step, _ = self._prepare(state, items, progress)
        step = dataclasses.replace(step, key=self._key(state, self._streams[0]))
        metrics = []
        for objective in self._order:
            report = objective.measure(step)
            metrics.append(report.metrics)
            step = dataclasses.replace(step, results={**step.results, **report.results})
        return Metrics.join(metrics)

    def loss_arguments(self, state: LearnerState, items: Any, progress: Any, name: str) -> tuple[LossInputs[Any], Any]:
        """Returns the inputs and the networks with which the loss of one objective would be called on `items`."""
        state, step, _ = self._prepare(state, items, progress)
        step = dataclasses.replace(step, **self._trees(state))
        for objective in self._order:
            step = dataclasses.replace(step, key=self._key(state, objective.name))
            if objective.name == name:
                return objective.arguments(step)
            step = dataclasses.replace(step, results={**step.results, **objective.measure(step).results})
        raise TroupeError(f"this agent has no objective '{name}'.{suggestion(name, self._recipe.objectives)}")

    def check_losses(self, state: LearnerState, items: Any) -> int:
        """Refuses an objective that could not train its groups. Returns the number of rows that `prepare` makes."""
        _, step, _ = self._prepare(state, items, jnp.zeros(()))
        rows, minibatches = len(step.weights), self._recipe.schedule.minibatches
        if rows % minibatches:
            devices = self._count_devices()
            among = f"{minibatches} minibatches" + (f" on {devices} devices" if devices > 1 else "")
            raise TroupeError(f"a batch of {rows * devices} does not divide among {among}.")
        minibatch = jax.tree.map(lambda leaf: leaf[: rows // minibatches], fields_with_rows(step))
        step = dataclasses.replace(step, **minibatch)
        for place, objective in enumerate(self._order):
            objective.check(step, state.params)
            if any(later.is_users for later in self._order[place + 1 :]):
                step = dataclasses.replace(step, results={**step.results, **objective.measure(step).results})
        return rows

    def _prepare(
        self, state: LearnerState, items: Any, progress: jax.Array, updates: int = 1
    ) -> tuple[LearnerState, LossInputs[Any], Metrics]:
        """Runs the `prepare` steps on one batch, and returns the inputs for its updates."""
        recipe, key = self._recipe, self._key(state, None)
        step = LossInputs(
            **self._trees(state),
            batch=items,
            weights=jnp.ones(count_rows(items)),
            key=key,
            progress=progress,
            axis_name=self._axis_name,
            raw_batch=items,
            batches={name: self._draw(name, named_key(key, name), updates) for name in recipe.datasets},
        )
        if not recipe.schedule.prepare:
            return state, step, Metrics.of({})
        prepared = recipe.schedule.prepare(step, recipe.config, recipe.networks)
        changed = {name: self.layouts[name].split(value) for name, value in prepared.params.items()}
        own = (changed, (~all_finite(items)).astype(jnp.float32), Metrics.of(prepared.metrics))
        changed, share_with_faults, metrics = average_over_devices(own, self._axis_name)
        sound = all_finite(changed) & (share_with_faults == 0)
        state = state._replace(params=keep_if(sound, state.params | changed, state.params))
        batch, weights = prepared.batch, jnp.ones(count_rows(prepared.batch))
        step = dataclasses.replace(
            step, batch=batch, weights=weights, raw_batch=prepared.raw_batch, batches=prepared.batches
        )
        return state, step, Metrics(metrics.names, jnp.where(sound, metrics.sums, 0.0))

    def _draw(self, name: str, key: jax.Array, updates: int) -> Any:
        """Draws this device's rows of a dataset, for all updates of one batch."""
        items, size = self._datasets[name](), self._recipe.datasets[name].batch_size
        if size % self._count_devices() or not count_rows(items):
            raise TroupeError(
                f"the dataset '{name}' needs some items, and a batch_size that divides among the devices."
            )
        rows = jax.random.randint(key, (updates * size // self._count_devices(),), 0, count_rows(items))
        return jax.tree.map(lambda leaf: jnp.asarray(leaf)[rows], items)

    def _reset_if_due(self, state: LearnerState, batches: Batches) -> tuple[LearnerState, dict[str, Any]]:
        """Initialises the networks again after each reset period, unless less than half a period of the run is left."""
        period, updates = self._recipe.schedule.reset_period, state.counts.updates
        if not period:
            return state, {}
        per_call = count_rows(batches.items) * (1 if batches.order is None else batches.order.shape[1])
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

    def _run_epochs(self, state: LearnerState, step: LossInputs[Any], order: jax.Array) -> tuple[LearnerState, Metrics]:
        """Makes an update on each minibatch in `order`, up to the first that is over a limit."""
        whole = fields_with_rows(step)
        flat = jax.tree.map(jax.vmap(jnp.ravel), whole)  # A CPU copies a flat row whole, but an image in small pieces.
        minibatches = (
            order,
            jax.tree.map(lambda leaf: leaf.reshape(len(order), -1, *leaf.shape[1:]), dict(step.batches)),
        )

        def update(state: LearnerState, minibatch: Any) -> tuple[LearnerState, tuple[Metrics, jax.Array]]:
            rows, batches = minibatch

            def take(held: jax.Array, like: jax.Array) -> jax.Array:
                taken = held.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)
                return taken.reshape(len(rows), *like.shape[1:])

            fields = jax.tree.map(take, flat, whole) | {"weights": jnp.ones(len(rows)), "batches": batches}
            state, metrics, _, within_limits = self._update(state, dataclasses.replace(step, **fields))
            return state, (metrics, within_limits)

        if not any(each.objective.limits for each in self._objectives):
            state, outputs = jax.lax.scan(update, state, minibatches)
            return state, outputs[0]

        def update_at(state: LearnerState, index: Any) -> tuple[LearnerState, tuple[Metrics, jax.Array]]:
            return update(state, jax.tree.map(lambda leaf: leaf[index], minibatches))

        def next_update(index: jax.Array, before: tuple[LearnerState, Metrics, Any], due: Flag) -> Any:
            state, (metrics, within_limits) = update_at(before[0], index)
            return keep_if(due, (state, jax.tree.map(jnp.add, before[1], metrics), within_limits), before)

        no_metrics = jax.tree.map(jnp.zeros_like, shapes_of(lambda: update_at(state, 0))[1][0])
        return repeat(next_update, (state, no_metrics, jnp.array(True)), len(order), lambda _, loop: loop[2])[:2]

    def _update(self, state: LearnerState, step: LossInputs[Any]) -> tuple[LearnerState, Metrics, Any, jax.Array]:
        """Applies the objectives. Returns the state, metrics and priorities, and whether all stayed within limits."""
        step = dataclasses.replace(step, **self._trees(state))
        shared = {name: state.params[name].weights for each in self._objectives for name in each.shared_groups}
        gradients = {name: jnp.zeros(optax.tree.size(weights)) for name, weights in shared.items()}
        update = Update(state.params, state.optimizers, gradients, jnp.array(True), jnp.array(True))
        reports: dict[str, Report] = {}
        for objective in self._order:
            results = {name: value for report in reports.values() for name, value in report.results.items()}
            inputs = dataclasses.replace(step, key=self._key(state, objective.name), results=results)
            update, reports[objective.name] = objective.apply_if_due(inputs, update)

        metrics, priorities = [Metrics.of({})], None
        for report in (reports[name] for name in self._recipe.objectives):
            metrics.append(report.metrics)
            if (new := report.priorities) is not None:
                priorities = new if priorities is None else jnp.where(jnp.isnan(new), priorities, new)
        state = self._finish_update(state._replace(params=update.params, optimizers=update.optimizers), update.sound)
        return state, Metrics.join(metrics), priorities, update.within_limits

    def _finish_update(self, state: LearnerState, sound: jax.Array) -> LearnerState:
        """Moves the targets and the averages, and counts the update."""
        (steps, skipped, streak), schedule, config = state.counts, self._recipe.schedule, self._recipe.config
        is_due = sound & ((steps + 1) % schedule.target_period == 0)
        if schedule.target_period == 1:
            targets = _blend(state.targets, state.params, is_due * schedule.target_rate)
        else:
            targets = change_if(is_due, lambda old: _blend(old, state.params, schedule.target_rate), state.targets)
        # Until it has seen 1 / (1 - decay) updates, the average is a plain mean, which forgets the start.
        decay = 0 if config.average_decay is None else config.average_decay
        averages = _blend(state.averages, state.params, sound * jnp.maximum(1 - decay, 1 / (steps + 1 - skipped)))
        # A delayed objective that is always skipped has sound updates between its turns.
        all_took_part = jnp.array([(steps + 1) % each.objective.every == 0 for each in self._objectives], bool).all()
        streak_ends = sound & all_took_part & (streak < config.max_skipped_updates)
        counts = Counts(steps + 1, skipped + ~sound, jnp.where(streak_ends, 0, streak + ~sound))
        return state._replace(targets=targets, averages=averages, counts=counts)

    def _trees(self, state: LearnerState) -> dict[str, Any]:
        """Returns the fields of `LossInputs` that come from the learner's state."""
        params, targets = (join_all(self.layouts, groups) for groups in (state.params, state.targets))
        return {"params": params, "targets": targets, "learner_steps": state.counts.updates}

    def _key(self, state: LearnerState, name: str | None) -> jax.Array:
        """Returns this update's key for the objective `name`, or for `prepare` if that is None."""
        is_own = name in self._streams
        stream = self._streams.index(name if is_own else None)
        number = state.counts.updates.astype(jnp.uint32) * len(self._streams) + stream
        key = jax.random.fold_in(jax.random.wrap_key_data(state.key, impl=KEY_KIND), number)
        return key_per_device(key if is_own else named_key(key, str(name)), self._axis_name)

    def _count_devices(self) -> int:
        return jax.lax.axis_size(self._axis_name) if self._axis_name else 1


def _blend(old: dict[str, Variables], params: dict[str, Variables], rate: Any) -> dict[str, Variables]:
    def blend(new: jax.Array, old: jax.Array) -> Any:
        return jnp.where(rate > 0, new, old) if is_whole(new) else optax.incremental_update(new, old, rate)

    return jax.tree.map(blend, {name: params[name] for name in old}, old)

"""One round of a run, in which it acts and then learns, is a pure function of fixed shape.

It is written for one run on one device. `vmap` adds the other runs of its batch, and `pmap` the devices.
What is not due changes nothing, and after a fault nothing is due.
"""

import dataclasses
import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ....actors.scanned import Acting, ScannedActor, StepCount, Streams
from ....agents.addons.extra_experience import HINDSIGHT
from ....agents.building.plan import Plan
from ....agents.building.policies import compile_policy
from ....agents.building.users_losses import with_users_losses
from ....configs.hyperparameters import with_arrays
from ....environments.episodes.tally import Tally
from ....environments.pure.batch import PureBatch, counted_key
from ....learners.debugging.eager import is_eager
from ....learners.layout import join_all
from ....learners.metrics import Metrics
from ....learners.sgd_step import Batches, LearnerState, SGDStep
from ....learners.shuffle import random_orders
from ....replay.device.hindsight import note_step, relabelled
from ....replay.device.store import Contents, Sampler, Store, Stores, StoreShape
from ....replay.hindsight import audit
from ....replay.items import Trajectory
from ....replay.table_specs import MAIN, TableSpec
from ....runtime.fixed_loops import Flag, keep_if, repeat
from .schedule import RoundSchedule, RoundShape


class RunStreams(NamedTuple):
    """Holds the random streams of a run. They are data, so one program serves every seed."""

    start: Any
    environment: Any
    policy: Any
    replay: Any
    order: Any

    @classmethod
    def of(cls, seed: Sequence[int], devices: int) -> "RunStreams":
        numbers = np.random.SeedSequence(list(seed)).generate_state(len(cls._fields) * devices)
        return cls(*numbers.reshape(devices, -1).T)

    @property
    def acting(self) -> Streams:
        return Streams(self.start, self.policy, self.environment)


class RunState(NamedTuple):
    learner: LearnerState
    streams: RunStreams
    acting: Any  # `Acting`, or None on a dataset
    stores: dict[str, Contents]


class Seen(NamedTuple):
    """Holds sums for each environment, so that the host reads a few numbers however many episodes there were."""

    episodes: Any
    tally: Tally  # of those that ended
    unexplained: Any  # rewards that differ from `compute_reward`'s
    example: Any  # of such a reward, and of what was computed for it


class RoundsDone(NamedTuple):
    """Holds what the rounds of one call did."""

    steps: Any
    calls: Any
    has_fault: Any  # an environment's, on any device
    seen: Any
    metrics: Metrics


Carry = tuple[RunState, RoundsDone]


class Round:
    def __init__(
        self,
        plan: Plan,
        shape: RoundShape,
        stores: Mapping[str, StoreShape],
        hyperparameters: Mapping[str, jax.Array] | None = None,
        runs_axis: str | None = None,
    ) -> None:
        self._plan, self._shape, self._runs_axis = plan, shape, runs_axis
        agent, sgd_step, devices = plan.agent, plan.step.sgd_step, plan.step.devices
        if hyperparameters:  # the factory runs again, since an agent's optimisers and tables hold hyperparameters too
            agent = plan.agent_for(with_arrays(plan.config, hyperparameters))
            sgd_step = SGDStep(with_users_losses(agent), devices.axis_name)
        self._device_axis = devices.axis_name
        specs = {name: TableSpec(agent.table.items, side.sampling) for name, side in agent.side_tables.items()}
        specs[MAIN], blank = agent.table, plan.tables.blank
        self._stores = {name: Store(each, specs[name], blank, devices.axis_name) for name, each in stores.items()}
        derived = {HINDSIGHT: self._relabelled} if plan.run.hindsight else {}
        self._sampler = Sampler(self._stores, plan.batch_rows, agent.schedule.batches_per_call, derived)
        self._sgd_step = jax.jit(sgd_step.__call__)  # so that asking for its metrics traces it only once
        if env := plan.traced_environment:
            ranks = np.arange(shape.width, dtype=np.float32) / max(shape.width - 1, 1)
            self._ranks = ranks.reshape(devices.count, -1)
            on_host = dataclasses.replace(agent.policy, initial_state=plan.agent.policy.initial_state)
            acting = dataclasses.replace(agent, policy=on_host)
            policy = compile_policy(acting, plan.spec, "exploring", self._ranks[0], [0], debug=plan.debug)
            self.actor = ScannedActor(PureBatch(env, len(self._ranks[0])), policy, runs_axis)

    def play(self, state: RunState, schedule: RoundSchedule) -> Carry:
        """Plays the rounds of a schedule."""

        def one_round(index: jax.Array, carry: Carry, due: Flag) -> Carry:
            if state.acting:
                carry = self._act(carry, schedule.steps[index] * due, schedule.total_steps)
            return repeat(
                lambda call, carry, due: self._learn(carry, schedule.progress[index, call], due),
                carry,
                self._shape.calls,
                lambda call, carry: (call < schedule.calls[index]) & self._is_sound(carry),
                self._runs_axis,
            )

        return repeat(
            one_round,
            (state, self._nothing_done(state)),
            self._shape.rounds,
            lambda index, carry: (index < schedule.rounds) & self._is_sound(carry),
            self._runs_axis,
        )

    def _act(self, carry: Carry, steps: jax.Array, total_steps: jax.Array) -> Carry:
        """Steps the environments. Only the steps before a fault reach replay."""
        (state, done), policy, axis = carry, self._plan.agent.policy, self._device_axis

        def clock(_: jax.Array, count: StepCount) -> tuple[jax.Array, jax.Array]:
            env_steps = count.as_float() * self._shape.width
            return env_steps, jnp.minimum(env_steps / total_steps, 1.0)

        groups = state.learner.groups(policy.groups, "targets" if policy.uses_targets else "params")
        acting, (contents, seen) = self.actor.play(
            join_all(self._plan.step.layouts, groups),
            state.streams.acting,
            (state.acting, (state.stores[MAIN], done.seen)),
            most=self._shape.steps,
            is_due=lambda index, _: index < steps,
            keep=self._keep,
            clock=clock,
            version=state.learner.counts.updates,
            rank=jnp.asarray(self._ranks)[jax.lax.axis_index(axis)] if axis else None,
        )
        before_a_fault = self._steps_before_a_fault(state.acting, acting)
        steps = jnp.minimum(steps, before_a_fault)
        stores = state.stores | {MAIN: self._stores[MAIN].commit(contents, steps, self._shape.steps)}
        done = done._replace(steps=done.steps + steps, has_fault=before_a_fault < self._shape.steps, seen=seen)
        return state._replace(acting=acting, stores=stores), done

    def _keep(
        self, index: jax.Array, kept: tuple[Contents, Seen], step: Trajectory, tally: Tally, due: Flag
    ) -> tuple[Contents, Seen]:
        (contents, seen), ring, ended = kept, self._stores[MAIN].ring, step.last & due
        totals = jax.tree.map(lambda total, new: total + jnp.where(ended, new.T, 0).T, seen.tally, tally)
        seen = seen._replace(episodes=seen.episodes + ended, tally=totals)
        if contents.episodes:
            found = audit(step, self._plan.goals())
            contents = contents._replace(episodes=note_step(ring, contents.steps, contents.episodes, index, found, due))
            is_wrong = found.is_unexplained & due
            example = keep_if(is_wrong, (step.reward, found.computed), seen.example)
            seen = seen._replace(unexplained=seen.unexplained + is_wrong, example=example)
        return contents._replace(steps=ring.write(contents.steps, index, step, due)), seen

    def last_batches(self, state: RunState, progress: jax.Array) -> Batches:
        """Draws the batches of the learner's latest call again. A fault has left the stores as they were then."""
        step, main = self._plan.step, state.stores[MAIN]
        if self._plan.agent.table.sampling.pace.consumes:
            main = main._replace(size=main.size + self._plan.batch_rows[MAIN] * step.schedule.batches_per_call)
        updates = jnp.maximum(state.learner.counts.updates - step.updates_per_call, 0)
        return self._draw(state._replace(stores=state.stores | {MAIN: main}), updates, progress, True)[0]

    def _draw(self, state: RunState, updates: jax.Array, progress: jax.Array, due: Flag) -> tuple[Batches, Any, Stores]:
        """Returns the batches of one call, with their slots and the stores that they leave."""
        step, schedule, order = self._plan.step, self._plan.step.schedule, None
        drawn, stores = self._sampler.draw(state.stores, state.streams.replay, updates, progress, due)
        if schedule.shuffles:
            key = counted_key(state.streams.order, updates)
            order = random_orders(key, schedule.batches_per_call * schedule.epochs, step.examples)
            order = order.reshape(schedule.batches_per_call, step.updates_per_batch, -1)
        return Batches(drawn.items, drawn.weights, order, progress), drawn.slots, stores

    def _learn(self, carry: Carry, progress: jax.Array, due: Flag) -> Carry:
        state, done = carry
        batches, slots, stores = self._draw(state, state.learner.counts.updates, progress, due)
        learner, metrics, priorities = self._sgd_step(state.learner, batches)
        if self._sampler.is_prioritized:
            stores = self._sampler.update_priorities(stores, slots, priorities, due)
        if done.metrics:  # None while their names are being found
            metrics = keep_if(due, jax.tree.map(operator.add, done.metrics, metrics), done.metrics)
        state = state._replace(learner=keep_if(due, learner, state.learner), stores=stores)
        return state, done._replace(calls=done.calls + due, metrics=metrics)

    def _relabelled(self, contents: Contents, key: jax.Array, count: int) -> Any:
        """Draws hindsight items uniformly, since a priority belongs to a step with its goal, which is new each time."""
        store, (for_ages, for_goals) = self._stores[MAIN], jax.random.split(key)
        ages, goals = store.any_ages(contents, for_ages, count), self._plan.goals()
        items = relabelled(store.ring, contents.steps, contents.episodes, ages, for_goals, goals)
        return store.items_at(contents, ages, items)

    def _steps_before_a_fault(self, before: Acting, after: Acting) -> jax.Array:
        """Returns all the steps of a round if there was no fault."""
        taken = after.environments.steps - before.environments.steps
        least = jnp.where(after.environments.fault > 0, jnp.maximum(taken - 1, 0), self._shape.steps).min()
        return jax.lax.pmin(least, self._device_axis) if self._device_axis else least

    def _is_sound(self, carry: Carry) -> jax.Array:
        state, done = carry
        return ~done.has_fault & (state.learner.counts.skipped_in_a_row < self._plan.config.max_skipped_updates)

    def _nothing_done(self, state: RunState) -> RoundsDone:
        zero, has_fault, seen = jnp.int32(0), jnp.array(False), None
        if state.acting:
            has_fault = self._steps_before_a_fault(state.acting, state.acting) < self._shape.steps
            tally = jax.tree.map(jnp.zeros_like, state.acting.environments.tally)
            counts, rewards = jnp.zeros_like(tally.length), jnp.zeros(len(tally.length), jnp.float32)
            seen = Seen(counts, tally, counts, (rewards, rewards))
        done = RoundsDone(zero, zero, has_fault, seen, None)  # type: ignore[arg-type]
        if is_eager():  # A loop in Python can do without the metrics' names.
            return done
        _, learned = jax.eval_shape(functools.partial(self._learn, due=True), (state, done), jnp.float32(0))
        return done._replace(metrics=jax.tree.map(jnp.zeros_like, learned.metrics))

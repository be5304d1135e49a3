"""The rounds of a plan as one pure function, on one device's share of the environments and of replay.

Whatever differs between seeds is in `RunState`, so one compiled program serves them all, and `vmap` can map over
states while they share a plan.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ....actors.pure_rollouts import Playing, take_step
from ....agents.blueprint import Blueprint
from ....environments.pure.batch import STEPS_IN_A_LAP, BatchState, BatchStep, PureBatch, counted_key, stream_in_lap
from ....environments.pure.traced import TracedEnvironment
from ....learners.layout import Trees, Vectors
from ....learners.metrics import Metrics
from ....learners.sgd_step import Batches, LearnerState
from ....learners.shuffle import random_orders
from ....replay.device.ring import Contents, Cursor, Ring
from ....replay.device.window import Window
from ....replay.items import Trajectory
from .episodes import Sums, add_step, no_episodes
from .plan import Plan, Position


class Streams(NamedTuple):
    """A key is one of these numbers joined to a count, which costs no hashing."""

    start: Any
    environment: Any
    policy: Any
    replay: Any
    order: Any

    @classmethod
    def of(cls, seed: Sequence[int], devices: int) -> "Streams":
        numbers = np.random.SeedSequence(list(seed)).generate_state(len(cls._fields) * devices)
        return cls(*numbers.reshape(devices, -1).T)


class Acting(NamedTuple):
    streams: Streams
    playing: Playing
    window: Trajectory
    unfinished_info: Sums


class RunState(NamedTuple):
    learner: LearnerState
    acting: Acting
    replay: Contents


class Outcome(NamedTuple):
    """What a call did. It stops early at a fault in an environment, or once too many updates were skipped."""

    rounds: Any
    steps: Any
    calls: Any
    episodes: Sums
    metrics: Metrics


class _Carry(NamedTuple):
    state: RunState
    position: Position
    outcome: Outcome
    has_fault: jax.Array


class Program:
    """Under `vmap`, name the axis in `seed_axis`: all seeds then stop together, and no loop has to copy replay."""

    def __init__(self, blueprint: Blueprint, env: TracedEnvironment, seed_axis: str | None = None) -> None:
        self._blueprint, self._step = blueprint, blueprint.step
        devices, self.width = self._step.devices, blueprint.config.num_envs
        self._share = share = self.width // devices.count
        self._axes = tuple(name for name in (devices.axis_name, seed_axis) if name)
        self.environments = PureBatch(env, share)
        self.window = Window(blueprint.agent.table.items)
        batches, per_batch = self._step.schedule.batches_per_call, self._step.items_per_batch // devices.count
        self.ring = Ring(blueprint.agent.table.sampling, share, batches, per_batch, devices.count, devices.axis_name)
        self._ranks = (np.arange(self.width, dtype=np.float32) / max(self.width - 1, 1)).reshape(devices.count, share)
        self._policy = blueprint.policy(self._ranks[0], [0], evaluating=False)
        self._learn = jax.jit(self._learn_once)  # so that asking for its metrics' names does not trace it again

    def start_environments(self, streams: Streams) -> BatchState:
        return self.environments.reset(counted_key(streams.start, 0))

    def blank_acting(self, streams: Streams, environments: Any) -> Acting:
        """On the host: the rest of a run's start, for all devices."""
        rest = (
            self._policy.initial_state,
            np.ones(self._share, bool),
            self.window.empty(self._blueprint.blank_step, self._share),
            dict.fromkeys(self.environments.env.info_keys, np.zeros(self._share, np.float32)),
        )
        count = self._step.devices.count
        policy_state, first, window, info = jax.tree.map(lambda leaf: np.stack([leaf] * count), rest)
        return Acting(streams, Playing(environments, policy_state, first), window, info)

    def __call__(self, state: RunState, plan: Plan) -> tuple[RunState, Outcome]:
        def goes_on(carry: _Carry) -> jax.Array:
            streak = self._anywhere(carry.state.learner.counts[2] >= self._blueprint.config.max_skipped_updates)
            return (carry.outcome.rounds < plan.rounds) & ~carry.has_fault & ~streak

        def one_round(carry: _Carry) -> _Carry:
            index = carry.outcome.rounds
            carry = self._act(carry, plan.steps[index], plan.total_steps)
            calls = jnp.where(carry.has_fault, 0, plan.calls[index])
            carry = jax.lax.fori_loop(0, calls, lambda _, carry: self._call(carry, plan.progress[index]), carry)
            return carry._replace(outcome=carry.outcome._replace(rounds=index + 1))

        streams, zero = state.acting.streams, jnp.int32(0)
        *_, metrics = self._learn.eval_shape(state.learner, state.replay, plan.start.cursor, streams, plan.progress[0])
        episodes = no_episodes(self.environments.env, self._share)
        outcome = Outcome(zero, zero, zero, episodes, jax.tree.map(jnp.zeros_like, metrics))
        end = jax.lax.while_loop(goes_on, one_round, _Carry(state, plan.start, outcome, jnp.array(False)))
        return end.state, end.outcome

    def _act(self, carry: _Carry, steps: jax.Array, total_steps: jax.Array) -> _Carry:
        """Take these steps, and insert the items that they complete. Nothing is inserted after a fault."""
        learner, until = carry.state.learner, carry.outcome.steps + steps
        params, length = self._acting_params(learner), self.window.spec.length

        def up_to_an_item(carry: _Carry) -> _Carry:
            def take(ahead: Any, pair: tuple[Acting, Sums]) -> tuple[Acting, Sums]:
                (acting, episodes), number = pair, step + jnp.asarray(ahead).astype(jnp.uint32)
                playing, taken, result = self._take_step(acting, params, learner.counts[0], lap, number, total_steps)
                episodes, info = add_step(episodes, acting.unfinished_info, result)
                window = self.window.append(acting.window, filled + ahead, taken)
                return Acting(acting.streams, playing, window, info), episodes

            (lap, step, filled, cursor), outcome = carry.position, carry.outcome
            pair = (carry.state.acting, outcome.episodes)
            if length == 1:
                count, (acting, episodes) = jnp.int32(1), take(0, pair)
            else:
                count = jnp.minimum(until - outcome.steps, length - filled)
                acting, episodes = jax.lax.fori_loop(0, count, take, pair)
            has_fault = self._anywhere(acting.playing.environments.fault.any())
            count = jnp.where(has_fault, 0, count)
            window, filled, (replay, cursor) = self.window.hand_over(
                acting.window, filled + count, self.ring.insert, (carry.state.replay, cursor)
            )
            return _Carry(
                RunState(carry.state.learner, acting._replace(window=window), replay),
                Position(lap, step + count.astype(jnp.uint32), filled, cursor),
                outcome._replace(steps=outcome.steps + count, episodes=episodes),
                has_fault,
            )

        return jax.lax.while_loop(lambda carry: (carry.outcome.steps < until) & ~carry.has_fault, up_to_an_item, carry)

    def _take_step(
        self, acting: Acting, params: Trees, version: jax.Array, lap: jax.Array, step: jax.Array, total_steps: jax.Array
    ) -> tuple[Playing, Trajectory, BatchStep]:
        streams, now, axis = acting.streams, acting.playing, self._step.devices.axis_name
        env_steps = (lap.astype(jnp.float32) * float(STEPS_IN_A_LAP) + step.astype(jnp.float32)) * self.width
        decision = self._policy.decide(
            params,
            now.environments.observation,
            now.policy_state,
            key_data=jnp.stack([stream_in_lap(streams.policy, lap), step]),
            clock=(env_steps, jnp.minimum(env_steps / total_steps, 1.0)),
            rank=jnp.asarray(self._ranks)[jax.lax.axis_index(axis)] if axis else None,
        )
        key = counted_key(stream_in_lap(streams.environment, lap), step)
        return take_step(self.environments, self._policy, key, now, decision, version)

    def _call(self, carry: _Carry, progress: jax.Array) -> _Carry:
        (learner, acting, replay), position, outcome, has_fault = carry
        learner, replay, cursor, metrics = self._learn(learner, replay, position.cursor, acting.streams, progress)
        outcome = outcome._replace(calls=outcome.calls + 1, metrics=jax.tree.map(jnp.add, outcome.metrics, metrics))
        return _Carry(RunState(learner, acting, replay), position._replace(cursor=cursor), outcome, has_fault)

    def _learn_once(
        self, learner: LearnerState, replay: Contents, cursor: Cursor, streams: Streams, progress: jax.Array
    ) -> tuple[LearnerState, Contents, Cursor, Metrics]:
        step, schedule, updates, order = self._step, self._step.schedule, learner.counts[0], None
        drawn, cursor = self.ring.draw(replay, cursor, counted_key(streams.replay, updates), progress)
        if schedule.shuffles:
            order = random_orders(
                counted_key(streams.order, updates), schedule.batches_per_call * schedule.epochs, step.examples
            )
            order = order.reshape(schedule.batches_per_call, step.updates_per_batch, -1)
        learner, metrics, priorities = step.sgd_step(learner, Batches(drawn.items, drawn.weights, order, progress))
        if self.ring.is_prioritized and priorities is not None:
            replay = self.ring.update_priorities(replay, drawn.slots, priorities)
        return learner, replay, cursor, metrics

    def _acting_params(self, learner: LearnerState) -> Trees:
        policy = self._blueprint.agent.policy
        vectors = learner.params | (learner.targets if policy.uses_targets else {})
        return self._blueprint.unflatten(Vectors({name: vectors[name] for name in policy.groups}))

    def _anywhere(self, flag: jax.Array) -> jax.Array:
        return jax.lax.pmax(flag.astype(jnp.int32), self._axes) > 0 if self._axes else flag

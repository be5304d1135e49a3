"""Acting on environments written in JAX: many steps in one compiled call."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..environments.batched import Finished
from ..environments.calls import Call
from ..environments.info import EpisodeTally
from ..environments.pure.batch import STEPS_IN_A_LAP, BatchState, BatchStep, PureBatch, counted_key, stream_in_lap
from ..environments.pure.traced import TracedEnvironment
from ..replay.items import Trajectory, with_info
from .compiled_policy import CompiledPolicy


class Playing(NamedTuple):
    """What one step leaves for the next."""

    environments: BatchState
    policy_state: Any
    first: Any


def take_step(
    batch: PureBatch, policy: CompiledPolicy, key: jax.Array, now: Playing, decision: Any, version: Any
) -> tuple[Playing, Trajectory, BatchStep]:
    """Carry out the policy's decision on `now`, and give the step as adders take it. It can be traced."""
    action, extras, policy_state = decision
    environments, result = batch.step(key, now.environments, action)
    extras = with_info(extras, {name: result.info[name] for name in batch.env.info_keys})
    step = Trajectory(
        now.environments.observation,
        action,
        result.reward,
        result.discount,
        now.first,
        result.last,
        result.observation,
        extras,
        now.policy_state,
        jnp.full(batch.count, version, jnp.int32),
    )
    policy_state = jax.tree.map(
        lambda start, state: jnp.where(result.last.reshape(-1, *[1] * (state.ndim - 1)), start, state),
        policy.initial_state,
        policy_state,
    )
    return Playing(environments, policy_state, result.last), step, result


class PureRollouts:
    """The environments of a distributed actor. Its first rollout is its longest, and sizes the one program."""

    def __init__(self, env: TracedEnvironment, count: int, seed: Sequence[int]) -> None:
        self._batch, self.count = PureBatch(env, count), count
        start, self._environment_stream, self._policy_stream = np.random.SeedSequence(list(seed)).generate_state(3)
        self._start = jax.jit(lambda stream: self._batch.reset(counted_key(stream, 0)))(start)
        self._batch.check(self._start)
        self._playing: Playing | None = None
        self._taken = self._longest = 0
        self._tally = EpisodeTally(env.info_keys, count)
        self._finished: list[Finished] = []
        self._compiled = jax.jit(self._roll_out, static_argnums=(0, 1))

    def play(self, policy: CompiledPolicy, version: int, steps: int, run_steps: int, total_steps: int) -> Trajectory:
        """The next steps [T, count]. All actors have taken `run_steps` of the run's `total_steps` before."""
        self._longest = max(self._longest, steps)
        playing = self._playing or jax.device_put(Playing(self._start, policy.initial_state, np.ones(self.count, bool)))
        lap, taken = divmod(self._taken, STEPS_IN_A_LAP)
        counts = np.array([self._environment_stream, self._policy_stream, lap, taken, steps], np.uint32)
        clock = np.array([run_steps, total_steps], np.float32)
        self._playing, played = self._compiled(
            policy, self._longest, policy.params, np.int32(version), playing, counts, clock
        )
        self._batch.check(self._playing.environments)
        self._taken += steps
        trajectory, returns, lengths, info = jax.tree.map(lambda leaf: np.asarray(leaf)[:steps], played)
        for time in range(steps):
            self._tally.add(info[time])
            ended = np.flatnonzero(trajectory.last[time]).tolist()
            self._finished += [
                Finished(row, float(returns[time, row]), int(lengths[time, row]), self._tally.of(row)) for row in ended
            ]
            self._tally.clear(ended)
        return trajectory

    def take_finished(self) -> list[Finished]:
        """The episodes that have ended since the last call."""
        finished, self._finished = self._finished, []
        return finished

    def call(self, call: Call) -> None:
        raise call.refusal("an environment in JAX is compiled, and would not notice")

    def close(self) -> None:
        """It holds nothing but arrays."""

    def _roll_out(
        self,
        policy: CompiledPolicy,
        longest: int,
        params: Any,
        version: jax.Array,
        playing: Playing,
        counts: jax.Array,
        clock: jax.Array,
    ) -> tuple[Playing, Any]:
        lap, taken, steps = counts[2:]
        environment_stream, policy_stream = stream_in_lap(counts[:2], lap)

        @jax.jit  # so that asking for its shapes does not trace it again
        def one_step(time: jax.Array, now: Playing) -> tuple[Playing, Any]:
            number, run_steps = taken + time, clock[0] + time.astype(jnp.float32) * self.count
            decision = policy.decide(
                params,
                now.environments.observation,
                now.policy_state,
                jnp.stack([policy_stream, number]),
                (run_steps, jnp.minimum(run_steps / clock[1], 1.0)),
            )
            key = counted_key(environment_stream, number)
            now, step, result = take_step(self._batch, policy, key, now, decision, version)
            info = jax.vmap(self._batch.env.info_row, axis_size=self.count)(result.info)
            return now, (step, result.episode_return, result.episode_length, info)

        def step_and_keep(time: jax.Array, carry: tuple[Playing, Any]) -> tuple[Playing, Any]:
            now, played = one_step(time, carry[0])
            return now, jax.tree.map(lambda rows, row: rows.at[time].set(row), carry[1], played)

        start = jnp.zeros_like(steps)
        shapes = one_step.eval_shape(start, playing)[1]
        empty = jax.tree.map(lambda row: jnp.zeros((longest, *row.shape), row.dtype), shapes)
        return jax.lax.fori_loop(start, steps, step_and_keep, (playing, empty))

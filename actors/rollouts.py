"""Opens the environments of an actor in another process, which only gathers steps and never saves its episodes."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..configs.run import RunConfig
from ..environments.episodes.tally import EpisodeLog, Tally
from ..environments.host.batched import BatchedEnvironment
from ..environments.host.calls import Call
from ..environments.opening import open_environment
from ..environments.pure.batch import PureBatch
from ..environments.pure.opening import open_pure
from ..environments.specs.spec import EnvironmentSpec
from ..learners.debugging.eager import eagerly
from ..replay.items import Trajectory, select
from ..runtime.fixed_loops import Flag
from .compiled_policy import CompiledPolicy
from .scanned import Acting, ScannedActor, StepCount, Streams


class ScannedRollouts:
    """Takes many steps of environments in JAX in one compiled call. A longer rollout than any before compiles again."""

    def __init__(self, batch: PureBatch, seed: Sequence[int], calls: Sequence[Call]) -> None:
        self._batch, self.count, self._streams = batch, batch.count, Streams.of(seed)
        self._acting: Acting | None = None
        self._changes: dict[str, Any] = {}  # of the environments' parameters, for the next rollout
        self._longest, self._episodes = 0, EpisodeLog(batch.env.info_keys, batch.spec.game)
        self._compiled, self.take_finished = jax.jit(self._roll_out, static_argnums=0), self._episodes.take
        for call in calls:
            self.call(call)

    def play(
        self, policy: CompiledPolicy, blank: Trajectory, version: int, steps: int, run_steps: int, total_steps: int
    ) -> Trajectory:
        """Returns the next steps [T, count], each like `blank`. The run has taken `run_steps` of `total_steps`."""
        self._longest = max(self._longest, steps)
        acting = self._acting or jax.jit(ScannedActor(self._batch, policy).start)(self._streams, StepCount.of(0))
        acting = acting.with_inner(self._batch.env.with_changes(acting.environments.inner, self._changes))
        self._changes = {}
        room = jax.tree.map(
            lambda leaf: np.zeros((self._longest, self.count, *leaf.shape[1:]), leaf.dtype),
            (blank, acting.environments.tally),
        )
        counts, clock = np.array([steps, version], np.int32), np.array([run_steps, total_steps], np.float32)
        roll_out = eagerly(partial(self._roll_out, policy)) if policy.debug else partial(self._compiled, policy)
        self._acting, played = roll_out(policy.params, self._streams, (acting, room), counts, clock)
        self._batch.check(self._acting.environments.fault, self._acting.environments.steps)
        trajectory, tallies = select(jax.device_get(played), slice(steps))
        for time, row in np.argwhere(trajectory.last).tolist():
            self._episodes.add(select(tallies, time), row)
        return trajectory

    def call(self, call: Call) -> None:
        self._changes |= self._batch.env.changes_in(call)

    def close(self) -> None:
        """Does nothing, since it holds only arrays."""

    def _roll_out(
        self, policy: CompiledPolicy, params: Any, streams: Streams, start: Any, counts: jax.Array, clock: jax.Array
    ) -> tuple[Acting, Any]:
        def keep(index: jax.Array, kept: Any, step: Trajectory, tally: Tally, due: Flag) -> Any:
            return jax.tree.map(lambda rows, row: rows.at[index].set(row), kept, (step, tally))

        def read_clock(index: jax.Array, _: StepCount) -> tuple[jax.Array, jax.Array]:
            run_steps = clock[0] + index.astype(jnp.float32) * self.count
            return run_steps, jnp.minimum(run_steps / clock[1], 1.0)

        return ScannedActor(self._batch, policy).play(
            params,
            streams,
            start,
            most=len(start[1][0].reward),
            is_due=lambda index, _: index < counts[0],
            keep=keep,
            clock=read_clock,
            version=counts[1],
        )


Environments = BatchedEnvironment | ScannedRollouts


def open_for_rollouts(
    run: RunConfig, count: int, seed: Sequence[int], spec: EnvironmentSpec, calls: Sequence[Call] = ()
) -> Environments:
    if pure := open_pure(run, spec):
        return ScannedRollouts(PureBatch(pure, count), seed, calls)
    return open_environment(run, count, seed, spec, calls=calls)

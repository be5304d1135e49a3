"""Acting inside compiled code, on environments written in JAX. Training, remote actors and evaluation all use this."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from ..environments.episodes.tally import Tally
from ..environments.pure.batch import BatchState, PureBatch, counted_key
from ..learners.debugging.eager import kept_compiled
from ..replay.items import Trajectory, with_info
from ..runtime.fixed_loops import Flag, keep_if, repeat
from .compiled_policy import CompiledPolicy

Kept = TypeVar("Kept")
_LAP_STRIDE = np.uint32(0x85EBCA6B)  # odd, so that its multiples differ


class Streams(NamedTuple):
    """The seeds of three random streams. A key is a seed joined to a step's number, which needs no hashing."""

    start: Any
    policy: Any
    environment: Any

    @classmethod
    def of(cls, seed: Sequence[int]) -> "Streams":
        return cls(*np.random.SeedSequence(list(seed)).generate_state(3))


class StepCount(NamedTuple):
    """Counts each environment's steps in two words of 32 bits. Each lap of `steps` has keys of its own."""

    laps: Any
    steps: Any

    @classmethod
    def of(cls, steps: int, *shape: int) -> "StepCount":
        return cls(*(np.full(shape, word, np.uint32) for word in divmod(steps, 2**32)))

    def as_float(self) -> jax.Array:
        return self.laps.astype(jnp.float32) * 2.0**32 + self.steps.astype(jnp.float32)

    def following(self) -> "StepCount":
        return StepCount(self.laps + (self.steps == np.uint32(2**32 - 1)), self.steps + 1)


class Acting(NamedTuple):
    """The state that is carried from one step to the next."""

    taken: StepCount
    environments: BatchState
    policy_state: Any
    first: Any

    def with_inner(self, inner: Any) -> "Acting":
        """Replaces the environments' own states."""
        return self._replace(environments=self.environments._replace(inner=inner))


class ScannedActor:
    """Steps a batch of environments with a policy, inside a traced loop."""

    def __init__(self, environments: PureBatch, policy: CompiledPolicy, vmap_axis: str | None = None) -> None:
        self.environments, self._policy, self._vmap_axis = environments, policy, vmap_axis
        self._step = kept_compiled(environments.step)

    def start(self, streams: Streams, count: StepCount) -> Acting:
        environments = self.environments.reset(counted_key(streams.start, 0))
        return Acting(count, environments, self._policy.initial_state, jnp.ones(self.environments.count, bool))

    def play(
        self,
        params: Any,
        streams: Streams,
        start: tuple[Acting, Kept],
        *,
        most: int,
        is_due: Callable[[jax.Array, Kept], Any],
        keep: Callable[[jax.Array, Kept, Trajectory, Tally, Flag], Kept],
        clock: Callable[[jax.Array, StepCount], tuple[Any, Any]] = lambda *_: (jnp.float32(0), jnp.float32(1)),
        version: Any = 0,
        rank: Any = None,
    ) -> tuple[Acting, Kept]:
        """Steps as long as `is_due(index, kept)`. `clock(index, count)` gives the run's steps and its progress.

        `keep(index, kept, step, tally, due)` sees each step and its episode so far, and must ignore them unless `due`.
        """
        batch, policy = self.environments, self._policy

        def one_step(index: jax.Array, carry: tuple[Acting, Kept], due: Flag) -> tuple[Acting, Kept]:
            now, kept = carry
            observation, lap = now.environments.observation, now.taken.laps * _LAP_STRIDE
            key_data = jnp.stack([streams.policy ^ lap, now.taken.steps])
            action, extras, policy_state = policy.decide(
                params, observation, now.policy_state, key_data, clock(index, now.taken), rank
            )
            key = counted_key(streams.environment ^ lap, now.taken.steps)
            environments, result = self._step(key, now.environments, action)
            step = Trajectory(
                observation=observation,
                action=action,
                reward=result.reward,
                discount=result.discount,
                first=now.first,
                last=result.last,
                next_observation=result.observation,
                extras=with_info(extras, {name: result.info[name] for name in batch.env.info_keys}),
                state=now.policy_state,
                version=jnp.full(batch.count, version, jnp.int32),
            )
            policy_state = policy.restarted(policy_state, result.last, jnp)
            following = Acting(now.taken.following(), environments, policy_state, result.last)
            return keep_if(due, following, now), keep(index, kept, step, result.tally, due)

        return repeat(one_step, start, most, lambda index, carry: is_due(index, carry[1]), self._vmap_axis)

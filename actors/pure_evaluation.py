"""Whole episodes of an environment written in JAX, played by one compiled program."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..environments.batched import Finished
from ..environments.info import EpisodeTally
from ..environments.pure.batch import BatchState, PureBatch, counted_key
from ..environments.pure.traced import TracedEnvironment
from ..runtime.xla import RUN_ONCE, compile_for_cpu
from .compiled_policy import CompiledPolicy

_STEPS_PER_CALL = 250  # between calls, a signal can be taken


class _Episodes(NamedTuple):
    """One in each environment. A row stays as it is once its episode has ended."""

    environments: BatchState
    policy_state: Any
    ended: Any
    is_cut: Any  # it reached the most steps before it ended by itself
    earlier_info: Any  # the sum over all steps but the latest
    latest_info: Any


class PureEpisodes:
    def __init__(self, env: TracedEnvironment, policy: CompiledPolicy, count: int, max_steps: int) -> None:
        self._batch, self._policy, self._max_steps = PureBatch(env, count), policy, min(max_steps, 2**31 - 1)
        start = jax.jit(lambda stream: self._batch.reset(counted_key(stream, 0)))
        self._start = compile_for_cpu(start.lower(np.uint32(0)), RUN_ONCE)
        self._go_on = jax.jit(self._take_steps)

    def play(
        self, params: Any, episodes: int, seed: Sequence[int], between_calls: Callable[[], None]
    ) -> list[Finished]:
        finished: list[Finished] = []
        while len(finished) < episodes:
            streams = np.random.SeedSequence([*seed, len(finished)]).generate_state(3)
            finished += self._play_one_each(params, streams, episodes - len(finished), between_calls)
        return finished

    def _play_one_each(
        self, params: Any, streams: np.ndarray, wanted: int, between_calls: Callable[[], None]
    ) -> list[Finished]:
        batch = self._batch
        no_info = np.zeros((batch.count, len(batch.env.info_keys) + 1), np.float32)
        unwanted = np.arange(batch.count) >= wanted
        now = _Episodes(self._start(streams[0]), self._policy.initial_state, unwanted, unwanted, no_info, no_info)
        while not np.asarray(now.ended).all():
            now = self._go_on(params, streams, now)
            batch.check(now.environments)
            between_calls()
        tally = EpisodeTally(batch.env.info_keys, batch.count)
        has_earlier = np.asarray(now.environments.lengths)[:, None] > 1
        tally.add(np.where(has_earlier, now.earlier_info, np.nan))
        tally.add(np.asarray(now.latest_info))
        columns = (now.environments.returns, now.environments.lengths, now.is_cut)
        returns, lengths, is_cut = (np.asarray(each).tolist() for each in columns)
        rows = np.flatnonzero(~unwanted).tolist()
        return [Finished(row, returns[row], lengths[row], tally.of(row), is_cut[row]) for row in rows]

    def _take_steps(self, params: Any, streams: jax.Array, episodes: _Episodes) -> _Episodes:
        def step(now: _Episodes) -> _Episodes:
            before = now.environments
            number = before.lengths.max().astype(jnp.uint32)
            key_data, clock = jnp.stack([streams[1], number]), jnp.array([0.0, 1.0])
            action, _, policy_state = self._policy.decide(params, before.observation, now.policy_state, key_data, clock)
            after, result = self._batch.advance(counted_key(streams[2], number), before, action)
            info = jax.vmap(self._batch.env.info_row, axis_size=self._batch.count)(result.info)
            is_cut = ~result.last & (after.lengths >= self._max_steps)
            earlier_info = now.earlier_info + now.latest_info
            stepped = _Episodes(after, policy_state, result.last | is_cut, is_cut, earlier_info, info)
            return jax.tree.map(lambda old, new: jax.vmap(jnp.where)(now.ended, old, new), now, stepped)

        until = episodes.environments.lengths.max() + _STEPS_PER_CALL
        return jax.lax.while_loop(
            lambda now: ~now.ended.all() & (now.environments.lengths.max() < until), step, episodes
        )

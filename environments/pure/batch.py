"""Steps a batch of environments in JAX, which start their next episodes by themselves. All of it can be traced."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...runtime.errors import TroupeError
from ...runtime.fixed_loops import can_end_early
from ...runtime.seeds import KEY_KIND
from ..episodes.tally import Tally
from ..games.joint import agents_rewards
from ..games.rules import BrokenRuleError
from ..specs.spaces import Nest
from .checks import first_fault
from .parameters import Heritage
from .state_layout import Leaves
from .traced import TracedEnvironment

_KEY_STRIDE = 0x9E3779B9  # odd, so that its multiples differ


class BatchState(NamedTuple):
    """Holds plain arrays, each with a row for every environment."""

    inner: Leaves  # the environments' own states
    observation: Nest  # what to act on next
    tally: Tally
    steps: jax.Array  # counted up to the first fault
    fault: jax.Array  # the code of the first, and until then 0; a game's broken rule has the negative of its number


class BatchStep(NamedTuple):
    observation: Nest  # the true next one, also where the episode ended
    reward: jax.Array
    discount: jax.Array  # 0 at termination; a time limit keeps it
    last: jax.Array
    tally: Tally  # of the episode, with this step
    info: dict[str, Any]


def counted_key(stream: Any, count: Any) -> jax.Array:
    """Joins a random number and a count into a key, which costs no hashing."""
    return jax.random.wrap_key_data(jnp.stack([stream, jnp.asarray(count).astype(jnp.uint32)]), impl=KEY_KIND)


class PureBatch:
    """Steps `count` environments, with observations and actions in the agent's form. Each call needs a new key.

    Without `restarts`, an episode that has ended stays before its last step. That spares compiling the resets.
    """

    def __init__(self, env: TracedEnvironment, count: int, restarts: bool = True) -> None:
        self.env, self.name, self.spec, self.count, self._restarts = env, env.name, env.spec, count, restarts

    def reset(self, key: jax.Array) -> BatchState:
        zeros = jnp.zeros(self.count, jnp.int32)
        return jax.vmap(self._start)(self._keys(key, 1), zeros, zeros, None)

    def step(self, key: jax.Array, state: BatchState, action: Nest) -> tuple[BatchState, BatchStep]:
        after, result = jax.vmap(self._advance)(self._keys(key, 0), state, action)
        if not self._restarts:
            stayed = state._replace(steps=after.steps, fault=after.fault)
            return jax.tree.map(lambda *pair: jax.vmap(jnp.where)(result.last, *pair), stayed, after), result
        restart = self._restart_one_by_one if can_end_early() else self._restart_all_at_once
        return restart(self._keys(key, 1), after, result.last), result

    def check(self, faults: Any, steps: Any) -> None:
        """Raises on the host if these fields of a state show a fault, and names the first step that had one."""
        fault = np.asarray(faults).ravel()
        if fault.any():
            steps = np.asarray(steps).ravel().view(np.uint32)
            row = min(np.flatnonzero(fault), key=lambda row: steps[row])
            where, game = f"{self.name} (environment {row}, step {steps[row]})", self.env.joint_game
            if game and fault[row] < 0:
                raise BrokenRuleError(f"{where}: {game.rules.explain(-fault[row])}.")
            raise TroupeError(f"{where}: {self.env.faults.explain(fault[row])}.")

    def _keys(self, key: jax.Array, purpose: int) -> jax.Array:
        """Counts out a key for each environment. Any keys that differ are independent, so this needs no hashing."""
        data = jax.random.key_data(key)
        offsets = (2 * np.arange(self.count) + purpose + 1) * _KEY_STRIDE % 2**32
        return data[:2] + np.stack([offsets, np.zeros_like(offsets)], axis=1).astype(np.uint32)

    def _start(self, key: jax.Array, steps: jax.Array, fault: jax.Array, heritage: Heritage | None) -> BatchState:
        inner, observation, found = self.env.reset(jax.random.wrap_key_data(key, impl=KEY_KIND), heritage)
        fault = first_fault(fault, found)
        return BatchState(inner, observation, Tally.start(self.env.info_keys, self.spec.game, xp=jnp), steps, fault)

    def _advance(self, key_data: jax.Array, state: BatchState, action: Nest) -> tuple[BatchState, BatchStep]:
        inner, step, fault = self.env.step(jax.random.wrap_key_data(key_data, impl=KEY_KIND), state.inner, action)
        info = self.env.info_row(step.info) if self.env.reported else None
        tally = state.tally.add(step.reward, info, agents_rewards(self.spec, step.observation))
        last = jnp.logical_or(step.terminated, step.truncated)
        if game := self.env.joint_game:
            fault = first_fault(fault, -game.rules.find(state.observation, step.observation, last, jnp))
        fault = first_fault(state.fault, fault)
        following = BatchState(inner, step.observation, tally, state.steps + (state.fault == 0), fault)
        discount = jnp.where(step.terminated, jnp.float32(0), jnp.float32(1))
        return following, BatchStep(step.observation, step.reward, discount, last, tally, step.info)

    def _restart_one_by_one(self, keys: jax.Array, state: BatchState, last: jax.Array) -> BatchState:
        """Resets only the episodes that have ended. Few end at any step, and a CPU pays for each reset."""

        def restart_next(carry: tuple[BatchState, jax.Array]) -> tuple[BatchState, jax.Array]:
            state, waiting = carry
            row = jnp.argmax(waiting)
            heritage = jax.tree.map(lambda rows: rows[row], self.env.heritage_of(state.inner))
            fresh = self._start(keys[row], state.steps[row], state.fault[row], heritage)
            put = jax.lax.dynamic_update_index_in_dim
            return jax.tree.map(lambda rows, new: put(rows, new, row, 0), (state, waiting), (fresh, jnp.array(False)))

        return jax.lax.while_loop(lambda carry: carry[1].any(), restart_next, (state, last))[0]

    def _restart_all_at_once(self, keys: jax.Array, state: BatchState, last: jax.Array) -> BatchState:
        """Computes a reset for every row. An accelerator would wait for the host at each turn of a loop."""

        def restart(key_data: jax.Array, state: BatchState, last: jax.Array) -> BatchState:
            fresh = self._start(key_data, state.steps, state.fault, self.env.heritage_of(state.inner))
            return jax.tree.map(lambda new, old: jnp.where(last, new, old), fresh, state)

        return jax.vmap(restart)(keys, state, last)

"""Fitted Q evaluation learns a fixed policy's values from logged steps (Le et al., 2019).

A time limit is no termination, so a value counts the rewards that would have come after it too.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ...configs.agent import NetworkConfig
from ...environments.specs.spaces import Nest
from ...environments.specs.spec import EnvironmentSpec
from ...networks import Network, linear_head, torso
from ...networks.statistics import normalize_observation, observation_statistics, update_observation_statistics
from ...networks.torsos import encode_action
from ...replay.items import Transition, select

_BATCH, _LEARNING_RATE = 256, 5e-3
_UPDATES_FOR_A_STEP_OF_HORIZON, _FEWEST_UPDATES, _MOST_UPDATES = 80, 2000, 40_000
_UPDATES_IN_A_CALL = 1000  # A signal is handled only between calls.
_ROWS_AT_ONCE, _ROWS_FOR_STATISTICS = 4096, 4096


class FittedQ:
    """Holds logged steps, each of one step with a `discount` of 0 or 1, and fits values to them."""

    def __init__(self, steps: Transition, spec: EnvironmentSpec, discount: float) -> None:
        self._steps, self._discount = jax.device_put(steps), discount
        reward, goes_on = np.asarray(steps.reward, float), float(steps.discount.mean(dtype=float))
        horizon, longest = 1 / (1 - discount * goes_on), 1 / (1 - discount) if discount < 1 else np.inf
        # The network gives the distance from the data's usual value, in units of how far values may spread.
        usual = horizon * reward.mean()
        spread = (horizon * reward.std() + abs(usual) * (1 - horizon / longest)) / 4 or 1e-6 * abs(usual) or 1.0
        self._usual, self._spread = float(usual), float(spread)
        ends = [0.0] if goes_on < 1 else []
        extremes = [each * (longest if each else 0.0) for each in (reward.min(), reward.max(), *ends)]
        self._bounds = (float(min(extremes)), float(max(extremes)))
        wanted = _UPDATES_FOR_A_STEP_OF_HORIZON * min(longest, 4 * horizon)
        self._calls = round(np.clip(wanted, _FEWEST_UPDATES, _MOST_UPDATES) / _UPDATES_IN_A_CALL)
        self._optimizer = optax.adam(optax.cosine_decay_schedule(_LEARNING_RATE, self._calls * _UPDATES_IN_A_CALL))

        some = select(steps.observation, np.random.default_rng(0).integers(steps.size, size=_ROWS_FOR_STATISTICS))
        measure = jax.jit(functools.partial(update_observation_statistics, axis_name=None))
        statistics = measure(measure(observation_statistics(spec), some), some)
        layers = NetworkConfig(hidden_sizes=(64, 64), normalization="layer")

        def value(observation: Nest, action: Nest) -> jax.Array:
            seen = normalize_observation(statistics, observation)
            return linear_head(torso(seen, spec, layers, encode_action(spec.action, action)), 1)[:, 0]

        self._network = Network(value, spec.blank_observation(1), spec.blank_action(1))
        self._start, self._learn = jax.jit(self._first_state), jax.jit(self._make_updates)
        self._value = jax.jit(self._network)

    def fit(self, next_actions: Nest, weights: np.ndarray, seed: int) -> Callable[[Nest, Nest], np.ndarray]:
        """Returns Q of the policy that takes `next_actions` at the next observations. `weights` are the steps'."""
        state, data = self._start(np.uint32(seed)), (self._steps, *jax.device_put((next_actions, weights)))
        for _ in range(self._calls):
            state = jax.block_until_ready(self._learn(state, data))

        def q(observation: Nest, action: Nest) -> np.ndarray:
            values = in_chunks(lambda pair: self._value(state[0], *pair), (observation, action))
            return np.clip(self._usual + self._spread * values.astype(float), *self._bounds)

        return q

    def _first_state(self, seed: jax.Array) -> Any:
        first_key, key = jax.random.split(jax.random.key(seed))
        params = self._network.init(first_key)
        return params, self._optimizer.init(params), key

    def _make_updates(self, state: Any, data: tuple[Transition, Nest, jax.Array]) -> Any:
        """The targets come from the latest network, which layer norm keeps stable (Gallici et al., 2025)."""

        def update(carry: Any, rows: jax.Array) -> tuple[Any, None]:
            (params, moments), (batch, a_t, weights) = carry, select(data, rows)
            q_t = jnp.clip(
                self._usual + self._spread * self._network(params, batch.next_observation, a_t), *self._bounds
            )
            target = (batch.reward + self._discount * batch.discount * q_t - self._usual) / self._spread

            def loss(params: Any) -> jax.Array:
                return (weights * jnp.square(target - self._network(params, batch.observation, batch.action))).mean()

            changes, moments = self._optimizer.update(jax.grad(loss)(params), moments)
            return (optax.apply_updates(params, changes), moments), None

        key, own_key = jax.random.split(state[2])
        rows = jax.random.randint(own_key, (_UPDATES_IN_A_CALL, _BATCH), 0, data[0].size)
        return *jax.lax.scan(update, state[:2], rows)[0], key


def in_chunks(function: Callable[[Any], Any], rows: Any) -> Any:
    """Applies a function to any number of rows, always in batches of one size, so that it is compiled once."""
    count = len(jax.tree.leaves(rows)[0])
    starts = range(0, count, _ROWS_AT_ONCE)
    results = [function(select(rows, np.arange(start, start + _ROWS_AT_ONCE) % count)) for start in starts]
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *results)

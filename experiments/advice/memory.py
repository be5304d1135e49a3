"""Measures whether earlier observations tell something about the return that the present one does not."""

from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax

from .play import Steps

MOST_ENTRIES = 128  # A wider observation would need more steps than `diagnose` plays.
_LAGS = (1, 2, 4)
_DISCOUNTS = (0.0, 0.9)  # Later rewards are mostly noise of the policy's own making.
_UPDATES, _BATCH, _CHECKS = 1500, 256, 15


def unexplained_shares(steps: Steps) -> tuple[float, float]:
    """Returns the share of the return's variance that is left unexplained without earlier observations, and with them.

    A small network predicts the return from the observation, the action and the episode's age. A second one also gets
    some earlier observations, and the episode's first. Both are judged on environments that they were not fitted to.
    """
    times, rows = np.indices(steps.reward.shape)
    age, seen = steps.age, _standardized(steps.observation)
    present = np.concatenate([seen, _standardized(steps.action), _standardized(age[..., None])], axis=-1)
    earlier = [seen[times - np.minimum(age, lag), rows] for lag in (*_LAGS, len(age))]
    earlier[0] = _standardized(seen - earlier[0])  # A change may be much smaller than the value itself.
    history, returns = np.concatenate(earlier, axis=-1), _standardized(_returns(steps))
    inputs = np.stack([np.concatenate([present, history * is_shown], axis=-1) for is_shown in (0, 1)])
    kept = slice(len(age) - min(len(age) // 4, 30))  # The last steps' returns are cut short.
    split = steps.reward.shape[1] * 3 // 4
    fitted, judged = (
        (inputs[:, kept, part].reshape(2, -1, inputs.shape[-1]), returns[kept, part].reshape(-1, len(_DISCOUNTS)))
        for part in (slice(split), slice(split, None))
    )
    without, with_history = np.minimum(jax.jit(jax.vmap(_least_errors, ((0, None), (0, None))))(fitted, judged), 1.0)
    best = np.argmax(without - with_history)
    return float(without[best]), float(with_history[best])


def _least_errors(fitted: Any, judged: Any) -> jax.Array:
    """Fits a network, and returns its least error for each discount, as a share of the variance."""
    network: Any = hk.without_apply_rng(hk.transform(lambda x: hk.nets.MLP([64, 64, len(_DISCOUNTS)])(x)))
    optimizer = optax.adamw(optax.cosine_decay_schedule(5e-3, _UPDATES), weight_decay=0.1)

    def errors(params: Any, inputs: jax.Array, returns: jax.Array) -> jax.Array:
        return jnp.square(network.apply(params, inputs) - returns).mean(axis=0)

    def update(state: Any, rows: jax.Array) -> tuple[Any, None]:
        params, moments = state
        gradient = jax.grad(lambda each: errors(each, fitted[0][rows], fitted[1][rows]).sum())(params)
        change, moments = optimizer.update(gradient, moments, params)
        return (optax.apply_updates(params, change), moments), None

    def stage(state: Any, batches: Any) -> tuple[Any, jax.Array]:
        state, _ = jax.lax.scan(update, state, batches)
        return state, errors(state[0], *judged)

    params = network.init(jax.random.key(0), fitted[0][:1])
    batches = np.random.default_rng(0).integers(len(fitted[1]), size=(_CHECKS, _UPDATES // _CHECKS, _BATCH))
    least = jax.lax.scan(stage, (params, optimizer.init(params)), batches)[1].min(axis=0)
    variance = judged[1].var(axis=0)
    return jnp.where(variance > 1e-6, least / variance, 0.0)


def _returns(steps: Steps) -> np.ndarray:
    returns = np.zeros((len(steps.reward) + 1, steps.reward.shape[1], len(_DISCOUNTS)))
    for time in reversed(range(len(steps.reward))):
        returns[time] = steps.reward[time, :, None] + ~steps.last[time, :, None] * returns[time + 1] * _DISCOUNTS
    return returns[:-1]


def _standardized(values: np.ndarray) -> np.ndarray:
    values = values.astype(np.float64)
    std = values.std(axis=(0, 1))
    return np.clip((values - values.mean(axis=(0, 1))) / np.where(std > 0, std, 1), -10, 10).astype(np.float32)

"""What a workload's updates, actions and environment steps cost in plain JAX and gymnasium, once compiled.

speed.py calls this: `floor.py CONFIG_AS_JSON`. Nothing is stored, sampled, checked or logged, and the data is noise.
"""

import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax

RANDOM, ADAM = np.random.default_rng(0), optax.adam(1e-4)
UPDATES_PER_SCAN = 100


def noise(*shape: int) -> np.ndarray:
    return RANDOM.standard_normal(shape, np.float32)


def layers(*sizes: int) -> list[Any]:
    return [(noise(rows, columns) / rows**0.5, noise(columns) / 10) for rows, columns in itertools.pairwise(sizes)]


def mlp(params: Any, x: jax.Array, activation: Callable[..., Any] = jax.nn.relu) -> jax.Array:
    for w, b in params[:-1]:
        x = activation(x @ w + b)
    return x @ params[-1][0] + params[-1][1]


def descend(loss: Callable[..., Any], params: Any, adam: Any) -> tuple[Any, Any]:
    updates, adam = ADAM.update(jax.grad(loss)(params), adam)
    return optax.apply_updates(params, updates), adam


def dqn(config: SimpleNamespace, inputs: int, outputs: int) -> tuple[Any, ...]:
    """Each of these three returns a state, an update of it, a policy and its parameters."""
    q, target = (layers(inputs, *config.hidden_sizes, outputs) for _ in range(2))

    def update(state: Any, batch: Any) -> Any:
        x, a, x_next = batch
        goal = 1 + config.discount * mlp(target, x_next).max(axis=-1)
        return descend(lambda q: optax.huber_loss((mlp(q, x) * (a > 0)).sum(axis=-1), goal).mean(), *state)

    return (q, ADAM.init(q)), update, lambda q, x: mlp(q, x).argmax(axis=-1), q


def td3(config: SimpleNamespace, inputs: int, outputs: int) -> tuple[Any, ...]:
    policy = layers(inputs, *config.hidden_sizes, outputs)
    critics = [layers(inputs + outputs, *config.hidden_sizes, 1) for _ in range(2)]

    def act(policy: Any, x: jax.Array) -> jax.Array:
        return jnp.tanh(mlp(policy, x))

    def values(critics: Any, x: jax.Array, a: jax.Array) -> jax.Array:
        return jnp.stack([mlp(critic, jnp.concatenate([x, a], axis=-1)) for critic in critics])

    def update(state: Any, batch: Any) -> Any:
        (actor, critic, targets, steps), (x, a, x_next) = state, batch
        goal = 1 + config.discount * values(targets[1], x_next, act(targets[0], x_next)).min(axis=0)
        critic = descend(lambda critics: jnp.square(values(critics, x, a) - goal).mean(), *critic)

        def delayed() -> Any:
            moved = descend(lambda policy: -values(critic[0][:1], x, act(policy, x)).mean(), *actor)
            return moved, optax.incremental_update((moved[0], critic[0]), targets, config.target_rate)

        actor, targets = jax.lax.cond(steps % config.policy_delay == 0, delayed, lambda: (actor, targets))
        return actor, critic, targets, steps + 1

    return ((policy, ADAM.init(policy)), (critics, ADAM.init(critics)), (policy, critics), 0), update, act, policy


def ppo(config: SimpleNamespace, inputs: int, outputs: int) -> tuple[Any, ...]:
    towers = [layers(inputs, *config.hidden_sizes, size) for size in (outputs, 1)]

    def update(state: Any, batch: Any) -> Any:
        x, a, _ = batch

        def loss(towers: Any) -> jax.Array:
            ratio = jnp.exp(-jnp.square(mlp(towers[0], x, jnp.tanh) - a).mean(axis=-1))
            surrogate = jnp.minimum(ratio * a[:, 0], ratio.clip(0.8, 1.2) * a[:, 0])
            return jnp.square(mlp(towers[1], x, jnp.tanh) - a[:, :1]).mean() - surrogate.mean()

        return descend(loss, *state)

    return (towers, ADAM.init(towers)), update, lambda policy, x: mlp(policy, x, jnp.tanh), towers[0]


def seconds_per_call(function: Callable[[], Any], calls: int) -> float:
    """The median of five timings, after one call that compiles."""
    function()
    timings = []
    for _ in range(5):
        started = time.perf_counter()
        for _ in range(calls):
            function()
        timings.append((time.perf_counter() - started) / calls)
    return statistics.median(timings)


def main(config: SimpleNamespace) -> None:
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    envs = gymnasium.make_vec(config.env, config.num_envs, vectorization_mode="sync")
    observation, _ = envs.reset(seed=0)
    observation, inputs = observation.astype(np.float32), observation.shape[1]
    outputs = gymnasium.spaces.flatdim(envs.single_action_space)
    state, update, act, params = {"dqn": dqn, "td3": td3, "ppo": ppo}[config.agent](config, inputs, outputs)

    rows = getattr(config, "batch_size", None) or config.num_envs * config.sequence_length // config.minibatches
    batches = tuple(noise(UPDATES_PER_SCAN, rows, size) for size in (inputs, outputs, inputs))
    scan = jax.jit(lambda state, batches: jax.lax.scan(lambda *both: (update(*both), None), state, batches)[0])
    act, params = jax.jit(act), jax.device_put(params)
    actions = itertools.cycle([envs.action_space.sample() for _ in range(200)])
    figures = {
        "update": seconds_per_call(lambda: jax.block_until_ready(scan(state, batches)), 2) / UPDATES_PER_SCAN,
        "action": seconds_per_call(lambda: np.asarray(act(params, observation)), 1000),
        "step": seconds_per_call(lambda: envs.step(next(actions)), 400),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main(SimpleNamespace(**json.loads(sys.argv[1])))

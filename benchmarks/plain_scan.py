"""Shared PPO on simple_spread beside a plain scan that does the same work: `python benchmarks/plain_scan.py`.

The sides take turns, each in a new process. Rates leave compiling out. Keep the machine otherwise idle.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import optax
from console import print_table, run_main

from troupe.experiments import train
from troupe.runtime.errors import import_extra

ENVIRONMENTS, LENGTH, EPOCHS, MINIBATCHES, ROUNDS = 128, 26, 4, 4, 150  # the preset's, but for the rounds
STEPS = ENVIRONMENTS * LENGTH * ROUNDS


def plain() -> float:
    env = import_extra("jaxmarl", "jaxmarl", "this benchmark").make("MPE_simple_spread_v3")
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(2e-3, eps=1e-5))

    @hk.without_apply_rng
    @hk.transform
    def network(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits, value = (hk.nets.MLP([64, 64, size], activation=jnp.tanh)(x) for size in (5, 1))
        return jax.nn.log_softmax(logits), value[..., 0]

    def by_agent(values: dict[str, jax.Array]) -> jax.Array:
        return jnp.stack([values[agent] for agent in env.agents], axis=1)

    def rows(observations: dict[str, jax.Array]) -> jax.Array:
        return jnp.concatenate([by_agent(observations), jnp.tile(jnp.eye(3), (ENVIRONMENTS, 1, 1))], axis=-1)

    def chosen(log_probs: jax.Array, action: jax.Array) -> jax.Array:
        return jnp.take_along_axis(log_probs, action[..., None], axis=-1)[..., 0]

    def loss(params: Any, x: Any, action: Any, old: Any, advantage: Any, target: Any) -> jax.Array:
        log_probs, value = network.apply(params, x)
        ratio, advantage = jnp.exp(chosen(log_probs, action) - old), jax.nn.standardize(advantage, axis=None)
        surrogate = jnp.minimum(ratio * advantage, ratio.clip(0.8, 1.2) * advantage).mean()
        return (
            0.5 * jnp.square(value - target).mean() - surrogate + 0.01 * (jnp.exp(log_probs) * log_probs).sum(-1).mean()
        )

    def one_round(carry: Any, key: jax.Array) -> tuple[Any, jax.Array]:
        (params, moments), playing = carry

        def act(playing: Any, key: jax.Array) -> tuple[Any, Any]:
            (x, states), keys = playing, jax.random.split(key, ENVIRONMENTS + 1)
            log_probs, value = network.apply(params, x)
            action = jax.random.categorical(keys[0], log_probs)
            seen, states, reward, done, _ = jax.vmap(env.step)(
                keys[1:], states, dict(zip(env.agents, action.T, strict=True))
            )
            return (rows(seen), states), (x, action, chosen(log_probs, action), value, by_agent(reward), by_agent(done))

        def estimate(later: Any, step: Any) -> tuple[Any, jax.Array]:
            (advantage, following), (value, reward, done) = later, step
            advantage = reward + 0.95 * ~done * (following + 0.9 * advantage) - value
            return (advantage, value), advantage

        def update(learner: Any, places: jax.Array) -> tuple[Any, None]:
            changes, moments = optimizer.update(
                jax.grad(loss)(learner[0], *(each[places] for each in batch)), learner[1]
            )
            return (optax.apply_updates(learner[0], changes), moments), None

        keys = jax.random.split(key, LENGTH + EPOCHS)
        playing, (x, action, old, value, reward, done) = jax.lax.scan(act, playing, keys[:LENGTH])
        last = network.apply(params, playing[0])[1]
        _, advantage = jax.lax.scan(estimate, (0 * last, last), (value, reward, done), reverse=True)
        batch = [each.reshape(-1, *each.shape[3:]) for each in (x, action, old, advantage, advantage + value)]
        orders = jax.vmap(lambda key: jax.random.permutation(key, action.size))(keys[LENGTH:])
        return (
            jax.lax.scan(update, (params, moments), orders.reshape(EPOCHS * MINIBATCHES, -1))[0],
            playing,
        ), reward.mean()

    seen, states = jax.vmap(env.reset)(jax.random.split(jax.random.key(0), ENVIRONMENTS))
    params = network.init(jax.random.key(1), rows(seen))
    start, keys = ((params, optimizer.init(params)), (rows(seen), states)), jax.random.split(jax.random.key(2), ROUNDS)
    program = jax.jit(lambda start, keys: jax.lax.scan(one_round, start, keys)).lower(start, keys).compile()
    began = time.monotonic()
    rewards = jax.block_until_ready(program(start, keys))[1]
    assert rewards[-10:].mean() > rewards[:10].mean(), "the plain scan has not learned"
    return STEPS / (time.monotonic() - began)


def in_troupe() -> float:
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "run")
        train("ppo", "jaxmarl/MPE_simple_spread_v3", steps=STEPS, eval_episodes=0, out=out, quiet=True)
        return STEPS / json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])["time/program"]


SIDES = {"troupe": in_troupe, "plain": plain}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--side", choices=list(SIDES), help="run this one here, and print its rate")
    arguments = parser.parse_args()
    if arguments.side:
        return print(SIDES[arguments.side]())
    rates: dict[str, list[float]] = {side: [] for side in SIDES}
    for _ in range(arguments.repeats):
        for side, each in rates.items():
            output = subprocess.check_output([sys.executable, __file__, "--side", side], text=True, timeout=1800)
            each.append(float(output.split()[-1]))
    plains = statistics.median(rates["plain"])
    cells = [
        [side, "; ".join(f"{rate:,.0f}" for rate in each), f"{statistics.median(each) / plains:.2f}"]
        for side, each in rates.items()
    ]
    print_table("side | steps a second | median, over the plain scan's", cells)


if __name__ == "__main__":
    run_main(main)

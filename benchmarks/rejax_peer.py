"""Run one workload in Rejax, and print its figures as JSON. compiled.py and accelerator.py call this.

It runs with Rejax's own gymnax, and does not import Troupe: `rejax_peer.py vmap|turns SEEDS CONFIG_AS_JSON`.
"""

import json
import sys
import time
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
import rejax
from rejax.evaluate import evaluate


def arguments_of(config: SimpleNamespace) -> dict[str, Any]:
    shared = {
        "env": config.env.removeprefix("gymnax/"),
        "total_timesteps": config.steps,
        "eval_freq": config.steps,
        "skip_initial_evaluation": True,
        "num_envs": config.num_envs,
        "learning_rate": config.learning_rate,
        "gamma": config.discount,
        "max_grad_norm": config.max_gradient_norm,
    }
    if config.agent == "ppo":
        return shared | {
            "agent_kwargs": {"activation": config.activation, "hidden_layer_sizes": config.hidden_sizes},
            "num_steps": config.sequence_length,
            "num_epochs": config.epochs,
            "num_minibatches": config.minibatches,
            "gae_lambda": config.gae_lambda,
            "clip_eps": config.clip_range,
            "vf_coef": 2 * config.value_cost,  # it halves the squared error
            "ent_coef": config.entropy_cost,
        }
    return shared | {
        "agent_kwargs": {"activation": config.activation},
        "num_epochs": config.updates_per_call,
        "buffer_size": config.replay_size,
        "fill_buffer": config.min_replay_size - 1,
        "batch_size": config.batch_size,
        "target_update_freq": config.target_period * config.num_envs // config.updates_per_call,
        "polyak": 0.0,
        "ddqn": config.q_loss == "double",
        "eps_start": config.epsilon_start,
        "eps_end": config.epsilon_end,
        "exploration_fraction": config.exploration_fraction,
    }


def main(way: str, seeds: int, config: SimpleNamespace) -> None:
    """Several seeds run under `vmap`, or take turns in one compiled program. Evaluation is outside the timing."""
    algorithm = rejax.get_algo(config.agent).create(**arguments_of(config)).replace(eval_callback=lambda *_: ())
    keys = [jax.random.PRNGKey(config.seed + place) for place in range(seeds)]
    inputs = [np.stack(keys)] if way == "vmap" else keys
    started = time.monotonic()
    train = jax.jit(jax.vmap(algorithm.train) if way == "vmap" else algorithm.train).lower(inputs[0]).compile()
    compiled = time.monotonic()
    states = jax.block_until_ready([train(each)[0] for each in inputs])
    ended = time.monotonic()
    if way == "vmap":
        both = jax.device_get(states[0])
        states = [jax.tree.map(lambda leaf, place=place: leaf[place], both) for place in range(seeds)]

    @jax.jit
    def score(state: Any) -> jax.Array:
        act = algorithm.make_act(state)
        return evaluate(act, state.rng, algorithm.env, algorithm.env_params, config.eval_episodes)[1].mean()

    networks = [part for name, part in vars(states[0]).items() if name.endswith("_ts")]
    figures = {
        "train_seconds": ended - started,
        "compile_seconds": compiled - started,
        "env_steps": sum(int(state.global_step) for state in states),
        "learner_steps": seeds * int(networks[0].step),
        "parameters": sum(leaf.size for network in networks for leaf in jax.tree.leaves(network.params)),
        "eval_return": float(np.mean([score(state) for state in states])) if config.eval_episodes else None,
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), SimpleNamespace(**json.loads(sys.argv[3])))

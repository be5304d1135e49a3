"""Run one workload in Brax's own PPO, and print its figures as JSON: `brax_peer.py CONFIG_AS_JSON`."""

import functools
import json
import sys
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
from brax import envs
from brax.training.agents.ppo import networks, train
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def put_replicated(tree: Any, devices: list[Any]) -> Any:
    """Brax 0.14 calls this function of JAX's, which has been dropped."""
    sharding = NamedSharding(Mesh(np.array(devices), ("devices",)), PartitionSpec("devices"))
    return jax.device_put(jax.tree.map(lambda leaf: np.stack([leaf] * len(devices)), tree), sharding)


def main(config: SimpleNamespace) -> None:
    """It trains in four parts, and the last is timed, since the first two may each compile."""
    jax.device_put_replicated = put_replicated
    rates, sizes = [], config.hidden_sizes
    train.train(
        envs.get_environment(config.env.removeprefix("brax/")),
        num_timesteps=config.steps,
        episode_length=1000,
        num_envs=config.num_envs,
        unroll_length=config.sequence_length,
        batch_size=config.num_envs // config.minibatches,
        num_minibatches=config.minibatches,
        num_updates_per_batch=config.epochs,
        learning_rate=config.learning_rate,
        discounting=config.discount,
        entropy_cost=config.entropy_cost,
        normalize_observations=config.normalize_observations,
        network_factory=functools.partial(
            networks.make_ppo_networks, policy_hidden_layer_sizes=sizes, value_hidden_layer_sizes=sizes
        ),
        max_devices_per_host=1,
        num_evals=5,
        run_evals=False,
        seed=config.seed,
        progress_fn=lambda _, metrics: rates.append(float(metrics.get("training/sps", 0))),
    )
    print(json.dumps({"steps_per_second": rates[-1]}))


if __name__ == "__main__":
    main(SimpleNamespace(**json.loads(sys.argv[1])))

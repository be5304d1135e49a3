"""TD3 on offline data, held near the dataset's actions by a cloning term (Fujimoto and Gu, 2021)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from point import Point, write_demonstrations

from troupe.agents.td3 import TD3Config, TD3Networks
from troupe.experiments import Result, train
from troupe.learners import Loss, LossInputs


def with_cloning(
    step: LossInputs, config: TD3Config, networks: TD3Networks, *, original: Callable, alpha: float = 2.5
) -> Loss:
    """`original` is the loss that this one replaces: minus the mean value of the policy's actions."""
    minus_q = original(step, config, networks)
    cloning = jnp.square(networks.policy(step.params["policy"], step.batch.observation) - step.batch.action).mean()
    return minus_q * (alpha / jax.lax.stop_gradient(jnp.abs(minus_q.value) + 1e-3)) + Loss(
        cloning, {"cloning": cloning}
    )


def main(steps: int = 2000) -> Result:
    dataset = write_demonstrations(Point(), "noisy-point.npz", episodes=50, noise=0.5)
    settings = {"hidden_sizes": (32, 32), "batch_size": 64, "discount": 0.9, "target_rate": 0.05}
    return train("td3", Point, dataset=dataset, loss={"policy": with_cloning}, steps=steps, **settings)


if __name__ == "__main__":
    print(main())

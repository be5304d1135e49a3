"""A new DQN loss: bootstrap from the mellowmax of the next values, not their maximum (Asadi and Littman, 2017)."""

import jax
import jax.numpy as jnp
import rlax

from troupe.agents.dqn import DQNConfig, DQNNetworks
from troupe.agents.return_range import return_scale
from troupe.experiments import Result, train
from troupe.learners import Loss, LossInputs


def mellowmax_loss(step: LossInputs, config: DQNConfig, networks: DQNNetworks, *, omega: float = 10.0) -> Loss:
    batch = step.batch
    q_t = networks.q(step.targets["q"], batch.next_observation)
    v_t = (jax.nn.logsumexp(omega * q_t, axis=-1) - jnp.log(q_t.shape[-1])) / omega
    q_tm1 = rlax.batched_index(networks.q(step.params["q"], batch.observation), batch.action)
    td_error = batch.reward + batch.discount * v_t - q_tm1
    metrics = {"v": return_scale(step) * v_t.mean()}  # in the environment's units of reward
    return Loss((step.weights * rlax.huber_loss(td_error)).mean(), metrics, priorities=jnp.abs(td_error))


def main(steps: int = 50_000) -> Result:
    return train("dqn", "CartPole-v1", loss=mellowmax_loss, loss_settings={"omega": 20}, steps=steps)


if __name__ == "__main__":
    print(main())

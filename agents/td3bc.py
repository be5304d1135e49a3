"""TD3+BC: TD3 on a dataset, with its policy held near the logged actions (Fujimoto and Gu, 2021)."""

import dataclasses

import jax
import jax.numpy as jnp

from ..configs.built_in.offline import TD3BCConfig
from ..environments import EnvironmentSpec
from ..learners import Loss, LossInputs
from ..replay import Transition
from .agent import Agent
from .td3 import TD3Networks, make_td3

__all__ = ["TD3BCConfig", "make_td3bc", "policy_loss"]


def policy_loss(step: LossInputs[Transition], config: TD3BCConfig, networks: TD3Networks) -> Loss:
    """Maximise the first critic, divided by its mean size, minus the squared distance to the dataset's actions."""
    batch = step.batch
    action = networks.policy(step.params["policy"], batch.observation)
    q = networks.critics(step.params["critic"], batch.observation, action, first=1)[0]
    size = jax.lax.stop_gradient(step.mean(jnp.abs(q))) + 1e-6
    cloning = jnp.square(action - batch.action).mean()
    return Loss(cloning - config.value_weight * q.mean() / size, {"cloning": cloning})


def make_td3bc(config: TD3BCConfig, spec: EnvironmentSpec) -> Agent:
    """Builds TD3, and replaces its policy's loss."""
    td3 = make_td3(config, spec)
    policy = dataclasses.replace(td3.objectives["policy"], loss=policy_loss)
    return dataclasses.replace(td3, objectives={**td3.objectives, "policy": policy})

"""Behavioural cloning: supervised learning of a dataset's actions (Pomerleau, 1988)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from ..actors import Policy, PolicyInputs, mode_or_sample
from ..configs.built_in.offline import BCConfig
from ..environments import EnvironmentSpec, Nest
from ..learners import Group, Loss, LossInputs, Objective, Schedule
from ..networks import ActionDistribution, Gaussian, Network, stochastic_policy
from ..replay import TableSpec, Transition
from .agent import Agent

__all__ = ["BCConfig", "BCNetworks", "log_likelihood_loss", "make_bc", "squared_error_loss"]


@dataclass(frozen=True)
class BCNetworks:
    """What BC's losses get as `networks`."""

    policy: Network[ActionDistribution]  # of an observation


def log_likelihood_loss(step: LossInputs[Transition], config: BCConfig, networks: BCNetworks) -> Loss:
    """The negative log-likelihood of the dataset's actions."""
    policy = networks.policy(step.params["policy"], step.batch.observation)
    return Loss(-policy.log_prob(step.batch.action).mean(), {"entropy": policy.entropy().mean()})


def squared_error_loss(step: LossInputs[Transition], config: BCConfig, networks: BCNetworks) -> Loss:
    """Regress a Gaussian's mean on the action, or probabilities on the one-hot action."""
    policy, errors = networks.policy(step.params["policy"], step.batch.observation), []
    for part, action in zip(policy.leaves(), jax.tree.leaves(step.batch.action), strict=True):
        if isinstance(part, Gaussian):
            errors.append(jnp.square(part.loc - action))
        else:
            chosen = jax.nn.one_hot(action.reshape(part.logits.shape[:-1]), part.logits.shape[-1])
            errors.append(jnp.square(jax.nn.softmax(part.logits) - chosen).sum(axis=-1))
    return Loss(jnp.concatenate(errors, axis=-1).mean())


def act(step: PolicyInputs, config: BCConfig, networks: BCNetworks) -> Nest:
    return mode_or_sample(networks.policy(step.params["policy"], step.observation), step)


def make_bc(config: BCConfig, spec: EnvironmentSpec) -> Agent:
    """Builds BC for these settings and spaces."""
    networks = BCNetworks(stochastic_policy(spec, config))
    loss = squared_error_loss if config.bc_loss == "mse" else log_likelihood_loss
    return Agent(
        config=config,
        networks=networks,
        groups={"policy": Group(networks.policy.init)},
        policy=Policy(act, groups=["policy"]),
        objectives={"policy": Objective(loss, groups=["policy"])},
        schedule=Schedule(config.batch_size, config.updates_per_call),
        table=TableSpec.offline(config),
    )

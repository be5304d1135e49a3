"""Losses, `prepare` steps and policies with one planted mistake each. The comment marks the line to blame."""

import dataclasses

import jax
import jax.numpy as jnp

from troupe.learners import Group, Objective, Prepared


def errors(step, networks):
    q = networks.q(step.params["q"], step.batch.observation)
    return jnp.take_along_axis(q, step.batch.action[:, None], axis=1)[:, 0] - step.batch.reward


def nan_in_the_loss(step, config, networks):
    error = errors(step, networks)
    surprise = jnp.log(-1 - jnp.square(error))  # to blame
    return surprise.mean()


def nan_in_the_gradient(step, config, networks):
    error = errors(step, networks)
    distance = jnp.sqrt(jnp.square(error - jax.lax.stop_gradient(error)))  # to blame
    return distance.mean()


def overflow_in_a_scan(step, config, networks):
    def grow(size, _):
        return jnp.exp(size + 5), None  # to blame

    size, _ = jax.lax.scan(grow, jnp.abs(errors(step, networks)), length=3)
    return (size - size.max()).mean()


def crossed(step, config, networks):
    q = networks.q(step.params["q"], step.batch.observation)
    error = jnp.take_along_axis(q, step.batch.action[:, None], axis=1) - step.batch.reward  # to blame
    return jnp.square(error).mean()


def crossed_in_where(step, config, networks):
    error = errors(step, networks)[:, None]
    return jnp.square(jnp.where(step.batch.discount > 0, error, 0.0)).mean()  # to blame


def all_pairs(step, config, networks):
    error = errors(step, networks)
    return jnp.square(error[:, None] - error[None, :]).mean()


def as_many_atoms_as_rows(step, config, networks):
    return jnp.square(errors(step, networks)[:, None] + jnp.linspace(0, 1, config.batch_size)).mean()


def masked(step, config, networks, *, original):
    """Its -inf and its NaN never reach the loss."""
    reward = step.batch.reward
    weights = jax.nn.softmax(jnp.where(jnp.arange(len(reward)) > 0, reward, -jnp.inf))
    return original(step, config, networks) + jnp.where(reward > 9, jnp.log(reward - 9), weights).sum()


def looking(step, config, networks, *, original):
    loss = original(step, config, networks)
    if loss.value >= 0:
        print("loss", loss.value, f"{loss.value:.3f}", float(loss.value))
    return loss


def nan_for_any_agent(step, config, networks, *, original):
    return original(step, config, networks) * jnp.sqrt(-1.0 - step.progress)  # to blame


def standardize(step, config, networks):
    reward = step.batch.reward
    return Prepared(step.batch._replace(reward=reward / (reward - reward).std()))  # to blame


def nan_in_prepare(agent, settings, spec):
    return agent.extend(prepare=standardize)


def act_on_logarithms(step, config, networks):
    return jnp.log(-jnp.abs(networks.q(step.params["q"], step.observation)) - 1).argmax(axis=-1)  # to blame


def nan_in_the_policy(agent, settings, spec):
    return dataclasses.replace(agent, policy=dataclasses.replace(agent.policy, act=act_on_logarithms))


def act_and_look(step, config, networks):
    q = networks.q(step.params["q"], step.observation)
    print("largest", float(q.max()))
    return q.argmax(axis=-1)


def looking_policy(agent, settings, spec):
    return dataclasses.replace(agent, policy=dataclasses.replace(agent.policy, act=act_and_look))


def act_on_roots(step, config, networks):
    return jnp.sqrt(networks.policy(step.params["policy"], step.observation) - 2)  # to blame


def nan_in_an_action(agent, settings, spec):
    return dataclasses.replace(agent, policy=dataclasses.replace(agent.policy, act=act_on_roots))


def forgetful(step, config, networks):
    return jnp.square(step.batch.reward).mean()


def no_gradient(agent, settings, spec):
    return agent.extend(
        groups={"head": Group(lambda key: jnp.ones(3))}, objectives={"aux": Objective(forgetful, ["head"])}
    )

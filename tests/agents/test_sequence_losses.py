"""The losses on sequences against each paper's equations. Every batch holds a time limit and a termination."""

import dataclasses
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from paper import check, inputs, normal_log_prob, pick, softmax

from troupe.agents import impala, ppo, pqn, r2d2, vmpo
from troupe.networks import ActionDistribution, ActorCriticOutputs, Gaussian, Statistics
from troupe.networks.actor_critic import VALUE_HEAD
from troupe.networks.distributions import Choice
from troupe.replay import Trajectory

B, T, A, GAMMA = 2, 6, 3, 0.9
random = np.random.default_rng(1)
NOW = np.arange(B * T).reshape(B, T)
LAST = np.array([[0, 0, 1, 0, 0, 0], [0, 1, 0, 1, 0, 1]], bool)
DISCOUNT = np.where(NOW == 9, 0.0, 1.0)
NEXT = np.where(LAST | (NOW % T == T - 1), NOW + B * T, NOW + 1)
REWARD, BEHAVIOUR = random.normal(size=(B, T)), random.normal(-1.2, 0.5, (B, T))
CHOICES, FORCES = random.integers(A, size=(B, T)), random.normal(size=(B, T, A))
BATCH = Trajectory(
    NOW, CHOICES, REWARD, DISCOUNT, np.roll(LAST, 1, axis=1), LAST, NEXT, {"log_prob": BEHAVIOUR}, (), np.zeros(B)
)


def table():
    rows = 2 * B * T
    head = {"w": np.array(1.0), "b": np.array(0.0)}
    return {
        "out": random.normal(size=(rows, A)),
        "scale": random.uniform(0.7, 1.4, A),
        "value": random.normal(size=rows),
        VALUE_HEAD: head,
    }


def networks(continuous=False):
    def unroll(params, batch, look_ahead=False):
        out, head = params["out"][batch.observation], params[VALUE_HEAD]
        part = Gaussian(out, jnp.broadcast_to(params["scale"], out.shape)) if continuous else Choice(out[..., None, :])
        value = params["value"] * jax.lax.stop_gradient(head["w"]) + jax.lax.stop_gradient(head["b"])
        next_value = jax.lax.stop_gradient(value[batch.next_observation])
        return ActorCriticOutputs(ActionDistribution(part), value[batch.observation], next_value, ())

    return SimpleNamespace(unroll=unroll)


def policy_terms(network, continuous):
    """The log-probability of the batch's actions, and the mean entropy."""
    if continuous:
        return normal_log_prob(FORCES, network["out"][NOW], network["scale"]), np.log(
            network["scale"] * np.sqrt(2 * np.pi * np.e)
        ).sum()
    probabilities = softmax(network["out"][NOW])
    return np.log(pick(probabilities, CHOICES)), -(probabilities * np.log(probabilities)).sum(axis=-1).mean()


def traced_sum(errors, decay):
    """For each step, the errors from there to the end of its episode, with their products of decays."""
    total = np.zeros((B, T))
    for row, start in np.ndindex(B, T):
        weight = 1.0
        for time in range(start, T):
            total[row, start] += weight * errors[row, time]
            weight *= np.broadcast_to(decay, (B, T))[row, time]
            if LAST[row, time]:
                break
    return total


def td_errors(value):
    return REWARD + GAMMA * DISCOUNT * value[NEXT] - value[NOW]


@pytest.mark.parametrize("continuous", [False, True])
def test_ppo_advantages_and_loss(continuous):
    config = ppo.PPOConfig(
        discount=GAMMA,
        gae_lambda=0.8,
        sequence_length=T,
        entropy_cost=0.1,
        value_clip_range=0.3,
        clip_range=0.4,
        decay_clip_range=True,
        normalize_rewards=False,
    )
    old = table()
    params = {"network": jax.tree.map(lambda leaf: leaf + 0.3 * random.normal(size=leaf.shape) * (leaf.size > A), old)}
    behaviour = policy_terms(old, continuous)[0]
    batch = BATCH._replace(action=FORCES if continuous else CHOICES, extras={"log_prob": behaviour})
    batch = ppo.prepare(inputs({"network": old}, {}, batch), config, networks(continuous)).batch
    advantage = traced_sum(td_errors(old["value"]), GAMMA * 0.8)
    target, advantage = advantage + old["value"][NOW], (advantage - advantage.mean()) / advantage.std()

    def reference(live, _):
        (log_prob, entropy), value = policy_terms(live["network"], continuous), live["network"]["value"][NOW]
        ratio, clipped = (
            np.exp(log_prob - behaviour),
            np.clip(value, old["value"][NOW] - 0.3, old["value"][NOW] + 0.3),
        )
        surrogate = np.minimum(ratio * advantage, np.clip(ratio, 0.7, 1.3) * advantage).mean()
        return -surrogate + 0.5 * np.maximum((value - target) ** 2, (clipped - target) ** 2).mean() - 0.1 * entropy

    metrics, _ = check(
        lambda params: ppo.ppo_loss(inputs(params, {}, batch), config, networks(continuous)),
        reference,
        params,
        ["network"],
    )
    assert 0 < metrics["ratio_clipped_share"] < 1
    single = jax.tree.map(lambda leaf: leaf[:1], batch)
    assert np.isfinite(ppo.ppo_loss(inputs(params, {}, single), config, networks(continuous)).value)


@pytest.mark.parametrize("trace_decay", [0.0, 0.65])
def test_pqn_regresses_on_lambda_returns_of_the_greedy_values_from_before_its_epochs(trace_decay):
    config = pqn.PQNConfig(discount=GAMMA, trace_decay=trace_decay, sequence_length=T)
    own = np.random.default_rng(2)
    old, params = ({"q": {"values": own.normal(size=(2 * B * T, A))}} for _ in range(2))
    tables = SimpleNamespace(q=lambda params, observation: params["values"][observation])
    batch = pqn.prepare(inputs(old, {}, BATCH._replace(extras=())), config, tables).batch
    target = np.zeros((B, T))
    for row, time in reversed(list(np.ndindex(B, T))):
        later = old["q"]["values"][NEXT[row, time]].max()
        if time < T - 1 and not LAST[row, time]:
            later = (1 - trace_decay) * later + trace_decay * target[row, time + 1]
        target[row, time] = REWARD[row, time] + GAMMA * DISCOUNT[row, time] * later

    def reference(live, _):
        return ((pick(live["q"]["values"][NOW], CHOICES) - target) ** 2).mean() / 2

    check(lambda params: pqn.pqn_loss(inputs(params, {}, batch), config, tables), reference, params, ["q"])


@pytest.mark.parametrize(("continuous", "centred"), [(False, False), (True, True)])
def test_impala_loss(continuous, centred):
    config, params = (
        impala.IMPALAConfig(discount=GAMMA, entropy_cost=0.1, max_importance_weight=1.3, center_advantages=centred),
        {"network": table()},
    )
    rho, old_value = np.exp(random.normal(0, 0.5, (B, T))), params["network"]["value"]
    behaviour = policy_terms(params["network"], continuous)[0] - np.log(rho)
    batch = BATCH._replace(action=FORCES if continuous else CHOICES, extras={"log_prob": behaviour})
    target = old_value[NOW] + traced_sum(np.minimum(rho, 1.3) * td_errors(old_value), GAMMA * np.minimum(rho, 1))
    next_target = np.where(NEXT == NOW + 1, np.roll(target, -1, axis=1), old_value[NEXT])
    advantage = REWARD + GAMMA * DISCOUNT * next_target - old_value[NOW]
    advantage = np.minimum(rho, 1.3) * (advantage - centred * advantage.mean())

    def reference(live, _):
        log_prob, entropy = policy_terms(live["network"], continuous)
        return (
            -(advantage * log_prob).mean()
            + 0.25 * ((target - live["network"]["value"][NOW]) ** 2).mean()
            - 0.1 * entropy
        )

    check(
        lambda params: impala.impala_loss(inputs(params, {}, batch), config, networks(continuous)),
        reference,
        params,
        ["network"],
    )


def vmpo_case(continuous, **settings):
    config = vmpo.VMPOConfig(
        discount=GAMMA,
        gae_lambda=1.0,
        temperature_bound=0.1,
        kl_bound=0.02,
        kl_mean_bound=0.03,
        kl_scale_bound=0.004,
        normalize_rewards=False,
        **settings,
    )
    sizes = dict.fromkeys(["kl_mean", "kl_scale"], A if config.per_dimension else 1) if continuous else {"kl": 1}
    duals = {"temperature": np.array(0.7), **{name: random.uniform(0.5, 2, size) for name, size in sizes.items()}}
    params, targets = {"network": table(), "duals": duals, "popart": Statistics.start()}, {"network": table()}
    batch = BATCH._replace(action=FORCES if continuous else CHOICES)
    return config, params, targets, vmpo.prepare(inputs(params, targets, batch), config, networks(continuous))


@pytest.mark.parametrize(
    ("continuous", "per_dimension", "weighted", "centered"),
    [(False, False, True, False), (True, False, False, False), (True, True, True, False), (False, False, True, True)],
)
def test_vmpo_loss(continuous, per_dimension, weighted, centered):
    options = {"per_dimension": per_dimension, "importance_weights": weighted, "mask_episode_starts": weighted}
    options |= {"center_weights": True, "entropy_cost": 0.3} if centered else {}
    config, params, targets, prepared = vmpo_case(continuous, normalize_values=False, **options)
    old, counted = targets["network"], ~(BATCH.first & weighted)
    advantage = traced_sum(td_errors(params["network"]["value"]), GAMMA)
    top = counted & (advantage >= np.sort(advantage[counted])[-B * T // 2])
    importance = np.minimum(np.exp(policy_terms(old, continuous)[0] - BEHAVIOUR), 1) if weighted else 1

    def kls(network):
        if not continuous:
            before, after = softmax(old["out"][NOW]), softmax(network["out"][NOW])
            return {"kl": (before * np.log(before / after)).sum(axis=-1)[counted].mean()}
        mean = ((network["out"][NOW] - old["out"][NOW]) ** 2 / (2 * old["scale"] ** 2))[counted].mean(axis=0)
        scale = np.log(network["scale"] / old["scale"]) + old["scale"] ** 2 / (2 * network["scale"] ** 2) - 0.5
        return (
            {"kl_mean": mean, "kl_scale": scale} if per_dimension else {"kl_mean": mean.sum(), "kl_scale": scale.sum()}
        )

    def reference(live, fixed):
        network, eta = live["network"], live["duals"]["temperature"]
        weights = top * importance * np.exp(advantage / fixed["duals"]["temperature"])
        loss = -(weights / weights.sum() * policy_terms(network, continuous)[0]).sum()
        if centered:
            log_prob, entropy = policy_terms(network, continuous)
            loss += log_prob[counted].mean() + kls(network)["kl"] - 0.3 * entropy.mean()
        loss += eta * 0.1 + eta * np.log((importance * np.exp(advantage / eta))[top].mean())
        loss += 0.25 * ((advantage + fixed["network"]["value"][NOW] - network["value"][NOW]) ** 2).mean()
        for name, kl in kls(network).items():
            slack = getattr(config, f"{name}_bound") - kls(fixed["network"])[name]
            loss += (fixed["duals"][name] * kl + live["duals"][name] * slack).sum()
        return loss

    def loss(params):
        return vmpo.vmpo_loss(inputs(params, targets, prepared.batch), config, networks(continuous))

    check(loss, reference, params, ["network", "duals"])


def test_popart_normalises_the_targets_and_keeps_the_values():
    _, params, _, prepared = vmpo_case(continuous=False)
    scale, head, target = (
        prepared.params["popart"],
        prepared.params["network"][VALUE_HEAD],
        prepared.batch.extras["return"],
    )
    value = params["network"]["value"]
    np.testing.assert_allclose([target.mean(), target.std()], [0, 1], atol=1e-5)
    np.testing.assert_allclose(scale.mean + scale.std * (head["w"] * value + head["b"]), value, atol=1e-5)


def test_vmpo_weights_temperature_loss_and_gradient_are_the_same_on_two_devices():
    config, params, targets, prepared = vmpo_case(continuous=False)
    # One sequence holds all of the best steps, so a top half for each device would differ.
    batch = prepared.batch._replace(
        extras=prepared.batch.extras | {"advantage": random.normal(size=(B, T)) + np.array([[5], [0]])}
    )

    def outputs(batch, axis_name):
        step = inputs(params, targets, batch, axis_name=axis_name)
        gradient = jax.grad(
            lambda live: vmpo.vmpo_loss(dataclasses.replace(step, params=live), config, networks()).value
        )(step.params)
        return *vmpo.advantage_weights(step, config, jnp.ones_like(batch.reward)), gradient

    loss, weights, gradient = jax.jit(lambda batch: outputs(batch, None))(batch)
    losses, shares, gradients = jax.pmap(lambda batch: outputs(batch, "x"), "x")(
        jax.tree.map(lambda leaf: leaf[:, None], batch)
    )
    np.testing.assert_allclose(losses, [loss, loss], rtol=1e-5)
    np.testing.assert_allclose(np.asarray(shares)[:, 0], weights, atol=1e-6)
    assert not weights[1].any()
    jax.tree.map(
        lambda one, two: np.testing.assert_allclose(one, np.asarray(two).mean(axis=0), atol=1e-5), gradient, gradients
    )


def test_a_masked_step_does_not_change_vmpos_policy_gradient():
    config, params, targets, prepared = vmpo_case(continuous=False, mask_episode_starts=True, value_cost=0.0)
    extras = prepared.batch.extras
    altered = prepared.batch._replace(
        action=np.where(BATCH.first, (CHOICES + 1) % A, CHOICES),
        extras=extras | {"advantage": jnp.where(BATCH.first, 50.0, extras["advantage"])},
    )
    gradient = jax.jit(
        jax.grad(lambda live, batch: vmpo.vmpo_loss(inputs(live, targets, batch), config, networks()).value)
    )
    jax.tree.map(np.testing.assert_allclose, gradient(params, prepared.batch), gradient(params, altered))


def test_r2d2_loss_and_priorities():
    config = r2d2.R2D2Config(discount=GAMMA, burn_in=1, sequence_length=T - 1, sequence_period=1, n_step=3)
    params, targets, weights = {"q": table()["out"]}, {"q": table()["out"]}, np.array([1.0, 0.3])
    fake = SimpleNamespace(q=lambda q, now, first, state, then=None: (q[now], None if then is None else q[then], ()))

    def squash(x):
        return np.sign(x) * (np.sqrt(np.abs(x) + 1) - 1) + 1e-3 * x

    grid = np.linspace(-30, 30, 600_001)
    bootstrap = np.interp(pick(targets["q"][NEXT], params["q"][NEXT].argmax(axis=-1)), squash(grid), grid)
    target = np.zeros((B, T))
    for row, start in np.ndindex(B, T):
        discount = 1.0
        for time in range(start, min(start + 3, T)):
            target[row, start] += discount * REWARD[row, time]
            discount *= GAMMA * DISCOUNT[row, time]
            if LAST[row, time]:
                break
        target[row, start] += discount * bootstrap[row, time]

    def errors(live):
        return (squash(target) - pick(live["q"][NOW], CHOICES))[:, 1:]

    _, priorities = check(
        lambda params: r2d2.r2d2_loss(inputs(params, targets, BATCH, weights), config, fake),
        lambda live, _: np.mean(weights[:, None] * errors(live) ** 2) / 2,
        params,
        ["q"],
    )
    size = np.abs(errors(params))
    np.testing.assert_allclose(priorities, 0.9 * size.max(axis=1) + 0.1 * size.mean(axis=1), rtol=1e-3)


def test_ppo_does_not_blow_up_advantages_that_hold_only_the_critics_error():
    params = {"network": table()}
    old = {"log_prob": policy_terms(params["network"], False)[0], "value": REWARD, "return": REWARD}

    def policy_gradient(deviation):
        batch = BATCH._replace(extras=old | {"advantage": 3 + deviation * REWARD / REWARD.std()})
        loss = jax.grad(lambda live: ppo.ppo_loss(inputs(live, {}, batch), ppo.PPOConfig(), networks()).value)
        return np.linalg.norm(loss(params)["network"]["out"])

    assert policy_gradient(0.5) == pytest.approx(policy_gradient(50), rel=1e-3)
    assert policy_gradient(1e-3) == pytest.approx(policy_gradient(50) / 100, rel=1e-2)

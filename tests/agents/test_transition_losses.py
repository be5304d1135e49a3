"""The losses on transitions, and their gradients, against each paper's equations."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from paper import KEY, check, huber, inputs, normal_log_prob, pick, project, softmax

from troupe.agents import (
    bc,
    cql,
    crossq,
    crr,
    d4pg,
    ddpg,
    discrete_sac,
    dqn,
    iql,
    mixed_sac,
    mpo,
    sac,
    simba,
    td3,
    td3bc,
)
from troupe.environments.specs.spaces import Space
from troupe.environments.specs.spec import EnvironmentSpec
from troupe.networks import ActionDistribution, Gaussian
from troupe.networks.distributions import Choice
from troupe.replay import Transition

B, A, D, K = 6, 3, 2, 5
random = np.random.default_rng(0)
NOW, NEXT = np.arange(B), np.arange(B) + B  # an observation is a row of the tables
REWARD, DISCOUNT, WEIGHTS = (random.normal(size=B), np.array([0.9, 0.81, 0, 0.9, 0.5, 0.9]), random.uniform(0.2, 1, B))
CHOICES, FORCES = random.integers(A, size=B), random.uniform(-1, 1, (B, D))
NOISE = np.asarray(jax.random.normal(KEY, (B, D)), np.float64)


def tables(**shapes):
    random = np.random.default_rng(1)  # so that a test does not depend on those before it
    return [{name: random.normal(size=shape) for name, shape in shapes.items()} for _ in range(2)]


def ours(loss, config, networks, targets, action):
    batch = Transition(NOW, action, REWARD, DISCOUNT, NEXT, (), NOW)
    return lambda params: loss(inputs(params, targets, batch, WEIGHTS), config, networks)


@pytest.mark.parametrize("name", ["q_learning", "double_q", "munchausen"])
def test_scalar_dqn_losses(name):
    params, targets = tables(q=(2 * B, A))
    config = dqn.DQNConfig(huber_delta=0.7, munchausen_temperature=0.6, munchausen_scale=0.8)
    policy = softmax(targets["q"] / 0.6)
    soft_value = (policy * (targets["q"] - 0.6 * np.log(policy))).sum(axis=1)
    target = {
        "q_learning": REWARD + DISCOUNT * targets["q"][NEXT].max(axis=1),
        "double_q": REWARD + DISCOUNT * pick(targets["q"][NEXT], params["q"][NEXT].argmax(axis=1)),
        "munchausen": REWARD
        + 0.8 * np.clip(0.6 * np.log(pick(policy[NOW], CHOICES)), -1, 0)
        + DISCOUNT * soft_value[NEXT],
    }[name]
    loss = ours(
        getattr(dqn, f"{name}_loss"), config, SimpleNamespace(q=lambda table, row: table[row]), targets, CHOICES
    )
    _, priorities = check(
        loss, lambda live, _: np.mean(WEIGHTS * huber(target - pick(live["q"][NOW], CHOICES), 0.7)), params, ["q"]
    )
    np.testing.assert_allclose(priorities, np.abs(target - pick(params["q"][NOW], CHOICES)), rtol=1e-4)


@pytest.mark.parametrize("name", ["categorical", "double_categorical"])
def test_categorical_losses(name):
    (params, targets), atoms = tables(q=(2 * B, A, K)), np.linspace(-2, 2, K)

    def q(table, row, distribution=False):
        values = jax.nn.softmax(table[row]) @ atoms
        return (values, table[row]) if distribution else values

    chooser = targets if name == "categorical" else params
    best = softmax(targets["q"][NEXT])[NOW, (softmax(chooser["q"][NEXT]) @ atoms).argmax(axis=1)]
    target = np.array([project(REWARD[i] + DISCOUNT[i] * atoms, best[i], atoms) for i in NOW])
    config = dqn.DQNConfig(atoms=K, min_value=-2, max_value=2)
    check(
        ours(getattr(dqn, f"{name}_loss"), config, SimpleNamespace(q=q), targets, CHOICES),
        lambda live, _: -np.mean(WEIGHTS * (target * np.log(softmax(live["q"][NOW, CHOICES]))).sum(axis=1)),
        params,
        ["q"],
    )


def test_quantile_loss():
    params, targets = tables(q=(2 * B, A, K))
    networks = SimpleNamespace(q=lambda table, row, distribution: (table[row].mean(axis=-1), table[row]))
    target = REWARD[:, None] + DISCOUNT[:, None] * targets["q"][NEXT, targets["q"][NEXT].mean(axis=2).argmax(axis=1)]

    def reference(live, _):
        error, fraction = (target[:, None, :] - live["q"][NOW, CHOICES][:, :, None], (np.arange(K)[:, None] + 0.5) / K)
        return np.mean(WEIGHTS * (np.abs(fraction - (error < 0)) * huber(error, 1.0)).mean(axis=2).sum(axis=1))

    check(ours(dqn.quantile_loss, dqn.DQNConfig(atoms=K), networks, targets, CHOICES), reference, params, ["q"])


def q_of(table, row, action, first=None):
    """Critics [N, B, ...] that are quadratic in the action, for NumPy and JAX alike."""
    table, action = table[:first, row], action.reshape(len(row), *[1] * (table.ndim - 3), D)
    return table[..., 0] + (table[..., 1:] * action + action**2).sum(axis=-1)


DETERMINISTIC = SimpleNamespace(
    policy=lambda table, row: jnp.tanh(table[row]), critics=q_of, atoms=np.array([-4.0, -1, 0, 1, 4])
)


def test_ddpg_critic_loss():
    params, targets = tables(policy=(2 * B, D), critic=(1, 2 * B, D + 1))
    target = REWARD + DISCOUNT * q_of(targets["critic"], NEXT, np.tanh(targets["policy"][NEXT]))[0]
    loss = ours(ddpg.critic_loss, ddpg.DDPGConfig(), DETERMINISTIC, targets, FORCES)
    check(
        loss,
        lambda live, _: np.mean(WEIGHTS * (target - q_of(live["critic"], NOW, FORCES)[0]) ** 2),
        params,
        ["critic"],
    )


@pytest.mark.parametrize("clipping", [None, 1.5])
def test_ddpg_policy_follows_the_clipped_action_gradient_though_its_value_is_not_minus_q(clipping):
    params, targets = tables(policy=(2 * B, D), critic=(1, 2 * B, D + 1))
    slope = params["critic"][0, NOW, 1:] + 2 * np.tanh(params["policy"][NOW])
    slope *= np.minimum(1, (clipping or np.inf) / np.linalg.norm(slope, axis=1, keepdims=True))
    loss = ours(ddpg.policy_loss, ddpg.DDPGConfig(dqda_clipping=clipping), DETERMINISTIC, targets, FORCES)
    check(
        loss,
        lambda live, _: -(slope * np.tanh(live["policy"][NOW])).sum() / B,
        params,
        ["policy"],
        value=(slope**2).sum() / 2 / B,
    )


def test_td3_losses_with_smoothing_noise_for_each_example():
    params, targets = tables(policy=(2 * B, D), critic=(2, 2 * B, D + 1))
    config = td3.TD3Config(smoothing_noise=0.6, smoothing_clip=0.5)
    action = np.clip(np.tanh(targets["policy"][NEXT]) + np.clip(0.6 * NOISE, -0.5, 0.5), -1, 1)
    target = REWARD + DISCOUNT * q_of(targets["critic"], NEXT, action).min(axis=0)
    critic, policy = (ours(loss, config, DETERMINISTIC, targets, FORCES) for loss in (td3.critic_loss, td3.policy_loss))
    check(
        critic,
        lambda live, _: (WEIGHTS * (target - q_of(live["critic"], NOW, FORCES)) ** 2).sum() / B,
        params,
        ["critic"],
    )
    check(
        policy, lambda live, _: -q_of(live["critic"], NOW, np.tanh(live["policy"][NOW]))[0].mean(), params, ["policy"]
    )


def test_d4pg_losses():
    (params, targets), atoms = tables(policy=(2 * B, D), critic=(1, 2 * B, K, D + 1)), DETERMINISTIC.atoms
    following = softmax(q_of(targets["critic"], NEXT, np.tanh(targets["policy"][NEXT]))[0])
    target = np.array([project(REWARD[i] + DISCOUNT[i] * atoms, following[i], atoms) for i in NOW])

    def probabilities(live, action):
        return softmax(q_of(live["critic"], NOW, action)[0])

    critic, policy = (
        ours(loss, d4pg.D4PGConfig(), DETERMINISTIC, targets, FORCES) for loss in (d4pg.critic_loss, d4pg.policy_loss)
    )
    check(
        critic,
        lambda live, _: -np.mean(WEIGHTS * (target * np.log(probabilities(live, FORCES))).sum(axis=1)),
        params,
        ["critic"],
    )
    check(
        policy, lambda live, _: -np.mean(probabilities(live, np.tanh(live["policy"][NOW])) @ atoms), params, ["policy"]
    )


def gaussian(table, row):
    return Gaussian(table[row, :D], jnp.exp(table[row, D:] / 3))


def sample(table, row, noise=NOISE):
    loc, scale = table[row, :D], np.exp(table[row, D:] / 3)
    raw = loc + scale * noise
    return np.tanh(raw), normal_log_prob(raw, loc, scale) - np.log(1 - np.tanh(raw) ** 2).sum(axis=1)


def test_sac_losses():
    params, targets = tables(policy=(2 * B, 2 * D), critic=(2, 2 * B, D + 1), log_temperature=())
    alpha, networks = np.exp(params["log_temperature"]), SimpleNamespace(policy=gaussian, critics=q_of)

    def critic(live, fixed):
        action, log_prob = sample(fixed["policy"], NEXT)
        target = REWARD + DISCOUNT * (q_of(targets["critic"], NEXT, action).min(axis=0) - alpha * log_prob)
        return (WEIGHTS * (target - q_of(live["critic"], NOW, FORCES)) ** 2).sum() / 2 / B

    def policy(live, fixed):
        action, log_prob = sample(live["policy"], NOW)
        return np.mean(alpha * log_prob - q_of(fixed["critic"], NOW, action).min(axis=0))

    def temperature(live, fixed):
        return -live["log_temperature"] * np.mean(sample(fixed["policy"], NOW)[1] - D)

    for reference, group in ((critic, "critic"), (policy, "policy"), (temperature, "log_temperature")):
        loss = getattr(sac, f"{reference.__name__}_loss")
        check(ours(loss, sac.SACConfig(), networks, targets, FORCES), reference, params, [group])


def test_td3bcs_policy_loss_scales_the_value_by_a_size_that_carries_no_gradient():
    params, targets = tables(policy=(2 * B, D), critic=(2, 2 * B, D + 1))

    def reference(live, fixed):
        q, same_q = (q_of(each["critic"], NOW, np.tanh(each["policy"][NOW]))[0] for each in (live, fixed))
        return np.mean((np.tanh(live["policy"][NOW]) - FORCES) ** 2) - 2.5 * q.mean() / np.abs(same_q).mean()

    check(ours(td3bc.policy_loss, td3bc.TD3BCConfig(), DETERMINISTIC, targets, FORCES), reference, params, ["policy"])


def test_cqls_loss_estimates_the_soft_maximum_from_the_policys_and_uniform_actions():
    params, targets = tables(policy=(2 * B, 2 * D), critic=(2, 2 * B, D + 1))
    next_key, policy_key, uniform_key = jax.random.split(KEY, 3)
    config = cql.CQLConfig(conservatism=0.7, softness=0.5, action_samples=3)

    def drawn(row, key):
        return sample(params["policy"], row, np.asarray(jax.random.normal(key, (B, D)), float))

    tried = [drawn(NOW, key) for key in jax.random.split(policy_key, 3)]
    tried += [(np.float64(each), np.log(1 / 4)) for each in jax.random.uniform(uniform_key, (3, B, D), minval=-1.0)]
    target = REWARD + DISCOUNT * q_of(targets["critic"], NEXT, drawn(NEXT, next_key)[0]).min(axis=0)

    def reference(live, _):
        integral = np.mean([np.exp(q_of(live["critic"], NOW, a) / 0.5 - log_density) for a, log_density in tried], 0)
        q = q_of(live["critic"], NOW, FORCES)
        return (WEIGHTS * ((target - q) ** 2 / 2 + 0.7 * (0.5 * np.log(integral) - q))).sum() / B

    networks = SimpleNamespace(policy=gaussian, critics=q_of)
    check(ours(cql.critic_loss, config, networks, targets, FORCES), reference, params, ["critic"])


def test_cqls_loss_for_discrete_actions_sums_exactly():
    params, targets = tables(policy=(2 * B, A), critic=(2, 2 * B, A))
    target = REWARD + DISCOUNT * (softmax(params["policy"]) * targets["critic"].min(axis=0)).sum(axis=1)[NEXT]

    def reference(live, _):
        q, soft = live["critic"][:, NOW, CHOICES], 0.5 * np.log(np.exp(live["critic"][:, NOW] / 0.5).sum(axis=-1))
        return (WEIGHTS * ((target - q) ** 2 / 2 + 0.7 * (soft - q))).sum() / B

    networks = SimpleNamespace(
        policy=lambda table, row: SimpleNamespace(parts=Choice(table[row, None])), critics=lambda q, row: q[:, row]
    )
    loss = ours(cql.discrete_critic_loss, cql.CQLConfig(conservatism=0.7, softness=0.5), networks, targets, CHOICES)
    check(loss, reference, params, ["critic"])


def test_simba_losses():
    params, targets = tables(policy=(2 * B, 2 * D), critic=(2, 2 * B, D + 1, K), log_temperature=())
    alpha, atoms = np.exp(params["log_temperature"]) / 4, np.linspace(-2, 2, K)
    params["log_temperature"] = np.log(alpha)

    def logits(table, row, action):
        return table[:, row, D] + (table[:, row, :D] * action[..., None]).sum(axis=2)

    def critic(live, fixed):
        action, log_prob = sample(fixed["policy"], NEXT)
        both, total = softmax(logits(targets["critic"], NEXT, action)), 0
        for i in NOW:
            lower = min(both[:, i], key=lambda probabilities: probabilities @ atoms)
            target = project(REWARD[i] + DISCOUNT[i] * (atoms - alpha * log_prob[i]), lower, atoms)
            total -= WEIGHTS[i] * (target * np.log(softmax(logits(live["critic"], NOW, FORCES)[:, i]))).sum()
        return total / B

    def policy(live, fixed):
        action, log_prob = sample(live["policy"], NOW)
        return np.mean(alpha * log_prob - (softmax(logits(fixed["critic"], NOW, action)) @ atoms).min(axis=0))

    networks = SimpleNamespace(policy=gaussian, critics=logits, atoms=jnp.asarray(atoms))
    for reference in (critic, policy):
        loss = getattr(simba, f"{reference.__name__}_loss")
        check(ours(loss, simba.SimbaConfig(), networks, targets, FORCES), reference, params, [reference.__name__])


def test_sac_losses_for_two_choices_and_a_force():
    params, targets = tables(policy=(2 * B, 2 * D + 5), critic=(2, 2 * B, D + 1, 6), log_temperature=(2,))
    spaces = {"force": Space.of("Box", (D,), "f", -1, 1), "gears": Space.of("MultiDiscrete", (2,), int, 0, [1, 2])}
    action, alphas = {"force": FORCES, "gears": np.stack([NOW % 2, CHOICES], 1)}, np.exp(params["log_temperature"])

    def values(table, row, force):
        return table[:, row, D] + (table[:, row, :D] * force[..., None]).sum(axis=2)

    def parts(table, row):
        force, log_prob = sample(table[:, : 2 * D], row)
        first, second = softmax(table[row, -5:-3]), softmax(table[row, -3:])
        entropy = -(first * np.log(first)).sum(1) - (second * np.log(second)).sum(1)
        return force, first, second, np.stack([entropy, -log_prob], 1)

    def soft_value(policy, critics, row):
        force, first, second, entropies = parts(policy, row)
        q = values(critics, row, force).min(axis=0)
        return (
            sum(first[:, i] * second[:, j] * q[:, 3 * i + j] for i in range(2) for j in range(3)) + entropies @ alphas
        )

    def critic(live, fixed):
        target = REWARD + DISCOUNT * soft_value(fixed["policy"], targets["critic"], NEXT)
        return (
            (WEIGHTS * (target - values(live["critic"], NOW, FORCES)[:, NOW, 3 * (NOW % 2) + CHOICES]) ** 2).sum()
            / 2
            / B
        )

    def policy(live, fixed):
        return -soft_value(live["policy"], fixed["critic"], NOW).mean()

    def temperature(live, fixed):
        return live["log_temperature"] @ (parts(fixed["policy"], NOW)[3].mean(axis=0) - [0.3 * np.log(6), -D])

    def mixed(table, row):
        return mixed_sac.MixedPolicy([table[row, -5:-3], table[row, -3:]], gaussian(table[:, : 2 * D], row))

    networks = mixed_sac.MixedSACNetworks(mixed, values, EnvironmentSpec(None, spaces))
    for reference, group in ((critic, "critic"), (policy, "policy"), (temperature, "log_temperature")):
        loss = getattr(mixed_sac, f"{reference.__name__}_loss")
        check(ours(loss, sac.SACConfig(), networks, targets, action), reference, params, [group])


def test_crossq_values_both_steps_in_one_batch_and_lets_no_gradient_through_its_target():
    params, _ = tables(policy=(2 * B, 2 * D), critic=(2, 2 * B, D + 1), log_temperature=())

    def centred(table, row, action):  # as batch norm would, it lets each row depend on the others
        q = q_of(table, row, action)
        return q - q.mean(axis=1, keepdims=True)

    action, log_prob = sample(params["policy"], NEXT)
    both = (np.concatenate([NOW, NEXT]), np.concatenate([FORCES, action]))
    following = centred(params["critic"], *both)[:, B:].min(axis=0)
    target = REWARD + DISCOUNT * (following - np.exp(params["log_temperature"]) * log_prob)
    check(
        ours(crossq.critic_loss, crossq.CrossQConfig(), SimpleNamespace(policy=gaussian, critics=centred), {}, FORCES),
        lambda live, _: (WEIGHTS * (target - centred(live["critic"], *both)[:, :B]) ** 2).sum() / 2 / B,
        params,
        ["critic"],
    )


STOCHASTIC = SimpleNamespace(policy=lambda table, row: ActionDistribution(gaussian(table, row)), critics=q_of)
CATEGORICAL = SimpleNamespace(policy=lambda table, row: ActionDistribution(Choice(table[row, None, :A])))


def log_likelihood(table):
    return normal_log_prob(FORCES, table[NOW, :D], np.exp(table[NOW, D:] / 3))


@pytest.mark.parametrize(
    ("loss", "networks", "action", "reference"),
    [
        (bc.log_likelihood_loss, STOCHASTIC, FORCES, lambda table: -log_likelihood(table)),
        (bc.log_likelihood_loss, CATEGORICAL, CHOICES, lambda table: -np.log(pick(softmax(table[NOW, :A]), CHOICES))),
        (bc.squared_error_loss, STOCHASTIC, FORCES, lambda table: (table[NOW, :D] - FORCES) ** 2),
        (
            bc.squared_error_loss,
            CATEGORICAL,
            CHOICES,
            lambda table: ((softmax(table[NOW, :A]) - np.eye(A)[CHOICES]) ** 2).sum(axis=1),
        ),
    ],
)
def test_bc_losses(loss, networks, action, reference):
    params, _ = tables(policy=(2 * B, 2 * D))
    check(
        ours(loss, bc.BCConfig(), networks, {}, action),
        lambda live, _: reference(live["policy"]).mean(),
        params,
        ["policy"],
    )


@pytest.mark.parametrize("weighting", ["exp", "binary"])
def test_crr_losses(weighting):
    params, targets = tables(policy=(2 * B, 2 * D), critic=(1, 2 * B, D + 1))
    params["critic"][0, NOW, 1:] = 2 * FORCES * (-1) ** NOW[:, None]  # so that advantages have both signs
    config = crr.CRRConfig(weighting=weighting, action_samples=3, temperature=0.5, max_weight=1.5)
    unit = ActionDistribution(Gaussian(jnp.zeros((B, D)), jnp.ones((B, D))))
    draws = [np.asarray(unit.sample(key), np.float64) for key in jax.random.split(KEY, 3)]

    def value(of, row):
        loc, scale = of["policy"][row, :D], np.exp(of["policy"][row, D:] / 3)
        return np.mean([q_of(of["critic"], row, np.clip(loc + scale * draw, -1, 1))[0] for draw in draws], axis=0)

    target, advantage = (
        REWARD + DISCOUNT * value(targets, NEXT),
        q_of(params["critic"], NOW, FORCES)[0] - value(params, NOW),
    )
    weights = advantage > 0 if weighting == "binary" else np.minimum(np.exp(advantage / 0.5), 1.5)
    critic, policy = (ours(loss, config, STOCHASTIC, targets, FORCES) for loss in (crr.critic_loss, crr.policy_loss))
    check(critic, lambda live, _: np.mean((target - q_of(live["critic"], NOW, FORCES)[0]) ** 2), params, ["critic"])
    check(policy, lambda live, _: -np.mean(weights * log_likelihood(live["policy"])), params, ["policy"])


def test_iql_losses():
    params, targets = tables(policy=(2 * B, 2 * D), critic=(2, 2 * B, D + 1), value=2 * B)
    config = iql.IQLConfig(expectile=0.8, temperature=0.5, max_weight=1.5)
    networks = SimpleNamespace(**vars(STOCHASTIC), value=lambda table, row: table[row])
    q = q_of(targets["critic"], NOW, FORCES).min(axis=0)
    params["value"][NOW] = q + np.linspace(-1, 1, B)  # so that errors have both signs, and some weights are capped

    def value(live, _):
        error = q - live["value"][NOW]
        return np.mean(WEIGHTS * np.abs(0.8 - (error < 0)) * error**2)

    def policy(live, fixed):
        return -np.mean(
            WEIGHTS * np.minimum(np.exp((q - fixed["value"][NOW]) / 0.5), 1.5) * log_likelihood(live["policy"])
        )

    def critic(live, fixed):
        return (WEIGHTS * (REWARD + DISCOUNT * fixed["value"][NEXT] - q_of(live["critic"], NOW, FORCES)) ** 2).sum() / B

    for reference in (value, policy, critic):
        name = reference.__name__
        check(ours(getattr(iql, f"{name}_loss"), config, networks, targets, FORCES), reference, params, [name])


def every_value(table, row):
    return table[:, row]


def test_discrete_sac_losses():
    params, targets = tables(policy=(2 * B, A), critic=(2, 2 * B, A), log_temperature=())
    spec, alpha = SimpleNamespace(num_actions=A, has_mask=False), np.exp(params["log_temperature"])
    networks = SimpleNamespace(policy=CATEGORICAL.policy, critics=every_value, spec=spec)

    def critic(live, fixed):
        chances = softmax(fixed["policy"][NEXT])
        value = (chances * (targets["critic"][:, NEXT].min(axis=0) - alpha * np.log(chances))).sum(axis=1)
        return (WEIGHTS * (REWARD + DISCOUNT * value - live["critic"][:, NOW, CHOICES]) ** 2).sum() / 2 / B

    def policy(live, fixed):
        chances = softmax(live["policy"][NOW])
        return (chances * (alpha * np.log(chances) - fixed["critic"][:, NOW].min(axis=0))).sum() / B

    def temperature(live, fixed):
        chances = softmax(fixed["policy"][NOW])
        return -live["log_temperature"] * (chances * (np.log(chances) + 0.4 * np.log(A))).sum() / B

    for reference, group in ((critic, "critic"), (policy, "policy"), (temperature, "log_temperature")):
        loss, config = getattr(discrete_sac, f"{reference.__name__}_loss"), sac.SACConfig(target_entropy_share=0.4)
        check(ours(loss, config, networks, targets, CHOICES), reference, params, [group])


def softplus(raw):
    return np.log(1 + np.exp(raw))


def lagrangian(raw, kl, bound, live, fixed):
    """The multiplier and the policy each take the other as fixed."""
    return softplus(raw(fixed)) * kl(live) + softplus(raw(live)) * (bound - kl(fixed))


def check_mpo(networks, action, params, targets, q, shares, log_likelihoods, kls, excess=0.0):
    """`q(row)`, `shares(row)` and `excess` are [candidates, B]."""
    config = mpo.MPOConfig(action_samples=K, value_samples=K, temperature_bound=0.2, excess_cost=0.7)
    prior = shares(NOW) * np.exp(-0.7 * excess)
    prior /= prior.sum(axis=0)

    def critic(live, _):
        taken = live["critic"][0, NOW, action] if networks.is_discrete else q_of(live["critic"], NOW, action)[0]
        return np.mean(WEIGHTS * (REWARD + DISCOUNT * (shares(NEXT) * q(NEXT)).sum(axis=0) - taken) ** 2)

    def policy(live, fixed):
        eta, held = (softplus(of["raw_duals"]["temperature"]) for of in (live, fixed))
        weights = prior * np.exp(q(NOW) / held)
        total = -(weights / weights.sum(axis=0) * log_likelihoods(live)).sum() / B
        total += eta * 0.2 + eta * np.log((prior * np.exp(q(NOW) / eta)).sum(axis=0)).mean()
        for name, kl in kls.items():
            bound = getattr(config, f"{name}_bound")
            total += lagrangian(lambda of, name=name: of["raw_duals"][name][0], kl, bound, live, fixed)
        return total

    params["raw_duals"] = {"temperature": np.array(-0.3)} | {
        name: np.array([0.4 - place]) for place, name in enumerate(kls)
    }
    check(ours(mpo.critic_loss, config, networks, targets, action), critic, params, ["critic"])
    check(ours(mpo.policy_loss, config, networks, targets, action), policy, params, ["policy", "raw_duals"])


def test_mpo_losses_for_discrete_actions():
    params, targets = tables(policy=(2 * B, A), critic=(1, 2 * B, A))
    old = softmax(targets["policy"])
    check_mpo(
        SimpleNamespace(policy=CATEGORICAL.policy, critics=every_value, is_discrete=True),
        CHOICES,
        params,
        targets,
        q=lambda row: targets["critic"][0, row].T,
        shares=lambda row: old[row].T,
        log_likelihoods=lambda live: np.log(softmax(live["policy"][NOW])).T,
        kls={"kl": lambda of: (old[NOW] * np.log(old[NOW] / softmax(of["policy"][NOW]))).sum() / B},
    )


def test_mpo_losses_for_continuous_actions_with_mean_and_scale_fitted_apart():
    params, targets = tables(policy=(2 * B, 2 * D), critic=(1, 2 * B, D + 1))
    draws = np.asarray(jax.random.normal(KEY, (K, B, D)), np.float64)

    def loc(of, row=NOW):
        return of["policy"][row, :D]

    def scale(of, row=NOW):
        return np.exp(of["policy"][row, D:] / 3)

    def actions(row):
        return loc(targets, row) + scale(targets, row) * draws

    def kl_scale(of):
        ratio = scale(targets) / scale(of)
        return (ratio**2 / 2 - np.log(ratio) - 0.5).sum() / B

    excess = (np.maximum(np.abs(actions(NOW)) - 1, 0) ** 2).sum(axis=-1)
    assert excess.any()
    check_mpo(
        SimpleNamespace(**vars(STOCHASTIC), is_discrete=False),
        FORCES,
        params,
        targets,
        q=lambda row: np.array([q_of(targets["critic"], row, np.clip(each, -1, 1))[0] for each in actions(row)]),
        shares=lambda row: np.full((K, B), 1 / K),
        log_likelihoods=lambda live: (
            normal_log_prob(actions(NOW), loc(live), scale(targets))
            + normal_log_prob(actions(NOW), loc(targets), scale(live))
        ),
        kls={
            "kl_mean": lambda of: (((loc(of) - loc(targets)) / scale(targets)) ** 2).sum() / 2 / B,
            "kl_scale": kl_scale,
        },
        excess=excess,
    )

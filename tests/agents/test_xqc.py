"""XQC's loss and layers, against values worked out in NumPy."""

import jax
import numpy as np
from kit import flags, plan_of, small, summary_of
from paper import KEY, inputs, project, softmax

from troupe.agents import xqc
from troupe.cli.main import main
from troupe.experiments import load_policy
from troupe.networks import squashed_sample
from troupe.networks.network import for_training
from troupe.replay import Transition


def test_it_learns_and_the_weights_of_its_hidden_layers_keep_unit_length():
    assert main(["train", "xqc", *flags(small("xqc", steps=1600)), "--out=run", "--quiet"]) == 0
    assert summary_of("run")["eval_return"] > 7
    params = load_policy("run").params()
    hidden = [each["w"] for name in ("policy", "critic") for key, each in params[name].items() if "spherical" in key]
    assert len(hidden) == 1 + 2
    np.testing.assert_allclose(np.concatenate([np.linalg.norm(each, axis=0) for each in hidden]), 1, atol=1e-5)


def logits_of(params, critic, x):
    """Normalises by the statistics of all of `x`."""

    def layer(kind, index):
        return jax.tree.map(np.asarray, params[kind + (f"_{index}" if index else "")])

    def batch_norm(x, own):
        return (x - x.mean(axis=0)) / np.sqrt(x.var(axis=0) + 1e-3) * own["scale"] + own["offset"]

    x = batch_norm(x, layer("batch_renorm", 2 * critic)) @ layer("spherical", critic)["w"]
    head = layer("linear", critic)
    return np.maximum(batch_norm(x, layer("batch_renorm", 2 * critic + 1)), 0) @ head["w"] + head["b"]


def test_the_critics_loss_bootstraps_from_the_lower_target_with_both_steps_in_one_batch():
    plan, random = plan_of("xqc", critics=2, hidden_sizes=[5], atoms=7, max_value=3), np.random.default_rng(0)
    networks, atoms = plan.agent.networks, np.linspace(-3, 3, 7)

    def drawn(network):
        start = network.init(KEY)
        moved = jax.tree.map(lambda leaf: leaf + random.normal(size=leaf.shape).astype("f") / 2, start)
        return moved | {"~state": start["~state"]}

    policy, critic, target = drawn(networks.policy), drawn(networks.critics), drawn(networks.critics)
    seen, action, following = random.uniform(-1, 1, (3, 6, 1)).astype("f")
    reward, discount, weights = random.normal(size=6), np.array([0.9, 0.9, 0, 0.81, 0.9, 0.9]), random.random(6)
    params = {"policy": policy, "critic": for_training(critic, KEY), "log_temperature": np.log(0.3)}
    step = inputs(params, {"critic": target}, Transition(seen, action, reward, discount, following, (), 0), weights)

    next_action, log_prob = map(np.asarray, squashed_sample(networks.policy(policy, following), KEY))
    both = np.block([[seen, action], [following, next_action]])
    futures = [softmax(logits_of(target, each, both)[6:]) for each in range(2)]
    assert len({np.argmin([each[row] @ atoms for each in futures]) for row in range(6)}) == 2
    expected = 0
    for row in range(6):
        lower = min((each[row] for each in futures), key=lambda chances: chances @ atoms)
        wanted = project(reward[row] + discount[row] * (atoms - 0.3 * log_prob[row]), lower, atoms)
        for each in range(2):
            expected -= weights[row] * wanted @ np.log(softmax(logits_of(critic, each, both)[row])) / 6
    np.testing.assert_allclose(xqc.critic_loss(step, plan.config, networks).value, expected, rtol=1e-4)

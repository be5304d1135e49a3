"""SimbaV2's networks. Its losses are in test_transition_losses.py."""

import jax
import numpy as np
from kit import flags, plan_of, small, summary_of, train_small

from troupe.cli.main import main
from troupe.experiments import load_policy


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def test_it_learns_and_its_weights_stay_on_the_sphere():
    assert main(["train", "simba", *flags(small("simba", steps=1600)), "--out=run", "--quiet"]) == 0
    assert summary_of("run")["eval_return"] > 7
    params = load_policy("run").params()
    matrices = [leaf for leaf in jax.tree.leaves([params["policy"], params["critic"]]) if leaf.ndim == 2]
    assert len(matrices) == 7 + 2 * 5
    np.testing.assert_allclose(np.concatenate([np.linalg.norm(each, axis=0) for each in matrices]), 1, atol=1e-5)


def layers(params, kind, array, count):
    return [np.asarray(params[kind + (f"_{index}" if index else "")][array]) for index in range(count)]


def test_a_critic_follows_the_papers_equations_once_its_scalers_have_moved():
    """At the start, each scaler is one number for all features, which the next normalisation would cancel.

    So every parameter is moved by a step of one size, as Adam moves it. How far that moves a scaler's effect depends on
    both its first value and the scale at which it is stored.
    """
    width, draw = 16, np.random.default_rng(0)
    critics = plan_of("simba", critics=1, hidden_sizes=[width, width]).agent.networks.critics
    start = critics.init(jax.random.key(0))
    steps = jax.tree.map(lambda leaf: draw.choice([-0.1, 0.1], leaf.shape).astype("f"), start)
    params = jax.tree.map(np.add, start, steps)
    w, moved = layers(params, "spherical", "w", 7), iter(layers(steps, "gain", "scale", 6))

    def scaler(init, scale):
        return init / scale * (scale + next(moved))

    x = unit(unit(np.array([0.7, -0.2, 3])) @ w[0] * scaler(np.sqrt(2 / width), np.sqrt(2 / width)))
    for first, second in (w[1:3], w[3:5]):
        hidden = x @ first * scaler(np.sqrt(2 / (4 * width)), np.sqrt(2 / (4 * width)))
        x = unit(x + scaler(1 / 3, 1 / np.sqrt(width)) * (unit(np.maximum(hidden, 0) @ second) - x))
    logits = (x @ w[5] * scaler(1, 1)) @ w[6] + steps["bias"]["b"]
    observation, action = np.array([[0.7]], "f"), np.array([[-0.2]], "f")
    np.testing.assert_allclose(critics(params, observation, action)[0, 0], logits, atol=1e-5)


def test_blocks_of_two_widths_are_refused(refused):
    with refused("must repeat one width"):
        train_small("simba", hidden_sizes=[8, 4])

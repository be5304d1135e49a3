"""Noisy layers and batch renormalisation, against their papers."""

import jax
import numpy as np
import pytest

from troupe.networks import Network, linear_head, noisy_layers
from troupe.networks.network import STATE, Training
from troupe.networks.renormalization import BatchRenorm

KEY = jax.random.key(0)


def noisy(x, key=None):
    with noisy_layers(0.5, key):
        return linear_head(x, 3)


NOISY = Network(noisy, np.zeros((1, 4), np.float32))


def test_a_noisy_layer_has_the_mean_and_variance_of_factorised_noise_and_draws_for_each_row():
    params, x = NOISY.init(KEY), np.array([[1.0, -2.0, 0.5, 0.0]], np.float32)
    layer = params["linear"]
    np.testing.assert_allclose(layer["w_noise"], 0.5 / np.sqrt(4))
    layer["w_noise"] = np.random.default_rng(0).uniform(0, 1, (4, 3)).astype(np.float32)
    outputs, square = NOISY(params, x.repeat(40_000, axis=0), KEY), np.sqrt(2 / np.pi)  # E|ε|, the variance of f(ε)
    np.testing.assert_allclose(NOISY(params, x), x @ layer["w"] + layer["b"], rtol=1e-5)
    np.testing.assert_allclose(outputs.mean(axis=0), NOISY(params, x)[0], atol=0.04)
    variance = square * (square * x[0] ** 2 @ layer["w_noise"] ** 2 + layer["b_noise"] ** 2)
    np.testing.assert_allclose(outputs.var(axis=0), variance, rtol=0.05)


def test_any_loss_that_trains_a_noisy_layer_trains_its_deviations():
    def loss(params):
        return (NOISY({**params, STATE: Training({}, KEY)}, np.ones((8, 4), np.float32)) ** 2).sum()

    assert all(leaf.all() for leaf in jax.tree.leaves(jax.grad(loss)(NOISY.init(KEY))))


@pytest.mark.parametrize("passes", [500, 100_000])
def test_renormalisation_is_batch_norm_at_first_and_then_follows_the_running_statistics_within_limits(passes):
    network = Network(lambda x: BatchRenorm()(x), np.zeros((1, 3), np.float32))
    x = (np.random.default_rng(0).normal(size=(64, 3)) * [1.5, 9.0, 1.0] + [1.0, 0.0, 20.0]).astype(np.float32)
    running = {"mean": np.full(3, 0.5, np.float32), "variance": np.ones(3, np.float32), "passes": np.float32(passes)}
    params = network.init(KEY) | {STATE: {"batch_renorm": running}}
    own_std, std = np.sqrt(x.var(axis=0) + 1e-3), np.sqrt(1.001)
    r, d = (np.clip(own_std / std, 1 / 3, 3), np.clip((x.mean(axis=0) - 0.5) / std, -5, 5)) if passes > 500 else (1, 0)

    def train(x):
        held = Training(params[STATE], KEY)
        return network(params | {STATE: held}, x), held.state["batch_renorm"]

    outputs, state = train(x)
    np.testing.assert_allclose(outputs, (x - x.mean(axis=0)) / own_std * r + d, atol=1e-4)
    np.testing.assert_allclose(state["mean"], 0.99 * 0.5 + 0.01 * x.mean(axis=0), rtol=1e-4)
    np.testing.assert_allclose(state["variance"], 0.99 + 0.01 * x.var(axis=0), rtol=1e-4)
    np.testing.assert_allclose(network(params, x), (x - 0.5) / std, atol=1e-4)
    np.testing.assert_allclose(jax.grad(lambda x: train(x)[0].sum())(x), 0, atol=1e-4)  # r and d carry no gradient

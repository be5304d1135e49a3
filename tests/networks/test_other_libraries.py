"""Networks written in Flax and Equinox."""

import re
from pathlib import Path

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import modules
import numpy as np
import onnxruntime
import pytest
from flax import linen, nnx
from kit import as_on_an_accelerator, assert_trees_close, plan_of, some_of, summary_of, train_small, troupe

from troupe.experiments import export_policy, load_policy, resume
from troupe.learners import LossInputs
from troupe.networks import Network, from_module, linear_head
from troupe.networks.network import STATE, Training
from troupe.replay import Transition

STATEFUL = ["StatefulLinen", "StatefulNNX", "StatefulEquinox"]
X = np.random.default_rng(0).normal(3, 2, (64, 2)).astype(np.float32)


@pytest.mark.slow
def test_a_linen_module_is_named_on_the_command_line():
    result = troupe("train", "ppo", "--env", "toys:Cue", "--network", "modules:wide", "--steps", "4096", "--out", "run")
    assert result.returncode == 0, result.stderr
    assert summary_of("run")["eval_return"] == 8


def test_equal_weights_give_equal_losses_and_gradients_in_every_library():
    draw = np.random.default_rng(0)
    shapes = {"first": (1, 6), "second": (6, 5), "linear": (5, 2)}
    layers = {name: (draw.normal(size=shape), draw.normal(size=shape[1])) for name, shape in shapes.items()}
    seen = draw.normal(size=(2, 8, 1)).astype(np.float32)
    batch = Transition(seen[0], np.arange(8) % 2, np.ones(8), np.full(8, 0.9), seen[1], (), np.zeros(8))

    def loss_and_gradients(network):
        plan = plan_of("dqn", network=f"modules:{network}")

        def loss(layers):
            def fill(path, _):
                *_, layer, name = jax.tree_util.keystr(path, simple=True, separator="/").split("/")
                matrix, bias = layers[layer]
                return {"w": matrix, "kernel": matrix, "weight": matrix.T, "b": bias, "bias": bias}[name]

            params = {"q": jax.tree.map_with_path(fill, plan.layouts["q"].shapes)}
            step = LossInputs(params, jax.lax.stop_gradient(params), batch, jnp.ones(8), jax.random.key(0), 0, 0.0)
            return plan.agent.objectives["q"].loss(step, plan.config, plan.agent.networks).value

        return jax.jit(jax.value_and_grad(loss))(layers)

    expected = loss_and_gradients("in_haiku")
    assert all(np.abs(leaf).max() > 0 for leaf in jax.tree.leaves(expected))
    for network in ("InLinen", "InNNX", "InEquinox"):
        assert_trees_close(loss_and_gradients(network), expected)


@pytest.mark.parametrize("name", STATEFUL)
def test_a_whole_network_drops_units_and_tracks_statistics_only_while_it_trains(name):
    network = Network(getattr(modules, name), X[:1])
    params = network.init(jax.random.key(0))
    training = Training(params[STATE], jax.random.key(1))
    first, second, *_ = (network({**params, STATE: training}, X) for _ in range(60))
    is_active = (first > 0) | (second > 0)
    assert 0.1 < ((first > 0) != (second > 0)).sum() / is_active.sum() < 0.3, "each call has its own dropout"
    assert ((first > 0) == (second > 0)).all(axis=1).mean() < 0.9 and 0.3 < is_active.mean() < 0.7
    acting = network({**params, STATE: training.state}, X)
    np.testing.assert_allclose(np.where(first > 0, first * 0.9, acting), acting, atol=0.05)
    np.testing.assert_allclose(network({**params, STATE: training.state}, X[:1]), acting[:1], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "env"),
    some_of(
        [(name, env) for name in STATEFUL for env in ("toys:Cue", "pure_toys:Cue")],
        lambda name, env: (name, env) in (("StatefulNNX", "pure_toys:Cue"), ("StatefulEquinox", "toys:Cue")),
    ),
)
def test_a_module_with_state_learns_resumes_warm_starts_and_exports(name, env):
    settings = {"env": env, "network": f"modules:{name}"}
    assert train_small("dqn", **settings, steps=800, out="run").eval_return == 8
    policy, cues = load_policy("run"), np.array([[-1], [1]], np.float32)
    assert any(np.abs(leaf).max() > 0 for path, leaf in jax.tree.leaves_with_path(policy.params()["q"][STATE]))
    session = onnxruntime.InferenceSession(export_policy("run", "policy.onnx"))
    np.testing.assert_array_equal(session.run(["action"], {"observation": cues})[0], policy(cues))
    assert Path(export_policy("run", "policy.jax")).exists()
    warm = train_small("dqn", env=env, init_from="run", steps=8, min_replay_size=1000, out="warm")
    np.testing.assert_array_equal(load_policy(warm).action_values(cues), policy.action_values(cues))
    assert resume("run", steps=900, quiet=True).eval_return == 8


def test_each_critic_and_each_call_inside_a_haiku_function_has_weights_of_its_own():
    def mixed(observation):
        return linear_head(from_module(modules.InNNX)(from_module(linen.Dense(3))(observation)), 4)

    critic = plan_of("td3", network=mixed).agent.networks.critics.init(jax.random.key(0))
    assert {"linen", "linen_1", "nnx", "nnx_1"} < critic.keys()
    assert not np.allclose(critic["nnx"]["first/kernel"], critic["nnx_1"]["first/kernel"])


@pytest.mark.parametrize(
    ("network", "words"),
    [
        (modules.Weightless, "Weightless has no trainable parameter"),
        (linen.Dense, "name an instance"),
        (nnx.Linear, "NAME(observation, rngs=...)"),
        (modules.InEquinox(X[0], jax.random.key(0)), "Name its class"),
    ],
    ids=["weightless", "linen", "nnx", "instance"],
)
def test_a_module_that_cannot_be_made_or_trained_is_named(network, words, refused):
    with refused(words):
        plan_of("dqn", network=network)


def scanned_linen_dropout(stream, split):
    class Step(linen.Module):
        @linen.compact
        def __call__(self, carry, _, train):
            return carry, linen.Dropout(0.5, deterministic=not train, rng_collection=stream)(carry)

    class Scanned(linen.Module):
        @linen.compact
        def __call__(self, x, train):
            steps = linen.scan(Step, split_rngs=split, in_axes=(0, linen.broadcast), out_axes=1)
            return steps()(linen.Dense(4)(x), jnp.arange(3), train)[1]

    return Scanned


class ScannedNNX(nnx.Module):
    def __init__(self, x, rngs):
        self.layer, self.drop = nnx.Linear(x.shape[-1], 4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        features = self.layer(x)

        @nnx.scan(in_axes=nnx.Carry, out_axes=(nnx.Carry, 1), length=3)
        def steps(drop):
            return drop, drop(features)

        return steps(self.drop)[1]


class SplitNNX(ScannedNNX):
    def __call__(self, x):
        @nnx.split_rngs(splits=3)
        @nnx.scan(in_axes=(nnx.StateAxes({nnx.RngState: 0, ...: None}), nnx.Carry), out_axes=(nnx.Carry, 1))
        def steps(drop, features):
            return features, drop(features)

        return steps(self.drop, self.layer(x))[1]


@pytest.mark.parametrize(
    "module",
    [
        scanned_linen_dropout("dropout", {"params": False, "dropout": True}),
        scanned_linen_dropout("noise", {"params": False, "noise": True}),
        scanned_linen_dropout("noise", {"noise": True}),
        ScannedNNX,
        SplitNNX,
    ],
    ids=["linen", "linen_own_stream", "linen_own_stream_alone", "nnx_carried", "nnx_split"],
)
def test_each_step_of_a_scan_has_its_own_dropout_mask_and_acting_has_none(module):
    network = Network(module, X[:1])
    params = jax.jit(network.init)(jax.random.key(0))
    masks = network({**params, STATE: Training(params[STATE], jax.random.key(1))}, X) == 0
    assert 0.35 < (masks[:, 0] != masks[:, 1]).mean() < 0.65
    assert (network(params, X) != 0).all()


def test_an_nnx_module_that_draws_random_numbers_to_act_is_refused(refused):
    class Noisy(ScannedNNX):
        def __call__(self, x):
            return self.drop(self.layer(x), deterministic=False)

    network = Network(Noisy, X[:1])
    with refused("Noisy draws random numbers in inference mode", "`train`"):
        network(network.init(jax.random.key(0)), X)


class RecurrentNNX(nnx.Module):
    """Reads an observation's numbers as a sequence."""

    def __init__(self, observation, rngs):
        self.rnn = nnx.RNN(nnx.GRUCell(1, 8, rngs=rngs))

    def __call__(self, observation):
        return self.rnn(observation[..., None])[:, -1]


@pytest.mark.parametrize("agent", some_of(["dqn", "ppo"], lambda agent: agent == "dqn"))
def test_a_torso_with_an_nnx_rnn_learns_and_exports(agent):
    assert train_small(agent, network=RecurrentNNX, steps=800, out="run").eval_return == 8
    assert Path(export_policy("run", "policy.jax")).exists()


@pytest.mark.parametrize("network", [modules.InLinen, modules.InNNX, modules.InEquinox, modules.in_haiku])
def test_a_torso_for_one_array_is_told_that_the_observation_is_a_dict(network, refused):
    with refused("is a Dict", "with the key 'state'", "observation['state']"):
        plan_of("dqn", env="robots:Privileged", network=network)


def test_a_torso_that_reads_a_key_hidden_from_the_policy_is_told_how_to_show_it(refused):
    def torso(observation):
        return modules.in_haiku(observation["privileged_state"])

    with refused("reads 'privileged_state'", "the policy", "--policy-keys", "if 'privileged_state' in observation"):
        plan_of("ppo", env="robots:Privileged", network=torso)


def test_a_torso_that_reads_a_privileged_key_where_it_is_given_has_it_for_the_value_alone():
    def torso(observation):
        return modules.in_haiku(observation.get("privileged_state", observation["state"]))

    shapes = plan_of("ppo", env="robots:Privileged", network=torso).layouts["network"].shapes
    assert [module["w"].shape for name, module in shapes.items() if name.endswith("first")] == [(1, 6), (2, 6)]


class ConvolvedLinen(linen.Module):
    @linen.compact
    def __call__(self, observation):
        return linen.Conv(3, (1,))(observation[..., None])[:, 0]


@pytest.mark.parametrize(
    "network", [modules.InLinen, modules.InNNX, modules.InEquinox, ConvolvedLinen, RecurrentNNX, modules.StatefulLinen]
)
def test_bfloat16_reaches_every_product_of_a_module_and_leaves_the_head_and_weights_in_float32(network):
    exact, rounded = (
        plan_of("dqn", network=network, products=kind).agent.networks.q for kind in ("float32", "bfloat16")
    )
    params, seen = jax.jit(exact.init)(jax.random.key(0)), X[:, :1]
    lines = as_on_an_accelerator(rounded).lower(params, seen).as_text().splitlines()
    products = ["bf16" in line for line in lines if "stablehlo.dot_general" in line or "stablehlo.convolution" in line]
    assert products.count(False) == 1 and products.count(True) >= 1

    def gradient(q):
        def loss(params):
            return jnp.square(q({**params, STATE: Training(params[STATE], jax.random.key(1))}, seen)).mean()

        return np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(as_on_an_accelerator(jax.grad(loss))(params))])

    ours, theirs = gradient(rounded), gradient(exact)
    assert ours.dtype == np.float32 and 0 < np.linalg.norm(ours - theirs) < 0.1 * np.linalg.norm(theirs)


def test_a_core_may_call_a_module_through_from_module_and_not_directly(refused):
    class Bridged(hk.GRU):
        def __call__(self, inputs, state):
            return super().__call__(from_module(modules.InNNX)(inputs), state)

    class Direct(hk.RNNCore):
        def __init__(self, size):
            super().__init__()
            self.layer = nnx.Linear(size, size, rngs=nnx.Rngs(0))

        def initial_state(self, batch_size):
            return jnp.zeros((batch_size, 4))

        def __call__(self, inputs, state):
            return 2 * (self.layer(state) + hk.Linear(4)(inputs),)

    assert any(name.endswith("nnx") for name in plan_of("r2d2", core=Bridged, core_size=4).layouts["q"].shapes)
    with refused("calls Linear, a module of flax.nnx", "would never be trained"):
        plan_of("r2d2", core=Direct, core_size=4)


class WideLinen(linen.Module):
    @linen.compact
    def __call__(self, observation):
        return linen.Dense(128)(jax.nn.tanh(linen.Dense(128)(observation)))


class WideEquinox(modules.InEquinox):
    def __init__(self, observation, key):
        keys = jax.random.split(key)
        self.first, self.second = eqx.nn.Linear(1, 128, key=keys[0]), eqx.nn.Linear(128, 128, key=keys[1])


@pytest.mark.parametrize("network", [WideLinen, WideEquinox])
def test_on_a_cpu_a_wide_module_learns_with_bfloat16_products_forward_and_backward(network, monkeypatch):
    monkeypatch.setattr("troupe.networks.precision.cpu_has_bfloat16", lambda: True)
    settings = {"network": network, "products": "bfloat16", "batch_size": 32, "q_loss": "q_learning"}
    products = re.findall(r"dot_general.*bf16.*", plan_of("dqn", **settings).step.trace().as_text())
    assert len(products) == 4, "the online and the target network, and two gradients"
    assert train_small("dqn", steps=600, learning_rate=1e-3, **settings).eval_return == 8

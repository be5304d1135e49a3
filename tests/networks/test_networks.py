import functools

import gymnasium
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from kit import assert_trees_close, plan_of

from troupe.configs.agent import NetworkConfig
from troupe.environments.specs.conversion import make_spec
from troupe.networks import ActionDistribution, Categorical, Gaussian, Network, Statistics, Transformer, torso
from troupe.networks.convolutions import convolve, convolve_on_cpu
from troupe.networks.linear import Linear
from troupe.replay import Trajectory


def test_statistics_match_those_of_all_values_at_once():
    values = np.random.default_rng(0).normal(100, 3, (30, 2)).astype(np.float32)
    merged = Statistics.start((2,)).update(values[:7]).update(values[7:])
    shared = jax.pmap(lambda part: Statistics.start((2,)).update(part, "i"), "i")(values.reshape(2, 15, 2))
    assert_trees_close((merged.mean, merged.variance), (values.mean(axis=0), values.var(axis=0)), 1e-3)
    assert_trees_close(np.asarray(shared.variance)[1], values.var(axis=0), 1e-3)


def test_a_nested_distribution_multiplies_its_parts_and_its_samples_carry_no_gradient():
    def nested(loc):
        return ActionDistribution(
            {"a": Gaussian(loc, np.full((1, 2), 2.0)), "b": Categorical(np.log([[[0.25, 0.75]] * 2]))}
        )

    action = {"a": np.array([[1.0, 3.0]]), "b": np.array([[0, 1]])}
    expected = scipy.stats.norm(0, 2).logpdf([1, 3]).sum() + np.log(0.25 * 0.75)
    assert_trees_close(nested(np.zeros((1, 2))).log_prob(action), np.array([expected]))
    assert not jax.grad(lambda loc: nested(loc).sample(jax.random.key(0))["a"].sum())(np.zeros((1, 2))).any()


def test_looking_ahead_stays_in_the_episode_while_the_unroll_starts_afresh():
    network = plan_of("ppo", core="lstm", core_size=4).agent.networks.network
    state = plan_of("ppo", core="lstm", core_size=4).blank_step.state
    params, seen = (jax.jit(network.init)(jax.random.key(0)), np.arange(1, 6, dtype=np.float32).reshape(1, 5, 1) / 5)
    unroll, never = jax.jit(network), np.zeros((1, 4), bool)
    unbroken = unroll(params, seen[:, :4], never, state, seen[:, 1:])
    broken = unroll(params, seen[:, :4], np.array([[False, False, True, False]]), state, seen[:, 1:])
    fresh = unroll(params, np.roll(seen, -2, axis=1)[:, :4], never, state, seen[:, 1:])
    assert_trees_close(unbroken.next_value[0, :3], unbroken.value[0, 1:])
    assert_trees_close(broken.next_value[0, 1], unbroken.value[0, 2])
    assert_trees_close(broken.value[0, 2:], fresh.value[0, :2])
    assert abs(broken.value[0, 2] - unbroken.value[0, 2]) > 1e-4


@pytest.mark.parametrize("core", ["none", "lstm"])
def test_next_values_taken_from_the_following_steps_equal_those_of_a_second_pass(core):
    plan, random = plan_of("ppo", core=core, core_size=4), np.random.default_rng(0)
    networks, state = plan.agent.networks, jax.tree.map(lambda leaf: leaf.repeat(3, 0), plan.blank_step.state)
    last = np.array([[0, 0, 0, 0], [1, 1, 0, 1], [0, 1, 0, 0]], bool)
    seen, final = random.normal(size=(2, 3, 5, 1)).astype(np.float32)
    following = np.where(last[..., None], final[:, 1:], seen[:, 1:])
    batch = Trajectory(seen[:, :4], None, None, None, np.roll(last, 1, axis=1), last, following, {}, state, None)

    @jax.jit
    def both_ways(key):
        params = networks.network.init(key)
        second_pass = networks.network(params, batch.observation, batch.first, state, following)
        return networks.unroll(params, batch, look_ahead=True).next_value, second_pass.next_value

    assert networks.has_one_mode
    assert_trees_close(*both_ways(jax.random.key(0)))


def test_the_linear_layer_has_haikus_parameters_and_derivatives_of_every_order():
    x = np.random.default_rng(0).normal(size=(2, 3, 5)).astype(np.float32)

    def derivatives(layer):
        network = Network(lambda x: jnp.tanh(layer(2, w_init=hk.initializers.RandomNormal())(x)).sum(), x)
        inputs = (network.init(jax.random.key(0)), x)
        return inputs, jax.grad(network, (0, 1))(*inputs), jax.hessian(network, (0, 1))(*inputs)

    assert_trees_close(*(jax.jit(derivatives, static_argnums=0)(layer) for layer in (Linear, hk.Linear)))


def test_the_flatten_torso_takes_an_image_as_a_vector_of_scaled_pixels():
    def features(shape, high, dtype, pixels):
        spec = make_spec(gymnasium.spaces.Box(0, high, shape, dtype), gymnasium.spaces.Discrete(2), "pixels")
        config = NetworkConfig(image_torso="flatten", hidden_sizes=(4,))
        network = Network(lambda observation: torso(observation, spec, config), spec.blank_observation(1))
        return spec.has_images, jax.jit(lambda: network(network.init(jax.random.key(0)), pixels))()

    pixels = np.random.default_rng(0).integers(256, size=(2, 10, 10, 3), dtype=np.uint8)
    is_image, of_image = features((10, 10, 3), 255, np.uint8, pixels)
    assert is_image
    assert_trees_close(of_image, features((300,), 1, np.float32, pixels.reshape(2, -1) / np.float32(255))[1])


@pytest.mark.parametrize(("kernel", "stride"), [(8, 4), (4, 2), (3, 1)])
def test_the_cpus_convolution_and_its_derivatives_equal_xlas(kernel, stride):
    random = np.random.default_rng(0)
    x, w = random.normal(size=(2, 19, 14, 3)), random.normal(size=(kernel, kernel, 3, 5))

    def derivatives(convolution, x, w):
        def total(x, w):
            return jax.numpy.sin(convolution(x, w, stride) / 10).sum()

        return convolution(x, w, stride), jax.jvp(jax.grad(total, (0, 1)), (x, w), (x, w))

    ours, xlas = (jax.jit(derivatives, static_argnums=0)(each, x, w) for each in (convolve_on_cpu, convolve))
    assert_trees_close(ours, xlas, 1e-4)


def test_a_transformer_sees_exactly_the_steps_in_its_memory_and_knows_their_order():
    def last_output(inputs):
        core = Transformer(4, memory=2, heads=2)
        return hk.dynamic_unroll(core, inputs, core.initial_state(1))[0][-1]

    inputs = np.random.default_rng(0).normal(size=(5, 1, 3)).astype(np.float32)
    network = Network(last_output, inputs)
    params, apply = jax.jit(network.init)(jax.random.key(0)), jax.jit(network)

    def change(other):
        return np.abs(apply(params, other) - apply(params, inputs)).max()

    assert [change(inputs + (np.arange(5) == time)[:, None, None]) > 0 for time in range(5)] == [0, 0, 1, 1, 1]
    assert change(inputs[[0, 1, 3, 2, 4]]) > 1e-3


@pytest.mark.parametrize("kind", ["categorical", "gaussian"])
def test_a_distribution_agrees_with_distrax_in_values_and_gradients(kind):
    numbers = np.random.default_rng(0).normal(size=(4, 5, 3)).astype(np.float32)

    def measures(numbers, convert):
        if kind == "gaussian":
            own, other = (convert(Gaussian(loc, jnp.exp(scale))) for loc, scale in (numbers[:2], numbers[2:]))
        else:
            own, other = (convert(Categorical(each.at[0, 0].set(-jnp.inf))) for each in numbers[:2])
        value = numbers[3] if kind == "gaussian" else np.array([1, 2, 0, 1, 2])
        return jnp.stack([own.log_prob(value), own.entropy(), own.kl_divergence(other), own.mode()])

    ours, theirs = (functools.partial(measures, convert=each) for each in (lambda same: same, lambda it: it.elements()))
    assert_trees_close(jax.jit(ours)(numbers), jax.jit(theirs)(numbers), atol=1e-5)
    assert_trees_close(jax.jit(jax.jacobian(ours))(numbers), jax.jit(jax.jacobian(theirs))(numbers), atol=1e-5)


def test_a_category_outside_the_choice_has_no_probability():
    assert Categorical(jnp.zeros((3, 2))).log_prob(jnp.array([-1, 2, 1])).tolist() == [
        -np.inf,
        -np.inf,
        np.float32(-np.log(2)),
    ]

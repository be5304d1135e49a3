"""Products in bfloat16. These tests also run on the newest JAX, and pass on a CPU without the instructions."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kit import plan_of, rows_of, small, train_small

from troupe.experiments import sweep
from troupe.networks import precision
from troupe.networks.precision import call_with_bfloat16_products, marking_products
from troupe.runtime.xla.compiling import FOR_UPDATES, compile_for_cpu

WIDE = {"hidden_sizes": [128, 128], "batch_size": 32}
needs_the_instructions = pytest.mark.skipif(not precision.cpu_has_bfloat16(), reason="this CPU has no avx512_bf16")


@pytest.fixture
def any_cpu(monkeypatch):
    """XLA computes the same products on a CPU without the instructions, only more slowly."""
    monkeypatch.setattr(precision, "cpu_has_bfloat16", lambda: True)


def rounded(array):
    return np.asarray(array).astype(jnp.bfloat16).astype(np.float64)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def compiled(function, *inputs):
    program = jax.jit(lambda *inputs: call_with_bfloat16_products(lambda: function(*inputs), on_cpu=True))
    return compile_for_cpu(program.lower(*inputs), FOR_UPDATES)


def rounded_products(step):
    return len(re.findall(r"dot_general.*bf16", step.trace().as_text()))


@pytest.mark.parametrize(
    ("form", "left", "right"),
    [
        ("mk,kn->mn", (32, 128), (128, 130)),
        ("mk,nk->mn", (128, 33), (128, 33)),
        ("km,kn->mn", (40, 128), (40, 128)),
        ("km,nk->mn", (40, 129), (128, 40)),
        ("btk,kn->btn", (8, 5, 128), (128, 128)),
        ("btm,btn->mn", (8, 5, 128), (8, 5, 136)),
        ("mek,ken->emn", (32, 3, 128), (128, 3, 128)),
    ],
)
def test_a_marked_product_of_any_layout_rounds_its_factors_and_sums_in_float32(form, left, right, any_cpu):
    def product(one, other):
        with marking_products(True):
            return jnp.einsum(form, one, other)

    one, other = normal(*left), normal(*right) + 0.1
    result = compiled(product, one, other)(one, other)
    np.testing.assert_allclose(result, np.einsum(form, rounded(one), rounded(other)), atol=1e-4)
    assert np.abs(result - np.einsum(form, one, other)).max() > 1e-2


def test_rounding_is_to_the_nearest_and_keeps_what_is_not_finite():
    values = np.array(
        [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-20, -3e38, 3.4e38, np.inf, np.nan, -np.nan], np.float32
    )
    np.testing.assert_array_equal(np.asarray(precision._rounded(values), np.float64), rounded(values))


@pytest.mark.parametrize(("is_marked", "rows", "width"), [(False, 128, 128), (True, 31, 128), (True, 512, 64)])
def test_a_product_that_is_unmarked_or_small_stays_exact(is_marked, rows, width, any_cpu):
    def product(one, other):
        with marking_products(is_marked):
            return one @ other

    one, other = normal(rows, width), normal(width, width)
    np.testing.assert_allclose(compiled(product, one, other)(one, other), one @ other, atol=1e-4)


@pytest.mark.parametrize("chosen", ["highest", "default"])
def test_nothing_is_rounded_if_the_user_has_set_a_precision_for_jax(chosen, any_cpu):
    with jax.default_matmul_precision(chosen):
        assert rounded_products(plan_of("dqn", **WIDE).step) == 0


def critic_gradient(products, **settings):
    network = plan_of("td3", products=products, critics=1, **WIDE | settings).agent.networks.critics
    inputs = jax.jit(network.init)(jax.random.key(0)), normal(32, 1), normal(32, 1)
    return compiled(jax.grad(lambda *inputs: jnp.square(network(*inputs)).sum()), *inputs), inputs


def test_a_wide_layers_gradient_is_nearly_the_exact_one(any_cpu):
    ours, exact = (
        np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(program(*inputs))])
        for program, inputs in map(critic_gradient, ("auto", "float32"))
    )
    assert 0 < np.linalg.norm(ours - exact) < 0.03 * np.linalg.norm(exact)


@needs_the_instructions
def test_xla_keeps_all_three_products_of_a_wide_layer_in_bfloat16():
    text = critic_gradient("auto")[0].as_text()
    types = dict(re.findall(r"(%\S+) = (\w+)\[", text))
    factors = [types[first] for first in re.findall(r" dot\((%\S+),", text)]
    assert factors.count("bf16") == 3


def test_by_default_only_off_policy_updates_round_and_never_the_observation(any_cpu):
    assert rounded_products(plan_of("dqn", dueling=False, **WIDE).step) > 0
    assert rounded_products(plan_of("dqn", products="float32", **WIDE).step) == 0
    on_policy = {"hidden_sizes": [128, 128], "num_envs": 16}
    assert rounded_products(plan_of("ppo", **on_policy).step) == 0
    assert rounded_products(plan_of("ppo", products="bfloat16", **on_policy).step) > 0
    one_layer = {"env": "toys:PixelCue", "image_torso": "flatten", "hidden_sizes": [128], "batch_size": 32}
    assert rounded_products(plan_of("dqn", **one_layer).step) == 0
    assert rounded_products(plan_of("dqn", products="bfloat16", **one_layer).step) > 0


def test_a_cpu_without_the_instructions_uses_float32_and_says_so(monkeypatch, capfd):
    for module in ("troupe.networks.precision", "troupe.experiments.training.observers"):
        monkeypatch.setattr(f"{module}.cpu_has_bfloat16", lambda: False)
    exact = train_small("dqn", products="float32", steps=96, **WIDE)
    assert "float32" not in capfd.readouterr().err
    assert train_small("dqn", products="bfloat16", steps=96, **WIDE).params_sha256 == exact.params_sha256
    assert "the run uses float32 products" in capfd.readouterr().err


@pytest.mark.slow
def test_runs_in_one_compiled_program_learn_with_rounded_products(any_cpu):
    settings = small("dqn", env="pure_toys:Cue", steps=1200, learning_rate=1e-3, **WIDE)
    sweep("dqn", seeds=2, vectorize=True, out="sweep", quiet=True, **settings)
    assert [rows_of(f"sweep/trial-000/seed-{seed}")[-1]["eval_return"] for seed in range(2)] == [8, 8]

"""What Troupe takes from the unstable parts of JAX. These tests also run on the newest JAX."""

import jax
import jax.numpy as jnp
import numpy as np

from troupe.networks.jax_internals import call_rewritten, depends_on, is_tracing, outside_any_trace


def test_an_operation_inside_a_scan_is_rewritten():
    def rule(primitive, inputs, params):
        return jnp.cos if primitive is jax.lax.sin_p else None

    def twice():
        return jax.lax.scan(lambda x, _: (jnp.sin(x), None), jnp.zeros(()), length=2)[0]

    np.testing.assert_allclose(call_rewritten(twice, rule), np.cos(1), rtol=1e-6)


def test_is_tracing_sees_a_transformation_whatever_the_arguments_and_none_outside_any_trace():
    seen = [is_tracing()]

    def look(x):
        seen.append(is_tracing())
        with outside_any_trace():
            seen.append(is_tracing())
        return x

    jax.jit(look)(1.0), jax.vmap(look)(jnp.ones(2))
    assert seen == [False, True, False, True, False]


def test_depends_on_follows_the_first_argument_through_nested_calls_and_past_constants():
    constant, inner = jnp.ones(2), jax.jit(lambda used, unused: 2 * used)
    assert depends_on(lambda first, other: constant * inner(first["a"], other), {"a": 1.0, "b": 1.0}, 1.0)
    assert not depends_on(lambda first, other: constant * inner(other, first["a"]), {"a": 1.0, "b": 1.0}, 1.0)

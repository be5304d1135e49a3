"""The rewriting of products to bfloat16 builds JAX's programs by hand, so it is also tested on the newest JAX."""

import jax
import jax.numpy as jnp
import numpy as np

from troupe.networks.libraries.products import call_with_bfloat16_products


def test_a_product_inside_a_scan_is_rounded_and_has_a_gradient():
    def twice(weight):
        return jax.lax.scan(lambda x, _: (x @ weight, None), jnp.ones((1, 1)), length=2)[0].sum()

    weight = jnp.full((1, 1), 1.001)  # which bfloat16 rounds to 1
    value, gradient = jax.value_and_grad(lambda w: call_with_bfloat16_products(lambda: twice(w)))(weight)
    assert value == 1 and twice(weight) > 1.002
    np.testing.assert_array_equal(gradient, [[2.0]])

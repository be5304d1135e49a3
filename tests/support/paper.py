"""Check a loss and its gradient against NumPy.

Networks are replaced by tables of outputs, so a reference needs only the paper's equations. It is given two
copies of the parameters: `live`, which finite differences move, and `fixed`, for whatever carries no gradient.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from troupe.learners import LossInputs

KEY = jax.random.key(7)


def inputs(params, targets, batch, weights=None, progress=0.25, axis_name=None):
    params, targets, batch = jax.tree.map(jnp.asarray, (params, targets, batch))
    weights = jnp.ones(len(batch.reward)) if weights is None else jnp.asarray(weights)
    return LossInputs(params, targets, batch, weights, KEY, jnp.array(0), jnp.array(progress), axis_name)


def check(loss, reference, params, groups, value=None):
    """`loss(params)` is ours. Return its `Loss`."""

    def ours(trained):
        result = loss(params | trained)
        return result.value, (result.metrics, result.priorities)

    trained = {name: params[name] for name in groups}
    (found, extras), gradient = jax.jit(jax.value_and_grad(ours, has_aux=True))(trained)
    np.testing.assert_allclose(found, reference(params, params) if value is None else value, rtol=2e-4, atol=1e-5)

    leaves, structure = jax.tree.flatten(trained)
    flat = np.concatenate([np.ravel(leaf) for leaf in leaves])

    def moved(change):
        parts = np.split(flat + change, np.cumsum([np.size(leaf) for leaf in leaves])[:-1])
        shaped = [part.reshape(np.shape(leaf)) for part, leaf in zip(parts, leaves, strict=True)]
        return reference(params | structure.unflatten(shaped), params)

    expected = [(moved(step) - moved(-step)) / 2e-6 for step in 1e-6 * np.eye(len(flat))]
    assert np.abs(expected).max() > 1e-3
    np.testing.assert_allclose(ravel_pytree(gradient)[0], expected, rtol=2e-3, atol=2e-5)
    return extras


def softmax(x):
    return np.exp(x) / np.exp(x).sum(axis=-1, keepdims=True)


def pick(values, index):
    return np.take_along_axis(values, np.asarray(index)[..., None], axis=-1)[..., 0]


def huber(x, delta):
    return np.where(np.abs(x) <= delta, x**2 / 2, delta * (np.abs(x) - delta / 2))


def normal_log_prob(x, loc, scale):
    return (-0.5 * ((x - loc) / scale) ** 2 - np.log(scale * np.sqrt(2 * np.pi))).sum(axis=-1)


def project(points, probabilities, atoms):
    """Share each point's probability between the two atoms around it."""
    return np.array([np.interp(points, atoms, one_hot) @ probabilities for one_hot in np.eye(len(atoms))])

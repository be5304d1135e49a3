"""`--reset-every` and `--random-shift`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kit import plan_of, rows_of, train_small

from troupe.agents.addons.random_shifts import shift_images
from troupe.configs import OffPolicyConfig
from troupe.environments import EnvironmentSpec, Space
from troupe.learners import LossInputs
from troupe.learners.sgd_step import Batches
from troupe.replay import Transition


def test_an_agent_learns_again_after_each_reset_and_none_comes_at_the_end():
    result = train_small("dqn", reset_every=400, steps=2500, log_every=64, out="run")
    assert 1200 < result.learner_steps < 1300 and result.eval_return == 8
    assert sum(row.get("learner/resets", 0) > 0 for row in rows_of("run")) == 2


def test_a_reset_renews_weights_targets_and_optimisers_but_keeps_statistics():
    plan = plan_of("sac", reset_every=2, updates_per_call=1, normalize_observations=True, learning_rate=1e-6)
    step, state = jax.jit(plan.step.sgd_step), plan.step.initial_state([0])
    items = jax.tree.map(lambda leaf: np.ones((1, 16, *leaf.shape), leaf.dtype), plan.tables.blank)
    states = [state := step(state, Batches(items, None, None, np.float32(0.01)))[0] for _ in range(5)]

    def moved(part):
        arrays = [np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(part(each))]) for each in states]
        return (np.abs(np.diff(arrays, axis=0)).max(axis=1) > 0.2).tolist()

    for part in (lambda s: s.params["policy"], lambda s: s.params["critic"], lambda s: s.targets["critic"]):
        assert moved(part) == [False, True, False, True]
    assert [int(each.optimizers["critic"][0].count) for each in states] == [1, 2, 1, 2, 1]
    assert [int(each.params["statistics"].state.weight) for each in states] == [16, 32, 48, 64, 80]
    assert int(state.counts.updates) == 5 and not np.allclose(
        *(jax.tree.leaves(states[n].params["policy"])[0] for n in (2, 4)), atol=0.05
    )


@pytest.mark.parametrize("shape", [(12, 14), (12, 14, 3), (4, 12, 14)])
def test_a_shift_is_a_crop_of_the_image_padded_with_its_edges(shape):
    spaces = {"image": Space.of("Box", shape, np.uint8, 0, 255), "speed": Space.of("Box", (2,), np.float32)}
    spec, draw = EnvironmentSpec(spaces, Space.of("Box", (1,), np.float32, -1, 1)), np.random.default_rng(0)
    seen = {"image": draw.integers(256, size=(400, *shape), dtype=np.uint8), "speed": np.ones((400, 2), np.float32)}
    step = LossInputs(
        {}, {}, Transition(seen, 0, np.zeros(400), 0, seen, (), 0), jnp.ones(400), jax.random.key(0), 0, 0
    )
    batch = shift_images(spec, step, OffPolicyConfig(random_shift=2), None).batch

    def offsets(images):
        rows, columns = (2, 3) if shape[0] == 4 else (1, 2)
        shifted, original = (np.moveaxis(np.asarray(each), (rows, columns), (1, 2)) for each in (images, seen["image"]))
        padded = np.pad(original, [(0, 0), (2, 2), (2, 2), (0, 0)][: original.ndim], mode="edge")
        fits = np.array(
            [(padded[:, y : y + 12, x : x + 14] == shifted).reshape(400, -1).all(axis=1) for y, x in np.ndindex(5, 5)]
        )
        assert (fits.sum(axis=0) == 1).all()
        return fits.argmax(axis=0)

    now, later = offsets(batch.observation["image"]), offsets(batch.next_observation["image"])
    assert len(set(now)) == 25 and (now == later).mean() < 0.1
    np.testing.assert_array_equal(batch.observation["speed"], seen["speed"])


@pytest.mark.parametrize("agent", ["dqn", pytest.param("r2d2", marks=pytest.mark.slow)])
def test_an_agent_learns_from_shifted_images(agent):
    assert train_small(agent, env="toys:PixelCue", image_torso="flatten", random_shift=1, steps=2000).eval_return == 8


def test_a_shift_without_images_is_refused(refused):
    with refused("random_shift", "no image"):
        train_small("dqn", random_shift=4)

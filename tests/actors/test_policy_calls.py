"""What makes a call of the policy cheap must not change its results. These tests also run on the newest JAX."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kit import plan_of

from troupe.actors.bundles import Bundle
from troupe.agents import Parts
from troupe.runtime.xla.threefry import lower_unrolled

TREE = {
    "floats": np.array([[-0.0, np.inf], [1e-30, 2.5]], np.float32),
    "scalar": np.array(-7, np.int32),
    "key": np.array([2**32 - 1, 1], np.uint32),
    "others": (np.array([True, False]), np.arange(3, dtype=np.uint8), np.zeros((2, 0), np.float32)),
    "large": np.arange(2000, dtype=np.float32),
}


def test_unrolled_keys_give_jaxs_own_bits_without_a_loop():
    @jax.jit
    def draws(key):
        keys = jax.random.split(jax.random.fold_in(key, 5), 3)
        return jax.vmap(lambda key: jax.random.bits(key, (2, 3)))(keys), jax.random.bits(key), jax.random.key_data(keys)

    key = jax.random.key(2**31 - 5)
    lowered = lower_unrolled(draws, key)
    jax.tree.map(np.testing.assert_array_equal, lowered.compile()(key), draws(key))
    assert "stablehlo.while" not in lowered.as_text(), "runtime/xla/private.py no longer fits this JAX"
    assert "stablehlo.while" in draws.lower(key).as_text(), "this JAX unrolls by itself, or the caller's has changed"


@pytest.mark.parametrize(("joins", "count"), [(True, 5), (False, 8)])
def test_a_bundle_carries_a_tree_into_compiled_code_and_back_unchanged(joins, count):
    bundle = Bundle(TREE, joins)
    arrays = bundle.join_on_host(TREE)
    assert len(arrays) == count
    inside = jax.jit(bundle.split_traced)(arrays)
    for tree in (inside, bundle.split_on_host(jax.jit(bundle.join_traced)(inside))):
        jax.tree.map(lambda ours, theirs: np.testing.assert_array_equal(ours, theirs, strict=True), tree, TREE)


def policy_of(agent, **settings):
    parts = Parts(plan_of(agent, **settings))
    return parts, parts.learner(parts.table())


def test_a_call_gives_what_the_pure_policy_gives_for_that_key_and_state():
    parts, learner = policy_of("ppo", env="toys:Spaces", env_args={"action": "all"}, core="gru", core_size=4)
    policy, params = parts.plan.policy(np.zeros(3), [5], evaluating=False), learner.params()
    policy.use(params := {name: params[name] for name in parts.plan.layouts})
    seen = jax.tree.map(lambda leaf: leaf + np.array(1, leaf.dtype), parts.spec.blank_observation(3))
    stream, decide = np.random.SeedSequence([5]).generate_state(1)[0], jax.jit(policy.decide)
    for call in range(2):
        wanted = decide(params, seen, policy.state, np.array([stream, call], np.uint32), jnp.array([9.0, 0.5]))
        found = (*policy(seen, 9, 0.5), policy.state)
        jax.tree.map(lambda ours, theirs: np.testing.assert_allclose(ours, theirs, atol=1e-5), found, tuple(wanted))


def test_threads_that_share_a_loaded_policy_each_get_their_own_action():
    parts, learner = policy_of("td3")
    policy, observations = parts.policy(learner), np.linspace(-1, 1, 2000, dtype=np.float32)[:, None]
    alone = list(map(policy, observations))
    with ThreadPoolExecutor(4) as threads:
        np.testing.assert_array_equal(list(threads.map(policy, observations)), alone)

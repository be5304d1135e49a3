import jax
import numpy as np
import pytest
from kit import train_small

from troupe.agents import build
from troupe.configs.run import RunConfig
from troupe.environments.opening import probe_spec
from troupe.experiments import export_policy, load_policy, record, train


@pytest.mark.parametrize(
    ("shape", "first", "choice", "holds_codes"),
    [
        ([7, 7, 3], 10, "auto", True),
        ([19, 19, 3], 10, "auto", True),
        ([3], 0, "auto", True),
        ([16, 16, 3], 200, "auto", False),
        ([16, 16, 3], 0, "auto", False),
        ([128], 200, "auto", False),
        ([16, 16, 3], 10, "pixels", False),
        ([16, 16, 3], 0, "codes", True),
    ],
)
def test_the_first_observation_tells_codes_from_pixels(shape, first, choice, holds_codes):
    run = RunConfig(env="worlds:Bytes", env_args={"shape": shape, "first": first}, uint8=choice)
    assert probe_spec(run).observation.holds_codes == holds_codes


def test_small_codes_are_learned_from_and_every_copy_of_the_policy_reads_them_alike():
    run = train_small("ppo", env="worlds:Bytes", steps=2000, out="run")
    assert run.eval_return == 3
    record(run, "data.npz", episodes=20)
    np.savez("plain.npz", **{name: values for name, values in np.load("data.npz").items() if name != "spec"})
    clone = train_small("bc", dataset="plain.npz", env=None, steps=200)
    exported = jax.export.deserialize(bytearray(export_policy(run).read_bytes()))
    for policy in (load_policy(run), exported.call, load_policy(clone)):
        assert [policy(np.full(3, code, np.uint8)) for code in (1, 2)] == [0, 1]
    assert not build("bc", dataset="data.npz", uint8="pixels").spec.observation.holds_codes


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_ppo_solves_minigrid_from_its_image_with_default_settings(seed):
    assert train("ppo", "MiniGrid-Empty-5x5-v0", observation_keys=["image"], seed=seed, quiet=True).eval_return > 0.9

"""Which images the device's replay takes for stacks of frames."""

import gymnasium
import jax.numpy as jnp
import pure_toys
import pytest
import toys
from kit import rows_of, train_small

from troupe.configs import RunConfig
from troupe.environments.opening import find_stacks, probe_spec


class FadesIn(pure_toys.Clock):
    """Its colour frames are black for the first ten steps."""

    observation_space = toys.box(8, 8, 3, low=0, high=255, dtype="uint8")

    def show(self, time):
        return jnp.broadcast_to((time > 10) * (time + jnp.array([0, 50, 100])), (8, 8, 3)).astype(jnp.uint8)

    def reset(self, key):
        return 0, self.show(0)

    def step(self, key, time, action):
        time, step = super().step(key, time, action)
        return time, step._replace(observation=self.show(time))


def test_colour_frames_that_begin_black_fill_the_whole_of_replay(monkeypatch):
    monkeypatch.setattr("troupe.replay.device.sizing._SPARE_BYTES", 0)  # as if the frames were large
    settings = {"env_args": {"length": 100}, "image_torso": "flatten", "eval_episodes": 0}
    train_small("dqn", env=FadesIn, **settings, replay_size=800, min_replay_size=700, steps=1000, out="run")
    assert rows_of("run")[-1]["replay/size"] == 800


def stacked(transposed=False):
    env = gymnasium.wrappers.FrameStackObservation(toys.PixelCue(), 12)
    return gymnasium.wrappers.TransformObservation(env, lambda x: x.swapaxes(0, 1), None) if transposed else env


@pytest.mark.parametrize(
    ("settings", "axes"),
    [
        ({"env": f"{__name__}:stacked"}, [0]),
        ({"env": f"{__name__}:stacked", "env_args": {"transposed": True}}, [None]),
        ({"env": "ALE/Pong-v5"}, [0]),
        ({"env": "ALE/Pong-v5", "env_args": {"frame_stack": None, "grayscale_obs": False}}, [None]),
        ({"env": "envpool/Pong-v5"}, [0]),
        ({"env": "envpool/Pong-v5", "env_args": {"gray_scale": False}}, [None]),
        ({"env": "pure_toys:Film"}, [None, None]),
        ({"env": "pure_toys:Film", "stack_axes": {"observation/colours": -1}}, [2, None]),
    ],
    ids=str,
)
def test_a_stack_is_known_from_its_wrapper_or_suite_or_is_declared(settings, axes):
    run = RunConfig(**settings)
    assert find_stacks(run, probe_spec(run), may_look=True) == axes


@pytest.mark.parametrize(
    ("axes", "words"), [({"stack": 0}, "observation/stack"), ({"observation/stack": 3}, "has no axis 3")]
)
def test_a_stack_that_the_observation_lacks_is_refused(axes, words, refused):
    with refused("stack_axes", words):
        train_small("dqn", env="pure_toys:Film", stack_axes=axes)

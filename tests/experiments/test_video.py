"""A video plays at the speed of its environment."""

import imageio.v2 as imageio
import numpy as np
import pure_toys
import pytest
import toys

from troupe.experiments import evaluate


class Slow(toys.Cue):
    metadata = {"render_fps": 10}


class SlowInJAX(pure_toys.Cue):
    metadata = Slow.metadata

    def render(self, state):
        return np.full((16, 16, 3), state[0], np.uint8)


@pytest.mark.parametrize(
    ("env", "arguments", "fps"),
    [(Slow, {}, 10), (Slow, {"action_repeat": 2}, 5), (SlowInJAX, {}, 10), (toys.Cue, {}, 30)],
)
def test_a_video_has_the_environments_frame_rate(env, arguments, fps, trained):
    run = trained("ppo")
    for name in ("film.mp4", "film.gif"):
        evaluate(run, env=env, env_args=arguments, episodes=1, video=name)
    with imageio.get_reader("film.mp4") as film:
        assert film.get_meta_data()["fps"] == fps
    with imageio.get_reader("film.gif") as film:  # it joins frames that are the same, and counts hundredths of a second
        milliseconds = sum(film.get_meta_data(index)["duration"] for index in range(len(film)))
    assert milliseconds == pytest.approx(1000 * 8 / arguments.get("action_repeat", 1) / fps, rel=0.11)

"""MuJoCo Playground, whose plainest use is an example of the manual; and films of environments in JAX."""

import imageio.v3 as imageio
import jax
import numpy as np
import pure_toys
import pytest
from kit import train_small, troupe

from troupe.configs import RunConfig
from troupe.environments.pure.opening import open_pure
from troupe.environments.pure.suites.brax_suite import make_playground
from troupe.experiments import evaluate


def opened(task, **arguments):
    return open_pure(RunConfig(env=f"playground/{task}", env_args=arguments))


@pytest.mark.parametrize(
    ("task", "arguments", "words"),
    [
        ("CartpoleBalanc", {}, "Did you mean playground/CartpoleBalance?"),
        ("CartpoleBalance", {"ctrl_d": 0.02}, "no argument 'ctrl_d'. Did you mean ctrl_dt?"),
        ("CartpoleBalance", {"ctrl_dt": "fast"}, "env_args do not fit"),
    ],
)
def test_a_mistake_is_named(task, arguments, words, refused):
    with refused(words):
        opened(task, **arguments)


def test_a_task_that_needs_a_download_says_what_and_from_where(refused, monkeypatch, tmp_path):
    monkeypatch.setattr("mujoco_playground._src.mjx_env.MENAGERIE_PATH", tmp_path / "robots")
    with refused("MuJoCo Menagerie", "github.com/google-deepmind/mujoco_menagerie", "registry.load('Go1Getup')"):
        opened("Go1Getup")
    assert not (tmp_path / "robots").exists()


@pytest.mark.slow
def test_a_playground_task_is_filmed():
    train_small("ppo", env="playground/CartpoleBalance", steps=32, eval_episodes=0, out="run")
    result = troupe("eval", "run", "--episodes=1", "--max-steps=40", "--video=film.gif", MUJOCO_GL="egl")
    assert result.returncode == 0, result.stderr
    frames = imageio.imread("film.gif")
    assert frames.shape[1:] == (240, 320, 3) and (frames[0] != frames[-1]).any()


class Drawn(pure_toys.Cue):
    def render(self, state):
        Drawn.frames += 1
        assert all(
            isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(state)
        )
        return np.full((16, 16, 3), 20 * Drawn.frames, np.uint8)


def test_an_environment_in_jax_that_can_render_is_filmed(trained):
    Drawn.frames = 0
    evaluate(trained("ppo", env="pure_toys:Cue"), env=Drawn, episodes=1, video="film.gif")
    assert imageio.imread("film.gif")[:, 0, 0, 0].tolist() == list(range(20, 180, 20))


def test_the_reachers_load_although_playground_misreads_mujocos_version():
    easy, hard = (make_playground(f"playground/Reacher{kind}", {}).mj_model.geom("target") for kind in ("Easy", "Hard"))
    assert easy.size[0] > hard.size[0]

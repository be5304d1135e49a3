import contextlib
import os
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
import worlds
from batches import batch_of, play
from kit import train_small

from troupe.agents import build
from troupe.configs.layers import preset_for
from troupe.configs.run import RunConfig
from troupe.environments import EnvironmentSpec
from troupe.environments.opening import open_environment, probe_spec
from troupe.experiments import load_policy, record
from troupe.runtime import TroupeError

FIRE = np.ones(1, np.int32)


def one_game(environment, actions=lambda: FIRE):
    results = [environment.step(actions())]
    while not results[-1].last()[0]:
        results.append(environment.step(actions()))
    return results


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("ALE/Breakout-v5", {"terminal_on_life_loss": True}),
        ("ALE/Breakout-v5", {"terminal_on_life_loss": True, "obs_type": "ram"}),
        ("worlds:own_breakout", {"by_life": True}),
        ("envpool/Breakout-v5", {"episodic_life": True}),
    ],
)
def test_each_of_breakouts_five_lives_cuts_the_return_and_the_game_goes_on(name, arguments):
    with batch_of(name, 1, **arguments) as environment:
        results = one_game(environment)
        assert [length for _, _, length, *_ in environment.take_finished()] == [len(results)]
    assert sum(result.discount[0] == 0 for result in results) == 5


def test_envpool_clips_the_reward_but_not_the_score():
    games = []
    for clip in (False, True):
        with batch_of("envpool/SpaceInvaders-v5", 1, reward_clip=clip, max_episode_steps=200) as environment:
            games.append(([result.reward[0] for result in one_game(environment)], environment.take_finished()[0][1]))
    (raw, score), (clipped, score_when_clipped) = games
    assert max(raw) > 1
    assert clipped == np.sign(raw).tolist()
    assert score == score_when_clipped == sum(raw)


@pytest.mark.parametrize("name", ["envpool/Breakout-v5", "envpool/ALE/Breakout-v5"])
def test_envpools_atari_is_ales_game_with_its_preset_also_for_stored_runs(name):
    assert preset_for("ppo", name).values == preset_for("ppo", "ALE/Breakout-v5").values != {}
    run = RunConfig(env=name)
    new = probe_spec(run)
    stored = EnvironmentSpec.from_json({key: new.to_json()[key] for key in ("observation", "action")})
    for spec in (new, stored):
        config = open_environment(run, 1, [0], spec).pool._pool.config
        assert (config["repeat_action_probability"], config["use_fire_reset"]) == (0.25, False)


def test_envpools_mujoco_keeps_its_own_preset():
    assert preset_for("ppo", "envpool/Hopper-v5").values == preset_for("ppo", "Hopper-v5").values


@pytest.mark.parametrize(("arguments", "shape"), [({}, (4, 84, 84)), ({"obs_type": "ram"}, (128,))])
def test_a_limit_on_an_atari_game_counts_the_agents_steps(arguments, shape):
    with batch_of("ALE/Pong-v5", 1, max_episode_steps=50, **arguments) as environment:
        results = one_game(environment)
    assert (len(results), results[-1].discount[0], results[-1].observation.shape[1:]) == (50, 1, shape)


def test_an_atari_game_from_a_factory_is_loaded_once(monkeypatch):
    with batch_of("worlds:own_breakout", 1) as environment:
        monkeypatch.setattr("ale_py.env.AtariEnv.load_game", lambda _: pytest.fail("loaded again"))
        one_game(environment)


def test_an_environment_that_declares_slow_seeding_is_seeded_once_and_plays_the_same_episodes():
    seeds, starts = {}, {}
    for is_slow in (False, True):
        with batch_of("worlds:NotesSeeds", 1, slow_seeding=is_slow) as environment:
            starts[is_slow] = [result.observation.item() for result in play(environment, 20)]
            seeds[is_slow] = [seed is not None for seed in environment.pool.environments[0].instance.seeds[1:]]
    assert seeds == {False: [True] * 6, True: [True] + [False] * 5}
    assert starts[False] == starts[True]


def test_mujocos_largest_number_is_no_bound_and_stored_runs_still_fit():
    pytest.importorskip("labmaze", reason="dm_control has no wheels for this Python")
    run = RunConfig(env="dm_control/lqr-lqr_2_1")
    data = probe_spec(run).to_json()
    assert not EnvironmentSpec.from_json(data).action.is_bounded
    stored = EnvironmentSpec.from_json(data | {"action": data["action"] | {"low": "-1e10", "high": "1e10"}})
    assert probe_spec(run, stored).action.is_bounded


def test_stochastic_deep_sea_follows_its_seed():
    def rewards(seed):
        with batch_of("bsuite/deep_sea_stochastic", seed=seed) as environment:
            return [result.reward.tolist() for result in play(environment, 200)]

    assert rewards(0) == rewards(0) != rewards(1)


@pytest.mark.parametrize(("name", "workers"), [("toys:Cue", 0), ("toys:Cue", 2), ("envpool/CartPole-v1", 0)])
def test_more_instances_than_a_process_makes_are_refused(name, workers, refused):
    with refused("65,537", "at most 65,536", "JAX"), batch_of(name, 65_537, workers=workers):
        pass


def test_envpool_takes_minus_one_for_no_time_limit(refused):
    for name, steps in (("Pendulum-v1", 250), ("HalfCheetah-v4", 1010), ("Breakout-v5", 20)):
        with batch_of(f"envpool/{name}", 1, max_episode_steps=-1) as environment:
            assert not any(step.last()[0] for step in play(environment, steps))
    with refused("whole number above 0"), batch_of("envpool/Pendulum-v1", max_episode_steps=0):
        pass
    with refused("rewards"), batch_of("envpool/MiniGrid-Empty-5x5-v0", max_episode_steps=-1):
        pass


def test_two_parts_with_one_path_are_kept_apart_in_training_and_in_a_dataset():
    run = train_small("ppo", env="awkward:SlashedKeys", steps=1600)
    assert run.eval_return == 8
    record(run, "data.npz", episodes=10)
    with np.load("data.npz") as arrays:
        assert set(arrays["observations/a%2Fb"].ravel()) == {0}
        assert set(arrays["observations/a/b"].ravel()) == {-1, 1}
    assert load_policy(run).spec.difference(build("bc", dataset="data.npz").spec, "the run", "the dataset") is None


@pytest.mark.parametrize("where", [{"actors": 1}, {"env_workers": 1}])
def test_an_id_that_only_this_process_knows_is_refused_before_any_other_needs_it(where, refused, monkeypatch):
    monkeypatch.setitem(gymnasium.registry, "Mine-v0", gymnasium.envs.registration.EnvSpec("Mine-v0", worlds.World))
    with refused("registered in this process only", "MODULE:Mine-v0"):
        train_small("ppo", env="Mine-v0", out="run", **where)
    assert not os.path.exists("run")


def test_envpool_draws_its_own_games_and_an_opengl_that_is_missing_is_named():
    def frame(name):
        with contextlib.closing(open_environment(RunConfig(env=name), 1, [0], render=True)) as environment:
            return environment.pool.render()

    assert frame("envpool/Breakout-v5").shape == (210, 160, 3)
    try:
        assert frame("envpool/CartpoleBalance-v1").ndim == 3
    except TroupeError as error:
        assert "OpenGL" in str(error)


def test_making_and_filming_environments_leaves_the_process_as_it_was():
    script = """
import os, sys, cv2, mujoco, pytest
if sys.version_info < (3, 13):
    import dm_control.suite  # which sets its own handler for MuJoCo
from batches import batch_of
from troupe.configs import RunConfig
from troupe.experiments.results.video import video_writer
from troupe.runtime import TroupeError

with pytest.raises(TroupeError, match="Atari game.*ALE/Pong-v5.*PongNoFrameskip-v4"):
    batch_of("Pong-v4")
def settings():
    ours = {key: value for key, value in os.environ.items() if key.startswith(("SDL", "MUJOCO"))}
    return ours, cv2.getNumThreads(), mujoco.get_mju_user_warning()
cv2.setNumThreads(3)
before = settings()
for name in ("ALE/Pong-v5", "Hopper-v5", *["dm_control/cartpole-balance"] * (sys.version_info < (3, 13))):
    batch_of(name, 1).thing.close()
with video_writer("film.gif", RunConfig()) as film, batch_of("CartPole-v1", 1, render_mode="rgb_array") as batch:
    film(batch)
assert settings() == before, settings()
"""
    clean = {key: value for key, value in os.environ.items() if not key.startswith(("SDL", "MUJOCO"))}
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=clean, timeout=300)
    assert result.returncode == 0, result.stderr

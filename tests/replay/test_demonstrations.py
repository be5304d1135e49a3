"""A dataset beside the agent's own steps."""

from pathlib import Path

import gymnasium
import numpy as np
import pytest
from kit import RAW, ROOT, cue_dataset, rows_of, some_of, train_small
from lessons import Corridor
from recorded_tasks import Homing
from toys import Cue

from troupe.agents import build
from troupe.experiments import evaluate, resume, train
from troupe.learners import Loss
from troupe.replay.reverb.server import Server

SHOWN = 0.5  # the strength of a cue that Cue never shows


def marked_dataset():
    arrays = cue_dataset()
    np.savez("cue.npz", **arrays | {name: SHOWN * arrays[name] for name in ("observations", "next_observations")})


def counting(step, config, networks, original):
    return original(step, config, networks) + Loss(0.0, {"shown": (abs(step.batch.observation) == SHOWN).mean()})


def shares_of(folder):
    return {row["learner/shown"] for row in rows_of(folder) if "learner/shown" in row}


COUNTED = RAW | {"demonstrations": "cue.npz", "demonstration_share": 0.25, "loss": counting}


def test_each_batch_has_its_share_also_after_a_resume_and_the_pace_stays(monkeypatch):
    marked_dataset()
    run = train_small("dqn", **COUNTED, steps=400, out="run").folder.absolute()
    monkeypatch.chdir("..")
    result = resume(run, steps=800, quiet=True)
    assert shares_of(run) == {0.25}
    assert result.learner_steps == pytest.approx((800 - 32) / 2, abs=12)
    (run.parent / "cue.npz").unlink()
    assert evaluate(run, episodes=1).episodes == 1


@pytest.mark.slow
def test_shards_hold_every_step_of_demonstrations_and_of_a_dataset():
    cue_dataset(episodes=111)
    offline = build("bc", dataset="cue.npz", validation_fraction=0, replay_shards=2)
    with offline.table("reverb") as table:
        assert table.size() == 888
    with build("dqn", Cue(), demonstrations="cue.npz", replay_shards=2).table("reverb") as table:
        assert table["demonstrations"].size() == 888


@pytest.mark.slow
def test_a_server_that_comes_back_empty_gets_them_again(monkeypatch):
    marked_dataset()
    processes, start = [], Server._start
    monkeypatch.setattr(Server, "_start", lambda server: (start(server), processes.append(server.process)))

    def kill_once(run, row):
        if row["learner_steps"] and len(processes) == 1:
            processes[0].kill()

    result = train_small("dqn", **COUNTED, replay="reverb", callbacks=[kill_once], steps=600)
    assert rows_of(result)[-1]["replay/restarts"] == 1
    assert shares_of(result) == {0.25}


@pytest.mark.parametrize(
    "way",
    some_of(
        [{"prioritized": True}, {"actors": 1, "replay_shards": 2}, {"actors": 1, "learners": 2}],
        lambda way: "actors" not in way,
    ),
    ids=str,
)
def test_demonstrations_lead_dqn_to_a_reward_that_it_never_finds_alone(way):
    cells = np.arange(Corridor.cells)
    last = cells == cells[-1]
    steps = {"observations": cells, "next_observations": cells + 1, "actions": cells % 3 % 2, "rewards": last * 1.0}
    np.savez("shown.npz", **steps, terminations=last)
    settings = {"env": "lessons:Corridor", "discount": 0.95, "steps": 3000, "hidden_sizes": [32]} | way
    assert train_small("dqn", **settings, demonstrations="shown.npz").eval_return == 1
    assert "actors" in way or train_small("dqn", **settings).eval_return == 0


def test_they_are_cut_into_the_agents_own_n_step_items():
    marked_dataset()
    shown = build("dqn", Cue(), demonstrations="cue.npz", n_step=2, discount=0.5).table()["demonstrations"]
    items = shown.sample(200).items
    assert shown.size() == 320
    assert set(zip(items.reward, items.discount, strict=True)) == {(1.5, 0.25), (1, 0.5)}
    assert set(items.action) == {0, 1}


def test_what_does_not_fit_is_named_at_the_start(refused):
    cue_dataset()
    with refused("cue.npz", "observations", "(4,)"):
        train_small("dqn", env="CartPole-v1", demonstrations="cue.npz")
    with refused("cue.npz", "actions", "Box(2.0, 6.0", "holds 9.0"):
        np.savez("cue.npz", **cue_dataset() | {"actions": np.full((320, 1), 9.0)})
        train_small("td3", demonstrations="cue.npz")
    with refused("nothing.npz"):
        train_small("dqn", demonstrations="nothing.npz")
    cue_dataset()
    with refused("--demonstrations", "ppo does not", "--init-from"):
        train_small("ppo", demonstrations="cue.npz")
    with refused("beside online steps"):
        train_small("dqn", demonstrations="cue.npz", dataset="cue.npz")
    with refused("demonstration_share does nothing"):
        train_small("dqn", demonstration_share=0.25)
    with refused("--dataset in place of --demonstrations"):
        train("crr", "toys:Cue", demonstrations="cue.npz")
    with refused("is a run", "troupe record"):
        train_small("dqn", demonstrations=str(ROOT / "tests" / "data" / "format-1" / "dqn"))
    assert not list(Path().glob("runs/*"))


def demonstrate(env, policy, episodes, change=lambda reward: reward):
    steps = []
    for seed in range(episodes):
        (observation, _), is_over = env.reset(seed=seed), False
        while not is_over:
            following, reward, terminated, truncated, _ = env.step(action := policy(observation))
            steps.append((observation, action, change(reward), following, terminated, truncated))
            observation, is_over = following, terminated or truncated
    names = ("observations", "actions", "rewards", "next_observations", "terminations", "truncations")
    np.savez("shown.npz", **dict(zip(names, map(np.array, zip(*steps, strict=True)), strict=True)))


TASKS = {  # each with a policy
    "Pendulum-v1": lambda state: np.float32([np.sign(state[2])]),
    "CartPole-v1": lambda state: int(state[2] + state[3] > 0),
    "MountainCarContinuous-v0": lambda state: np.float32([np.sign(state[1]) or 1]),
}


@pytest.mark.parametrize("env", TASKS)
def test_demonstrations_with_rewards_on_another_scale_are_refused(env, refused):
    agent = "dqn" if env == "CartPole-v1" else "td3"
    for factor in (1000, 0.001):
        demonstrate(gymnasium.make(env), TASKS[env], 6, lambda reward, factor=factor: factor * reward)
        with refused("shown.npz", "times", f"those of {env}"):
            train_small(agent, env=env, demonstrations="shown.npz", steps=8)
    with refused("shown.npz", "times"):
        build(agent, gymnasium.make(env), demonstrations="shown.npz")
    demonstrate(gymnasium.make(env), TASKS[env], 6)
    assert build(agent, env, demonstrations="shown.npz").table()["demonstrations"].size()


def test_a_step_that_can_be_played_again_must_pay_what_it_paid(refused):
    demonstrate(Corridor(), lambda cell: cell % 3 % 2, 1, lambda reward: 2 * reward)
    with refused("episode 0", "step 23", "reward 2", "pays 1"):
        build("dqn", "lessons:Corridor", demonstrations="shown.npz")


def test_rewards_are_checked_against_the_instance_and_not_its_id():
    env = gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), lambda reward: 100 * reward)
    demonstrate(env, TASKS["CartPole-v1"], 6)
    assert build("dqn", env, demonstrations="shown.npz").table()["demonstrations"].size()


def test_rewards_are_checked_on_a_batch_of_environments_too(refused):
    batch = gymnasium.make_vec("CartPole-v1", 3, "sync", {"autoreset_mode": "SameStep"})
    demonstrate(gymnasium.make("CartPole-v1"), TASKS["CartPole-v1"], 6, lambda reward: 50 * reward)
    with refused("about 50 times"):
        build("dqn", batch, demonstrations="shown.npz")


def test_an_expert_may_earn_far_more_than_others_do():
    demonstrate(Homing(), lambda offset: -offset, 8)
    assert build("td3", "recorded_tasks:Homing", demonstrations="shown.npz").table()["demonstrations"].size() == 96

"""A dataset beside the agent's own steps."""

from pathlib import Path

import numpy as np
import pytest
from kit import ROOT, cue_dataset, rows_of, some_of, train_small
from lessons import Corridor
from toys import Cue

from troupe.agents import build
from troupe.experiments import evaluate, resume, train
from troupe.learners import Loss
from troupe.replay.reverb.server import Server

SHOWN = 7.0  # a reward that Cue never pays


def marked_dataset():
    np.savez("cue.npz", **cue_dataset() | {"rewards": np.full(320, SHOWN)})


def counting(step, config, networks, original):
    return original(step, config, networks) + Loss(0.0, {"shown": (step.batch.reward >= SHOWN).mean()})


def shares_of(folder):
    return {row["learner/shown"] for row in rows_of(folder) if "learner/shown" in row}


COUNTED = {"demonstrations": "cue.npz", "demonstration_share": 0.25, "loss": counting}


def test_each_batch_has_its_share_also_after_a_resume_and_the_pace_stays(monkeypatch):
    marked_dataset()
    run = train_small("dqn", **COUNTED, steps=400, out="run").folder.absolute()
    monkeypatch.chdir("..")
    result = resume(run, steps=800, quiet=True)
    assert shares_of(run) == {0.25}
    assert result.learner_steps == pytest.approx((800 - 32) / 2, abs=12)
    (run.parent / "cue.npz").unlink()
    assert evaluate(run, episodes=1).episodes == 1


def test_shards_hold_every_step_of_demonstrations_and_of_a_dataset():
    cue_dataset(episodes=111)
    offline = build("bc", dataset="cue.npz", validation_fraction=0, replay_shards=2)
    with offline.table("reverb") as table:
        assert table.size() == 888
    with build("dqn", Cue(), demonstrations="cue.npz", replay_shards=2).table("reverb") as table:
        assert table["demonstrations"].size() == 888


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
    assert set(zip(items.reward, items.discount, strict=True)) == {(1.5 * SHOWN, 0.25), (SHOWN, 0.5)}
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
        train("iql", "toys:Cue", demonstrations="cue.npz")
    with refused("is a run", "troupe record"):
        train_small("dqn", demonstrations=str(ROOT / "tests" / "data" / "format-1" / "dqn"))
    assert not list(Path().glob("runs/*"))

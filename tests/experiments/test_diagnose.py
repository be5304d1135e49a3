"""`troupe diagnose` finds each cause where it was planted, and a run that has learned nothing says so."""

import contextlib
import json
import shutil

import pytest
from kit import ROOT, cue_dataset, flags, rows_of, small, some_of, train_small

from troupe.cli.main import main
from troupe.experiments import diagnose, train
from troupe.runtime import TroupeError

WATCHED = {"out": "run", "eval_every": None, "eval_episodes": 20}


def kinds(found):
    return [finding.kind for finding in found.findings]


def test_a_run_without_rewards_says_so_in_its_last_line_and_diagnose_says_why(capsys):
    settings = small("ppo", env="flawed:Flawed", env_args={"flaw": "no_reward"})
    assert main(["train", "ppo", *flags(settings), "--out", "my run", "--quiet"]) == 0
    last_line = capsys.readouterr().out.splitlines()[-1]
    assert "no better than random play" in last_line and last_line.endswith("troupe diagnose 'my run'")
    assert main(["diagnose", "my run", "--json"]) == 0
    (finding,) = json.loads(capsys.readouterr().out)["findings"]
    assert finding["kind"] == "no_reward" and finding["evidence"] == {"return": 0, "steps": 256}


def test_a_sound_run_has_no_finding_and_figures_in_the_users_units(capsys):
    result = train("ppo", **small("ppo", steps=3200, **WATCHED))
    assert "random play" not in "".join(capsys.readouterr())
    assert result.beats_random and result.random_return == pytest.approx(4, abs=1)
    found = diagnose(result)
    assert not found.findings and not found.not_checked and str(found).endswith("No findings.")
    assert found.figures["value"] == pytest.approx(found.figures["discounted_return"], abs=0.1) == 1 / (1 - 0.5)
    assert (found.figures["episode_length"], found.figures["terminated_share"]) == (8, 0)
    shares = [row["learner/entropy_share"] for row in rows_of(result) if "learner/entropy_share" in row]
    assert shares[0] > 0.95 and shares[-1] == found.figures["entropy_share"] < 0.1


PLANTED = {
    "gives_up": ("ppo", {"env": "flawed:Ledge", "steps": 2400, "discount": 0.9}),
    "needs_memory": ("ppo", {"env": "toys:Recall", "steps": 1600}),
    "needs_memory, for a speed": ("ppo", {"env": "troupe/CartPoleNoVelocity-v1", "preset": "none", "steps": 8000}),
    "diverged": ("dqn", {"loss": "flawed:runaway", "steps": 800, "learning_rate": 0.05}),
    "diverged, to NaN": ("dqn", {"loss": "flawed:not_a_number", "steps": 800}),
    "collapsed": ("dqn", {"loss": "flawed:turning_round", "steps": 2400}),
    "collapsed, in entropy": ("ppo", {"loss": "flawed:one_action", "steps": 2400}),
    "still_improving": ("ppo", {"env": "flawed:Dials", "steps": 3200, "learning_rate": 1e-3}),
    "actions_at_bounds": (
        "td3",
        {"loss": {"policy": "flawed:full_throttle"}, "exploration_noise": 0, "steps": 3200, "learning_rate": 0.05},
    ),
    "rare_huge_rewards": (
        "dqn",
        {"env": "units:Awkward", "env_args": {"kind": "huge reward"}, "loss": "flawed:idle", "steps": 1200},
    ),
    "failed": ("ppo", {"env": "toys:Cue", "callbacks": ["flawed:give_up"], "steps": 800}),
    "no_better_than_random": ("ppo", {"env": "flawed:Dials", "learning_rate": 1e-9, "eval_sample": True}),
}


@pytest.mark.parametrize("name", some_of(PLANTED, lambda name: name in ("needs_memory", "diverged", "collapsed")))
def test_a_planted_cause_is_found_first(name):
    agent, settings = PLANTED[name]
    with contextlib.suppress(TroupeError):
        train_small(agent, **settings, **WATCHED)
    found = diagnose("run", plays=name not in ("diverged", "collapsed"))
    assert kinds(found)[:1] == [name.partition(",")[0]], found
    assert found.findings[0].evidence and found.findings[0].advice


@pytest.mark.slow
def test_a_run_that_has_a_core_or_no_environment_needs_no_memory():
    assert not diagnose(
        train_small("ppo", env="toys:Recall", core="lstm", core_size=8, steps=6000, eval_episodes=20)
    ).findings
    cue_dataset()
    found = diagnose(train_small("iql", env=None, dataset="cue.npz", steps=100))
    assert not found.findings and "no environment" in found.not_checked[0]


@pytest.mark.slow
@pytest.mark.parametrize("env", ["games:Roles", "games:Nim", "pure_toys:Cue", "simulators:Wheel"])
def test_every_kind_of_run_is_compared_with_random_play_unless_its_agents_are_rivals(env):
    result = train("ppo", **small("ppo", env=env, steps=512))
    assert (result.random_return is None) == (env == "games:Nim")
    found = diagnose(result)
    assert found.steps == result.env_steps and (env != "games:Nim" or not found.findings)


def test_a_run_of_the_first_release_is_read_and_a_folder_that_is_no_run_refused(refused):
    found = diagnose(shutil.copytree(ROOT / "tests/data/format-1/dqn", "run"), plays=False)
    assert found.steps > 0 and "eval_return" in found.figures
    with refused("is not a run folder"):
        diagnose(".")

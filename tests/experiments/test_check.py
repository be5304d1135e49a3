"""`troupe check` describes an environment, and finds each flaw where it was planted."""

import json
import operator

import flawed
import gymnasium
import pytest
from kit import ROOT, some_of, troupe

from troupe.cli.main import main
from troupe.experiments import check


def kinds(found):
    return [finding.kind for finding in found.findings]


def test_it_describes_an_environment(capsys):
    assert main(["check", "--env", "CartPole-v1", "--seconds", "0.5"]) == 0
    report = capsys.readouterr().out
    for words in ("Discrete(2)", "steps a second", "0 truncated", "random return  2", "observation[3]", "No findings."):
        assert words in report


def test_its_figures_are_those_of_the_environment(capsys):
    assert main(["check", "--env", "tasks:FarCue", "--json", "--seconds", "0.5"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["findings"] == [] and found["terminated_episodes"] == 0
    assert found["episode_length"] == {"low": 8, "high": 8, "mean": 8, "std": 0}
    assert found["random_return"] == pytest.approx(4, abs=0.5)
    expected = {"low": 49.99, "high": 50.01, "mean": 50, "std": 0.01}
    assert found["scales"]["observation"] == pytest.approx(expected, abs=1e-3)


FLAWS = ("no_reward", "time_limit_as_termination", "actions_have_no_effect", "unseeded", "unbounded_actions")


@pytest.mark.parametrize("flaw", [*FLAWS, "slow_resets", "raises", pytest.param("never_ends", marks=pytest.mark.slow)])
def test_a_planted_flaw_is_found_first(flaw):
    found = check(flawed.Flawed, env_args={"flaw": flaw}, seconds=60 if flaw == "never_ends" else 0.4)
    assert kinds(found) == [flaw] + ["actions_have_no_effect"] * (flaw == "no_reward")
    assert found.findings[0].evidence and found.findings[0].advice in " ".join(str(found).split())


@pytest.mark.parametrize("is_over", [operator.eq, operator.ge])
def test_a_clock_that_reset_does_not_clear_is_found(is_over):
    assert kinds(check(lambda: flawed.RunningClock(is_over), seconds=0.3)) == ["reset_keeps_state"]


def test_an_observation_that_step_never_updates_is_found():
    assert kinds(check(flawed.Stale, seconds=0.3)) == ["stale_observation"]


@pytest.mark.parametrize(("clock", "shows"), [("countdown", True), ("dial", True), ("short dial", False), ("", False)])
def test_a_deadline_may_terminate_if_the_observation_shows_it(clock, shows):
    found = check(lambda: flawed.Deadline(clock), seconds=0.3)
    assert kinds(found) == ([] if shows else ["time_limit_as_termination"])


def test_an_error_names_the_users_line_and_a_bad_value_its_step():
    assert 'raise KeyError("price")' in str(check(flawed.Flawed("raises")))
    assert "step 1): the reward" in " ".join(str(check(flawed.Flawed("nan"))).split())
    assert kinds(check(lambda: 1 / 0)) == ["raises"]


def test_a_hang_is_a_finding_that_names_its_line_and_ends_the_command():
    done = troupe("check", "--env", "flawed:Flawed", "--env-args", "flaw=hangs", "--timeout", "5", "--json")
    (finding,) = json.loads(done.stdout)["findings"]
    assert (done.returncode, finding["kind"], finding["evidence"]["step"]) == (1, "hangs", 3)
    assert "RELEASE.wait(600)" in finding["message"] and "Traceback" not in done.stderr


def test_a_mistake_in_the_command_is_an_error(refused):
    with refused("no environment 'CartPol-v1'"):
        check("CartPol-v1")
    with refused("env_args do not fit"):
        check("flawed:Flawed", env_args={"flow": 1})


@pytest.mark.parametrize(
    "env",
    some_of(
        ["games:Roles", "games:Nim", "pure_toys:Cue", "toys:PixelCue", "simulators:Wheel", "ALE/Breakout-v5"],
        lambda env: env in ("games:Roles", "toys:PixelCue"),
    ),
)
def test_it_plays_every_kind_of_environment(env):
    found = check(env, seconds=3 if "ALE" in env else 0.3, timeout=200)
    assert found.was_played and found.steps > 1 and not {"unseeded", "actions_have_no_effect"} & set(kinds(found))


def test_it_takes_a_vector_environment():
    found = check(gymnasium.make_vec("CartPole-v1", 4, vectorization_mode="sync"), seconds=0.5)
    assert found.episodes > 4 and not found.findings


@pytest.mark.slow
def test_the_suites_tasks_give_no_finding_unless_random_play_never_meets_a_reward(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from suite_tasks import HELD_OUT, TUNING

    found = {task.name: kinds(check(task.env, seconds=1.5, timeout=200, **task.opening)) for task in TUNING + HELD_OUT}
    sparse = ("MountainCar-v0", "Acrobot-v1 in other units", "MiniGrid-DoorKey-5x5-v0")
    assert {name: each for name, each in found.items() if each and not (name in sparse and each == ["no_reward"])} == {}

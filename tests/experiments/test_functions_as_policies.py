"""A plain function can be evaluated, recorded and compared wherever a run can."""

import dataclasses
import json

import gymnasium
import numpy as np
import pytest
import scipy.stats
import teachers

from troupe.cli.main import main
from troupe.experiments import compare, evaluate, plot_figure, record


def output_of(command, capsys):
    capsys.readouterr()
    assert main(command.split()) == 0
    return capsys.readouterr().out


def test_a_function_is_evaluated_and_recorded_in_the_environments_own_forms(capsys):
    assert "return 8.0 ± 0.0 over 10 episodes" in output_of("eval teachers:follow_the_cue --env toys:Cue", capsys)
    output_of("record teachers:push_with_the_cue --env toys:Cue --env-args continuous=true --dataset a.npz", capsys)
    with np.load("a.npz") as arrays:
        np.testing.assert_array_equal(arrays["actions"], 4 + arrays["observations"])


def test_a_class_with_a_memory_is_reset_for_each_episode():
    assert evaluate(teachers.Tired, env="toys:Cue").returns == (3,) * 10
    assert record(teachers.Tired, "a.npz", env="toys:Cue", episodes=3).returns == (3,) * 3


def by_hand(policy, seed):
    env, total = gymnasium.make("CartPole-v1"), 0
    seen, ends = env.reset(seed=seed)[0], []
    while not any(ends):
        seen, reward, *ends, _ = env.step(policy(seen))
        total += reward
    return total


def lean(seen):
    return int(seen[2] > 0)


def test_two_players_get_the_documented_seeds_and_a_paired_interval():
    found = evaluate(lean, env="CartPole-v1", against=teachers.first_choice, episodes=6, seed=2)
    own, other = ([by_hand(each, 2_000_000 + i) for i in range(6)] for each in (lean, teachers.first_choice))
    assert (list(found.returns), list(found.against.returns)) == (own, other)
    np.testing.assert_allclose(found.difference[1:], scipy.stats.ttest_rel(own, other).confidence_interval())


def test_a_run_against_itself_differs_by_nothing_in_any_episode(trained):
    run = trained("dqn", env="CartPole-v1")
    found = evaluate(run, against=run, episodes=30)
    assert found.difference == (0, 0, 0) and len(set(found.returns)) > 1


def slowly(seen):
    return [0.5]


def fast(seen):
    return [1.0]


def test_against_gives_the_difference_in_a_key_of_info():
    found = evaluate(fast, env=teachers.Toll, against=slowly, info=["cost"])
    assert found.difference.value == 5 and found.info_differences["info/cost"].value == 7.5


def test_a_run_is_set_against_a_function_in_eval_compare_and_plot(trained, capsys):
    run = trained("dqn", steps=1200, log_every=400)
    found = json.loads(output_of("eval run --against teachers:always_high --episodes 40 --json", capsys))
    assert found["difference"]["low"] < found["difference"]["mean"]
    assert found["difference"]["mean"] == pytest.approx(8 - found["against"]["mean_return"])
    assert "1 of 1 for dqn" in output_of("compare run --against teachers:always_high random", capsys)
    lines = plot_figure(run, against=teachers.follow_the_cue).axes[0].lines
    assert lines[-1].get_label() == "teachers:follow_the_cue" and set(lines[-1].get_ydata()) == {8}


def contrary(step, config, networks, *, original):
    return original(dataclasses.replace(step, batch=step.batch._replace(reward=-step.batch.reward)), config, networks)


def test_compare_can_rank_the_lowest_first(trained):
    runs = [trained("dqn", steps=1200, log_every=400), trained("dqn", out="contrary", loss=contrary)]
    high, low = (compare(runs, lower_is_better=each).environments[0] for each in (False, True))
    assert [each.iqm.value for each in low.groups] == [each.iqm.value for each in high.groups][::-1]
    assert low.groups[0].iqm.value < 8 and low.pairs[0].chance.value == 1


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("eval teachers:leave", "Add --env"),
        ("eval teachers:leave --env toys:Cue", "returned 1"),
        ("eval teachers:read_the_truth --env toys:Cue", "teachers.py"),
        ("eval teachers:absent --env toys:Cue", "absent"),
        ("eval teachers:always_high --env toys:Cue --info cost", "cost"),
    ],
)
def test_a_function_that_does_not_fit_is_named(command, words, capsys):
    assert main(command.split()) == 1
    assert words in capsys.readouterr().err

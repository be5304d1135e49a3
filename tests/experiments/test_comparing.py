"""Tables and plots, of run folders whose numbers the tests choose."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
from kit import ROOT

from troupe.cli.main import main
from troupe.experiments import compare, plot, plot_figure
from troupe.experiments.results.estimates import Estimate, chance_of_beating, interquartile_mean, interval_of_mean
from troupe.experiments.results.groups import find_runs, group_runs

SUMMARY = json.loads((ROOT / "tests/data/format-1/ppo/summary.json").read_text())


def write_run(
    path, score, seed=0, agent="ppo", env="Toy", rows=11, finished=True, curve=None, summary=None, **settings
):
    """By default its return climbs evenly to `score`, in 1,000 steps and ten minutes."""
    folder = Path(path)
    folder.mkdir(parents=True)
    (folder / "config.yaml").write_text(json.dumps({"agent": agent, "env": env, "seed": seed, **settings}))
    returns = np.linspace(0, score, 11)[:rows] if curve is None else curve
    lines = [{"steps": 100 * n, "seconds": 60 * n, "episode_return": float(x)} for n, x in enumerate(returns)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    if finished:
        own = {"eval_return": float(score), "env_steps": settings.get("steps", 100_000)} | (summary or {})
        (folder / "summary.json").write_text(json.dumps(SUMMARY | own))


def write_group(folder, scores, **settings):
    for seed, score in enumerate(scores):
        write_run(f"{folder}/{seed}", score, seed, **settings)


def iqm(*samples, axis=-1):
    return scipy.stats.trim_mean(np.concatenate(samples, axis=axis), 0.25, axis=axis)


def chance(one, two, axis=-1):
    wins = scipy.stats.mannwhitneyu(one, two, axis=axis, method="asymptotic").statistic
    return wins / one.shape[axis] / two.shape[axis]


def test_estimates_agree_with_scipy_on_each_environment_and_across_them():
    random, ranges = np.random.default_rng(0), {"A": (0, 100), "B": (-10, 10)}
    scaled = {}
    for (agent, mean, seeds), (env, (low, high)) in itertools.product(
        [("ppo", 0.6, 10), ("dqn", 0.5, 7)], ranges.items()
    ):
        scaled[agent, env] = random.normal(mean, 0.15, seeds).round(2)
        write_group(f"runs/{agent}-{env}", low + (high - low) * scaled[agent, env], agent=agent, env=env)
    found = compare("runs", score_ranges=ranges)
    for ranking, envs, scale in [(found.environments[0], "A", 100), (found.overall, "AB", 1)]:
        for group in ranking.groups:
            assert group.iqm.value == pytest.approx(iqm(*(scale * scaled[group.label, env] for env in envs)))
        (pair,) = ranking.pairs
        chances = [chance(scaled[pair.first, env], scaled[pair.second, env]) for env in envs]
        assert pair.chance.value == pytest.approx(np.mean(chances))


def test_three_seeds_get_students_interval_and_a_clean_win_wilsons():
    write_group("runs/ppo", [11, 12, 16])
    write_group("runs/dqn", [1, 2, 3], agent="dqn")
    (ranking,) = compare("runs").environments
    assert ranking.groups[0].iqm[1:] == pytest.approx(scipy.stats.ttest_1samp([11, 12, 16], 0).confidence_interval())
    assert ranking.pairs[0].chance[1:] == pytest.approx(scipy.stats.binomtest(3, 3).proportion_ci(method="wilson"))


def coverage(estimate, truth, repeats=1000):
    random = np.random.default_rng(0)
    return np.mean([low <= truth <= high for _, low, high in (estimate(random) for _ in range(repeats))])


@pytest.mark.parametrize("envs", [1, 3])
@pytest.mark.parametrize("seeds", [3, 5, 10])
def test_the_interval_of_the_iqm_covers_the_truth_on_normal_scores(seeds, envs):
    levels = np.arange(envs)[:, None] - (envs - 1) / 2  # symmetric, so the true IQM is 0
    assert 0.93 <= coverage(lambda random: interquartile_mean(list(random.normal(levels, 1, (envs, seeds)))), 0) < 0.995


def test_the_interval_of_the_iqm_covers_the_truth_where_a_seed_either_learns_or_does_not():
    assert coverage(lambda random: interquartile_mean([random.normal(random.choice([-1, 1], 5), 0.1)]), 0) > 0.9


@pytest.mark.parametrize(("lead", "spread"), [(0, 1), (1.5, 1), (0.5, 4)])
@pytest.mark.parametrize("seeds", [3, 5, 10])
def test_the_interval_of_a_chance_covers_the_truth_on_normal_scores(seeds, lead, spread):
    def estimate(random):
        return chance_of_beating([random.normal(lead, spread, seeds)], [random.normal(0, 1, seeds)])

    assert coverage(estimate, scipy.stats.norm.cdf(lead / np.hypot(1, spread)), repeats=500) >= 0.93


@pytest.mark.parametrize("seeds", [3, 5, 10])
def test_a_plots_band_covers_the_true_mean_on_normal_scores(seeds):
    low, high = interval_of_mean(np.random.default_rng(0).normal(size=(seeds, 2000)))
    assert 0.93 <= np.mean((low <= 0) & (high >= 0)) < 0.97


def write_failed(path, seed, **settings):
    write_run(path, 1, seed, finished=False, **settings)
    Path(path, "failure.json").write_text(json.dumps({"format": 1, "error": "the loss is NaN."}))


def test_a_failed_seed_loses_to_every_score():
    write_group("runs/steady", [1, 2, 3, 4, 5], agent="dqn")
    write_group("runs/fragile", [90, 91])
    for seed in (2, 3):
        write_failed(f"runs/fragile/{seed}", seed, rows=seed)
    write_run("runs/fragile/4", float("nan"), 4)
    write_group("runs/once", [10, 20, 30, 40], agent="pqn")
    write_failed("runs/once/4", 4, agent="pqn", rows=0)
    found = compare("runs")
    (ranking,) = found.environments
    assert [(each.label, each.failed, each.iqm.value) for each in ranking.groups] == [
        ("pqn", 1, 20),
        ("dqn", 0, 3),
        ("ppo", 3, -np.inf),
    ]
    assert (ranking.pairs[-1].first, ranking.pairs[-1].chance.value) == ("dqn", 0.6)
    assert str(found).splitlines()[5].split()[:4] == ["ppo", "5", "5", "3"]
    assert "runs/fragile/2 failed: the loss is NaN." in str(found)
    stored = json.loads(found.json())
    assert (stored["format"], stored["environments"][0]["groups"][2]["scores"]) == (2, [90, 91, None, None, None])
    assert legend_of(plot_figure("runs"))[1:] == ["ppo (4 of 5 seeds, 2 failed)", "pqn (4 of 5 seeds, 1 failed)"]


def test_failed_seeds_count_across_environments():
    for env in "AB":
        write_group(f"runs/dqn-{env}", [1, 2, 3], agent="dqn", env=env)
        write_group(f"runs/ppo-{env}", [9], env=env)
        write_failed(f"runs/ppo-{env}/1", 1, env=env)
    found = compare("runs")
    assert [(each.label, each.failed) for each in found.overall.groups] == [("dqn", 0), ("ppo", 2)]
    assert found.overall.groups[0].iqm.value == pytest.approx(1 / 8)
    assert "nan" not in str(found) + found.json().lower().replace("is nan", "")


def test_a_seed_that_finished_at_another_try_has_not_failed():
    write_failed("runs/first", 0)
    write_run("runs/second", 7)
    (group,) = compare("runs").environments[0].groups
    assert (group.scores, group.failed) == ([7], 0)


def test_a_group_does_not_lead_on_the_few_seeds_that_have_finished():
    write_group("runs/steady", [1, 2, 3, 4, 5], agent="dqn")
    write_group("runs/killed", [90, 91])
    for seed in (2, 3, 4):
        write_run(f"runs/killed/{seed}", 1, seed, finished=False)
    found = compare("runs")
    (ranking,) = found.environments
    assert [(each.label, each.missing, each.iqm.value) for each in ranking.groups] == [("dqn", 0, 3), ("ppo", 3, 90.5)]
    assert ranking.pairs[0].chance.low == 0 and ranking.pairs[0].chance.high > 0.6
    assert "2 of 5" in str(found)


def test_steps_are_those_that_the_runs_took():
    for seed, steps in enumerate([3000, 7000]):
        write_run(f"runs/{seed}", 1, seed, steps=50_000, target_return=1, summary={"env_steps": steps})
    write_run("offline", 1, agent="bc", dataset="d.npz", summary={"env_steps": 0, "learner_steps": 1234})
    assert "3,000 to 7,000" in str(compare("runs")) and "50,000" not in str(compare("runs"))
    assert compare("offline").environments[0].groups[0].steps == 1234


def test_an_early_evaluation_is_no_final_score():
    write_run("runs/evaluated", 1)
    write_run("runs/resumed", 9, agent="dqn", eval_episodes=0, summary={"eval_return": None})
    Path("runs/resumed/metrics.jsonl").write_text('{"steps": 200, "eval_return": 9.5}\n{"steps": 15000}\n')
    assert [group.label for group in compare("runs").environments[0].groups] == ["ppo"]


def test_only_the_chances_that_are_shown_are_worked_out(monkeypatch):
    for group in range(12):
        write_group(f"runs/{group}", [group, group + 1], epochs=group + 1)
    calls = []
    monkeypatch.setattr(Estimate, "__new__", lambda kind, *parts: calls.append(1) or tuple.__new__(kind, parts))
    found = compare("runs")
    assert len(str(found).splitlines()) > 12 + 11 and len(calls) <= 3 * 12 + 11
    assert len(json.loads(found.json())["environments"][0]["pairs"]) == 66


def test_the_command_prints_text_markdown_and_json(capsys):
    write_group("old", [1, 2, 3, 100])
    write_group("new", [3, 4, 5, 6])

    def printed(*flags):
        assert main(["compare", "old", "new", "--labels", "a, (b)", "<i>|*x*", *flags]) == 0
        return capsys.readouterr().out

    (ranking,) = json.loads(printed("--json"))["environments"]
    assert [(group["label"], group["iqm"]["value"]) for group in ranking["groups"]] == [
        ("<i>|*x*", 4.5),
        ("a, (b)", 2.5),
    ]
    assert ranking["pairs"][0]["chance"]["value"] == 11.5 / 16
    assert printed().splitlines()[3].split() == ["<i>|*x*", "4", "4", "100,000", "4.500", "-4.485", "to", "13.485"]
    assert r"| \<i\>\|\*x\* | a, (b) | 0.72 |" in printed("--markdown")


def test_runs_that_cannot_be_compared_are_named(refused):
    write_group("runs/ppo", [1, 2])
    write_run("runs/longer", 3, agent="dqn", steps=500)
    write_run("runs/live", 9, seed=2, finished=False)
    write_run("runs/easier", 9, env_args={"length": 1})
    write_run("runs/broken", 9, seed="x")
    write_run("runs/torn", 9, seed=4)
    Path("runs/torn/summary.json").write_text("{")
    found = compare("runs")
    assert [[group.scores for group in ranking.groups] for ranking in found.environments] == [[[3], [1, 2]], [[9]]]
    assert found.environments[0].groups[0].iqm == (3, None, None)
    assert found.overall is None
    for words in (
        "runs/live: it has not finished",
        "left out runs/broken",
        "runs/torn: its summary.json",
        "alone on Toy length=1",
        "given different steps: 500 for dqn; 100000 for ppo",
    ):
        assert words in str(found)
    with refused("nothing to compare", "runs/live"):
        compare("runs/live", metric="episode_return")
    with refused("Did you mean eval_return"):
        compare("runs", metric="eval_retrun")
    with refused("one label for each folder"):
        compare("runs", labels=["a", "b"])
    with refused("under the folders of both"):
        compare(["runs", "runs/ppo"], labels=["a", "b"])


def test_runs_meet_where_the_metric_was_measured():
    write_run("runs/easy", 1, env_args={"length": 1}, eval_env_args={"length": 9})
    write_run("runs/hard", 2, env_args={"length": 9})
    assert [(each.env, len(each.groups)) for each in compare("runs").environments] == [("Toy length=9", 2)]
    assert [each.env for each in compare("runs", metric="episode_return").environments] == [
        "Toy length=1",
        "Toy length=9",
    ]


def legend_of(figure):
    return [text.get_text() for text in figure.axes[0].get_legend().get_texts()]


def test_a_repeated_seed_counts_once():
    write_group("runs/first", [1, 2, 3])
    write_group("runs/again", [1, 2, 5], log_every=7, key="secret.pem")
    Path("linked").mkdir()
    Path("linked/runs").symlink_to(Path("runs").absolute())
    assert legend_of(plot_figure(["linked", "runs/first"])) == ["ppo (6 runs of 3 seeds)"]
    assert compare("runs").environments[0].groups[0].scores == [1, 2, 4]
    assert legend_of(plot_figure(["runs/first", "runs/again"], labels=["_a", "$b$"])) == [
        " _a (3 seeds)",
        r"\$b\$ (3 seeds)",
    ]


def test_numbers_in_labels_are_rounded_only_while_they_stay_apart():
    write_run("runs/a", 1, learning_rate=0.00123456, discount=0.99991)
    write_run("runs/b", 1, learning_rate=0.002, discount=0.99992)
    labels = [group.label for group in compare("runs").environments[0].groups]
    assert labels == ["ppo learning_rate=0.00123 discount=0.99991", "ppo learning_rate=0.002 discount=0.99992"]


def test_add_ons_and_their_settings_part_groups_and_a_users_add_on_is_not_imported():
    write_run("runs/plain", 3)
    write_run("runs/curious", 2, add=["rnd"], rnd_scale=0.5)
    write_run("own", 1, add=["gone:surprise"], surprise_scale=2)
    plain, curious = (group.label for group in compare("runs").environments[0].groups)
    assert "add=[]" in plain and "add=['rnd']" in curious and "rnd_scale=0.5" in curious
    assert compare("own").environments[0].groups[0].scores == [1]


def test_a_line_is_the_mean_and_its_band_is_what_the_caption_says():
    scores = np.random.default_rng(0).normal(10, 3, 8)
    write_group("runs", scores)
    for band, caption, ends in [
        ("interval", "95% confidence interval", scipy.stats.ttest_1samp(scores, 0).confidence_interval()),
        ("range", "range", (scores.min(), scores.max())),
    ]:
        figure = plot_figure("runs", x="time", band=band)
        (axes,) = figure.axes
        assert axes.lines[0].get_xydata()[-1] == pytest.approx([10, scores.mean()])
        corners = axes.collections[0].get_paths()[0].vertices
        at_the_end = corners[corners[:, 0] == 10, 1]
        assert (at_the_end.min(), at_the_end.max()) == pytest.approx(ends, abs=0.05)
        assert (axes.get_xlabel(), caption in figure.get_supxlabel()) == ("minutes of training", True)
    assert plot("runs", "curves.pdf").read_bytes().startswith(b"%PDF")
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_runs_whose_times_do_not_overlap_still_give_a_point():
    write_run("runs/quick", 0, curve=[1, 2])
    write_run("runs/slow", 0, seed=1, curve=[np.nan, np.nan, 4, 9])
    assert plot_figure("runs", x="time").axes[0].lines[0].get_xydata().tolist() == [[120, 3]]


def test_smoothing_is_a_centred_mean():
    write_run("run", 0, curve=[0, 0, 0, 0, 0, 9, 0, 0, 0, 0, 0])
    x, y = plot_figure("run", smooth=0.2).axes[0].lines[0].get_data()
    assert y == pytest.approx(np.interp(x, [300, 400, 600, 700], [0, 3, 3, 0]))


def test_a_run_that_cuts_a_line_short_or_lacks_the_metric_is_named(capsys):
    write_run("runs/whole", 1)
    write_run("runs/short", 1, seed=1, rows=4)
    write_run("runs/blank", 1, seed=2, rows=0)
    assert legend_of(plot_figure("runs")) == ["ppo (2 of 3 seeds)"]
    warnings = capsys.readouterr().err
    assert "left out runs/blank" in warnings
    assert "runs/short cuts the line of ppo short, at 300 steps" in warnings


@pytest.mark.parametrize(("lines", "envs"), [(1, 1), (24, 1), (5, 4)])
def test_legends_cover_no_panel_and_lie_within_the_figure(lines, envs):
    for line, env in itertools.product(range(lines), range(envs)):
        settings = {"learning_rate": (line + 1) / 7e3, "gae_lambda": line / 37, "hidden_sizes": [line + 1] * 3}
        write_run(f"runs/{env}-{line}", line, env=f"Toy{env}", **settings)
    figure = plot_figure("runs", title="All")
    figure.draw_without_rendering()
    for axes in figure.axes:
        legend = axes.get_legend().get_window_extent()
        assert not any(legend.overlaps(other.get_window_extent()) for other in figure.axes)
        assert not legend.overlaps(axes.xaxis.label.get_window_extent())
        assert all(figure.bbox.contains(*corner) for corner in legend.corners())
        assert axes.get_window_extent().height > 2 * figure.dpi
        assert len({(line.get_color(), line.get_linestyle()) for line in axes.lines}) == lines


def test_warm_starts_with_a_source_for_each_seed_are_one_group_and_two_shared_sources_are_two():
    for seed in range(3):
        write_run(f"own/{seed}", seed, seed, init_from=f"/clones/{seed}")
    write_group("shared/a", [1, 2], init_from="/clones/a")
    write_group("shared/b", [3, 4], init_from="/clones/b")
    assert [len(group_runs(find_runs(folder)[0])) for folder in ("own", "shared")] == [1, 2]


def test_runs_are_grouped_by_the_content_of_their_data_and_not_its_path():
    for seed, (path, content) in enumerate([("/old/d.npz", "a"), ("/new/d.npz", "a"), ("/old/d.npz", "b")]):
        write_run(f"runs/{seed}", seed, seed, agent="bc", dataset=path)
        record = {"format": 1, "dataset": {"sha256": content * 64, "place": "../d.npz"}}
        Path(f"runs/{seed}/data.json").write_text(json.dumps(record))
    assert [group.scores for group in compare("runs").environments[0].groups] == [[2], [0, 1]]


def test_a_score_of_episodes_that_were_cut_is_marked():
    write_run("runs/endless", 1, summary={"eval_cut_episodes": 3})
    assert "runs/endless: 3 of its final episodes were cut" in str(compare("runs"))

"""Population-based training."""

import json
import random
from pathlib import Path

import hypothesis
import imageio
import pytest
from hypothesis import strategies
from kit import (
    OFFLINE,
    assert_trees_close,
    cue_dataset,
    flags,
    rows_of,
    small,
    some_of,
    summary_of,
    train_small,
    troupe,
)
from studies import graded_runs, shared_programs, unsearched  # noqa: F401

from troupe.cli.main import main
from troupe.configs.catalog import BUILT_IN, config_type
from troupe.experiments import compare, load_policy, plot_figure, resume, sweep
from troupe.experiments.storage.checkpoints import newest_checkpoint
from troupe.experiments.storage.run_folder import RunFolder
from troupe.experiments.sweeps import copying
from troupe.experiments.sweeps.population import choose_copies
from troupe.experiments.sweeps.ranking import Ranking
from troupe.experiments.sweeps.search_space import SearchSpace

GRADE = "loss_settings.grade"


def population(grades="0..1", **options):
    own = {"out": "s", "population": 4, "metric": "learner/grade", "rerun": False, "search": {GRADE: grades}}
    return sweep("ppo", quiet=True, **unsearched(graded_runs() | own | options))


def generations(folder="s"):
    return json.loads(Path(folder, "results.json").read_text())["generations"]


def hashes(folder):
    return [summary_of(each)["params_sha256"] for each in sorted(Path(folder).glob("member-*"))]


def test_a_population_climbs_and_ends_with_its_best_member_its_schedule_and_a_picture():
    result = population(rerun=True, seeds=1, steps=256)
    first, *_, last = ([member["score"] for member in each["members"]] for each in generations())
    assert sum(last) > sum(first) + 0.5
    assert rows_of(result.best)[-1]["learner/grade"] == max(last) > max(first)
    assert load_policy(result)([1.0]) in (5, 6) and imageio.v3.imread(result.lineage).std() > 10

    def grade_at(steps):
        return [each["values"][GRADE] for each in result.schedule if each["steps"] < steps][-1]

    (again,) = Path("s/rerun").glob("*/seed-1000")
    expected = [grade_at(steps) for steps in range(32, 257, 32)]
    assert [row["learner/grade"] for row in rows_of(again)] == pytest.approx(expected) and len(set(expected)) > 1
    for entry in result.schedule:  # each member did train so
        (row,) = (row for row in rows_of(f"s/member-{entry['member']:03d}") if row["steps"] == entry["steps"] + 32)
        assert row["learner/grade"] == pytest.approx(entry["values"][GRADE])
    assert json.loads(Path("s/schedule.json").read_text())["schedule"] == result.schedule
    copies = [(g["steps"], f"member-{m['copies']:03d}") for g in generations() for m in g["members"] if "copies" in m]
    recorded = [each for file in Path("s").glob("*/changes.json") for each in json.loads(file.read_text())["changes"]]
    assert sorted((each["steps"], each["copied"]) for each in recorded) == copies and len(copies) == 7
    assert sum(len(marks.get_offsets()) for marks in plot_figure("s").axes[0].collections) == 7
    assert sorted(group.label for group in compare("s").environments[0].groups) == [
        f"ppo member=00{n}" for n in range(4)
    ]
    for run in Path("s").glob("member-*"):
        assert summary_of(run)["best_eval_return"] == max(row["eval_return"] for row in rows_of(run))
    assert population(rerun=True, seeds=1, steps=256) == result


@pytest.mark.parametrize("agent", some_of(["dqn", "ppo", "sac", "r2d2"], lambda agent: agent == "dqn"))
def test_a_copy_has_the_weights_optimiser_statistics_and_replay_of_its_source(agent, capsys):
    for seed, name in enumerate(("strong", "weak")):
        train_small(agent, normalize_observations=True, seed=seed, steps=128 + 64 * (not seed), out=name)
    own, rate = load_policy("weak").params(), small(agent)["learning_rate"]
    for _ in range(2):
        copying.copy_member(RunFolder("strong"), RunFolder("weak"), 0, {"learning_rate": 1}, {"learning_rate": rate})
    states = [newest_checkpoint(Path(name, "checkpoints")).read("training")["learner"] for name in ("strong", "weak")]
    assert states[0].pop("key").tolist() != states[1].pop("key").tolist()
    assert_trees_close(*states, atol=0)
    for which in ("best", 128):
        assert_trees_close(load_policy("weak", checkpoint=which).params(), own, atol=0)
    assert len(json.loads(Path("weak/changes.json").read_text())["changes"]) == 1
    replays = [max(Path(name).glob("checkpoints/*/replay")) for name in ("strong", "weak")]
    assert len({(each / "items-0.rows").read_bytes() for each in replays}) == 1
    assert resume("weak", steps=256, quiet=True).env_steps == 256 and "warning" not in capsys.readouterr().err


def test_a_host_member_without_copying_ends_as_alone():
    settings = small("dqn", steps=128, eval_every=50, log_every=25)
    options = {"population": 2, "replace_share": 0, "rerun": False, "search": {"learning_rate": "log:1e-3..1e-2"}}
    result = sweep("dqn", out="s", quiet=True, **unsearched(options | settings))
    alone = train_small("dqn", **settings | result.members[1]["values"], seed=1)
    assert hashes("s")[1] == alone.params_sha256
    for key in ("steps", "episode_return", "eval_return", "learner/loss"):
        assert [row.get(key) for row in rows_of("s/member-001")] == [row.get(key) for row in rows_of(alone)]


@pytest.mark.slow
@pytest.mark.parametrize("env", ["pure_toys:Cue", "toys:Cue"])
def test_a_killed_and_resumed_population_ends_as_the_unbroken_one(env, capsys):
    settings = graded_runs(env=env, steps=192, eval_every=64, callbacks=["studies:dies_once"])
    del settings["learning_rate"]
    words = ["sweep", "ppo", *flags(settings), "--population=3", "--metric=learner/grade", "--jobs=1", "--no-rerun"]
    words += ["--search", f"{GRADE}=0..1", "learning_rate=log:1e-3..1e-2"]
    assert main([*words, "--out=unbroken"]) == 0
    unbroken = capsys.readouterr().out
    weak = next(number for number, member in enumerate(generations("unbroken")[0]["members"]) if "copies" in member)
    Path(f"die-member-{weak:03d}-96").touch()  # just after it has copied
    assert troupe(*words, "--out=s").returncode == -9
    assert main([*words, "--out=s"]) == 0
    assert capsys.readouterr().out == unbroken.replace("unbroken", "s")
    assert hashes("s") == hashes("unbroken") and generations() == generations("unbroken")


@pytest.mark.parametrize("env", some_of(["pure_toys:Cue", "toys:Cue"], lambda env: env != "toys:Cue"))
def test_two_copies_of_one_member_with_the_same_settings_draw_other_random_numbers(env):
    train_small("dqn", env=env, steps=64, out="source")
    ends = []
    for seed, name in enumerate(("one", "two"), start=1):
        copying.copy_member(RunFolder("source"), RunFolder(name), seed, {}, {})
        ends.append(resume(name, steps=128, quiet=True).params_sha256)
    keys = [newest_checkpoint(Path(name, "checkpoints")).read("training")["learner"]["key"] for name in ("one", "two")]
    assert ends[0] != ends[1] and keys[0].tolist() != keys[1].tolist()


@pytest.mark.slow
def test_a_population_that_is_stopped_amid_its_copies_ends_as_the_unbroken_one(monkeypatch):
    def copies_and_stops(*arguments):
        monkeypatch.undo()
        monkeypatch.chdir(here)
        copying.copy_member(*arguments)
        raise KeyboardInterrupt

    here = Path.cwd()
    population(out="unbroken", replace_share=0.5)
    monkeypatch.setattr("troupe.experiments.sweeps.population.copy_member", copies_and_stops)
    with pytest.raises(KeyboardInterrupt):
        population(replace_share=0.5)
    population(replace_share=0.5)
    assert hashes("s") == hashes("unbroken") and generations() == generations("unbroken")


@pytest.mark.slow
@pytest.mark.parametrize("share", [0.25, 0])
def test_a_member_that_diverges_is_replaced_or_counted_as_failed(share, capsys):
    result = population([-1, 1, 2, 3], replace_share=share, steps=96)
    (diverged,) = (number for number, member in enumerate(generations()[0]["members"]) if "failure" in member)
    assert "updates in a row were skipped" in capsys.readouterr().err
    assert generations()[0]["members"][diverged]["values"] == {GRADE: -1}
    assert (result.members[diverged]["score"] is None) == (share == 0)
    assert str(result).count("failed") == [member["score"] for member in result.members].count(None)
    assert max(member["score"] or 0 for member in result.members) == 3


@pytest.mark.slow
def test_a_population_takes_more_steps_and_copies_where_it_had_ended(refused):
    population(steps=64)
    before = generations()
    result = population(steps=128)
    assert [each["steps"] for each in generations()] == [32, 64, 96, 128] and generations()[0] == before[0]
    assert any("copies" in member for member in generations()[1]["members"])
    for number, member in enumerate(result.members):
        assert rows_of(f"s/member-{number:03d}")[-1]["learner/grade"] == pytest.approx(member["values"][GRADE])
    with refused("has population 4, not 5"):
        population(steps=128, population=5)
    with refused("has the ranking"):
        population(steps=128, minimize=True)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"search": {"hidden_sizes": [[4], [8]]}}, ["hidden_sizes cannot change in a population"]),
        ({"search": {"num_envs": [4, 8]}}, ["num_envs cannot change in a population"]),
        ({"search": {"env_args.continuous": [0, 1]}}, ["env_args cannot change in a population"]),
        ({"search": {"target_kl": [None, 0.01]}}, ["in a population, target_kl cannot change", "other shapes"]),
        ({"search": {}}, ["Add --search"]),
        ({"prune": True}, ["Leave out --prune"]),
        ({"target_return": 5}, ["Leave out --target-return"]),
        ({"learners": 2, "actors": 2}, ["cannot pause learners"]),
    ],
)
def test_what_a_population_cannot_do_is_named_before_anything_trains(options, words, refused):
    with refused(*words):
        population(**options)
    assert not Path("s").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "way", [{"actors": 1}, {"actors": 2, "replay": "memory"}, {"replay": "reverb"}, {"jobs": 2}, {"dataset": "cue.npz"}]
)
def test_a_population_trains_in_every_way_of_running(way):
    cue_dataset()
    settings = small("dqn", steps=1200, eval_every=400, loss="studies:graded", **way)
    options = {"population": 2, "metric": "learner/grade", "rerun": False, "search": {GRADE: "0.1..1"}}
    result = sweep("dqn", out="s", quiet=True, **options, **settings)
    assert result.eval_return == 8 and any("copies" in member for member in generations()[0]["members"])
    assert [each["score"] for each in result.members] == pytest.approx(
        [each["values"][GRADE] for each in result.members]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "env"),
    [*((agent, None) for agent in BUILT_IN), ("ppo", "games:Nim"), ("dqn", "jaxmarl/MPE_simple_spread_v3")],
)
def test_every_agent_trains_as_a_population_and_resumes_with_other_numbers(agent, env):
    cue_dataset(continuous=agent == "td3bc")
    settings = small(agent, steps=320, eval_every=160, **{"env": env} if env else {})
    settings |= {"dataset": "cue.npz"} if agent in OFFLINE else {}
    options = {"population": 2, "rerun": False, "search": {"learning_rate": "log:1e-4..1e-2"}}
    options["metric"] = "learner/learning_rate"  # in which the two members never tie
    result = sweep(agent, out="s", quiet=True, **unsearched(options | settings))
    assert any("copies" in member for member in generations()[0]["members"])
    assert not any("failure" in member for member in result.members)
    before = summary_of(result.best)["learner_steps"]
    assert resume(result, steps=480, learning_rate=1e-5, quiet=True).learner_steps > before


def test_a_population_searches_over_the_setting_of_an_add_on():
    search = {"rnd_scale": "0.1..1"}
    result = population(add=["rnd"], search=search, population=2, metric="learner/rnd/bonus", steps=64)
    (copy,) = (member for member in generations()[0]["members"] if "copies" in member)
    scales = [RunFolder(f"s/member-{number:03d}").load_configs()[1].rnd_scale for number in range(2)]
    assert scales == [member["values"]["rnd_scale"] for member in result.members]
    assert copy["next"]["rnd_scale"] in set(scales) - {copy["values"]["rnd_scale"]}


def test_a_member_that_a_callback_stops_is_never_copied():
    def stops_the_best(run, row):
        if row["learner/grade"] == 3:
            run.stop()

    population([1, 2, 3], population=3, steps=128, eval_every=64, callbacks=[stops_the_best])
    (stopped,) = (member for member in generations()[0]["members"] if member["values"] == {GRADE: 3})
    assert "a callback has stopped it" in stopped["failure"] and "copies" in stopped


SCORES = strategies.lists(strategies.none() | strategies.integers(0, 5), min_size=2, max_size=12)


@hypothesis.given(SCORES, strategies.sampled_from([0.1, 0.25, 0.5]), strategies.booleans())
def test_only_the_worst_copy_and_only_from_the_best_who_copy_nobody(scores, share, minimize):
    failed = {member for member, score in enumerate(scores) if score is None}
    copies = choose_copies(scores, failed, share, Ranking(minimize=minimize), random.Random(0))
    merit = [-99 if score is None else -score if minimize else score for score in scores]
    count = -(-len(scores) * round(share * 100) // 100)
    assert not copies.keys() & set(copies.values()) and (failed <= copies.keys() or len(failed) == len(scores))
    for weak, strong in copies.items():
        assert merit[weak] < merit[strong] and sum(each > merit[strong] for each in merit) < count
        assert weak in failed or sum(each < merit[weak] for each in merit) < count
    assert copies or len(set(merit)) == 1


def test_first_settings_cover_the_search_and_perturbed_ones_stay_inside_it():
    search = {
        "learning_rate": "log:1e-4..1",
        "gae_lambda": "0..1",
        "epochs": "1..4",
        "clip_range": [0.4, 0.1, 0.2, 0.3],
    }
    space, draws = SearchSpace(search, config_type("ppo")(), "ppo"), random.Random(0)
    rates, lambdas, epochs, clips = map(sorted, zip(*(each.values() for each in space.spread(4, draws)), strict=True))
    assert [10.0 ** (n - 4) <= rates[n] < 10.0 ** (n - 3) and n <= 4 * lambdas[n] < n + 1 for n in range(4)] == [
        True
    ] * 4
    assert (epochs, clips) == ([1, 2, 3, 4], [0.1, 0.2, 0.3, 0.4])
    start = {"learning_rate": 0.01, "gae_lambda": 0.95, "epochs": 1, "clip_range": 0.4}
    moved = [space.perturb(start, draws) for _ in range(400)]
    steps = {"learning_rate": (0.008, 0.0125), "gae_lambda": (0.85, 1), "epochs": (2,), "clip_range": (0.3,)}
    for name, usual in steps.items():
        assert 0.68 < sum(round(each[name], 6) in usual for each in moved) / 400 < 0.88
    assert all(
        1e-4 <= rate <= 1 and 0 <= trace <= 1 and 1 <= count <= 4 for rate, trace, count, _ in map(dict.values, moved)
    )

"""`init_from` takes all that fits of another run."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from kit import RAW, ROOT, cue_dataset, flags, rows_of, small, some_of, summary_of, train_small

from troupe.agents import build
from troupe.cli.main import main
from troupe.experiments import load_policy, resume, train
from troupe.experiments.storage.checkpoints import newest_checkpoint

DATA = ROOT / "tests" / "data" / "format-1"


def train_from(source, agent, **changes):
    """With no word about the network, as a user would."""
    settings = {key: value for key, value in small(agent).items() if key not in ("hidden_sizes", "learning_rate")}
    return train(agent, init_from=source, **settings | changes)


def learner_of(run):
    return newest_checkpoint(Path(run, "checkpoints")).read("training")["learner"]


def clone(agent="bc", continuous=False, **settings):
    cue_dataset(continuous=continuous)
    return train_small(agent, dataset="cue.npz", env_args={"continuous": continuous}, steps=200, **settings)


@pytest.mark.parametrize(
    ("source", "agent", "continuous", "settings"),
    some_of(
        [
            ("bc", "ppo", True, {"normalize_observations": True}),
            ("crr", "impala", False, {}),
            ("bc", "vmpo", False, {}),
        ],
        lambda _, agent, *__: agent == "ppo",
    ),
)
def test_a_clone_scores_the_same_at_first_and_no_worse_after_training(source, agent, continuous, settings, capsys):
    cloned = clone(source, continuous, **settings)
    result = train_from(cloned, agent, env_args={"continuous": continuous}, steps=1600, eval_every=1600)
    first = next(row["eval_return"] for row in rows_of(result) if "eval_return" in row)
    assert first == pytest.approx(cloned.eval_return, abs=0.05)
    assert result.eval_return > cloned.eval_return - 0.3 > 7
    assert rows_of(result)[2]["episode_return"] > 6  # the actor has it too; random play earns 4 or less
    said = capsys.readouterr().err
    assert "took: network/" in said
    assert "network/value_head" in said.partition("starts afresh: ")[2]
    assert "activation relu" in said.partition("set to suit: ")[2]
    assert "warning" not in said


@pytest.mark.parametrize("share_torso", [False, True])
def test_during_the_value_warmup_only_what_the_policy_does_without_learns(share_torso):
    settings = {"hidden_sizes": [4], "num_envs": 4, "sequence_length": 2, "minibatches": 1, "share_torso": share_torso}
    parts = build("ppo", "toys:Cue", steps=40, value_warmup=0.3, **RAW, **settings)
    learner = parts.learner(table := parts.table())
    actor, ones, no = parts.actor(learner, table, num_envs=4), np.ones((4, 1), np.float32), np.zeros(4, bool)

    def modules_moved():
        before = learner.params()["network"]
        while not learner.can_step():
            actor.observe(ones, 1.0 * actor.select_action(ones), no, no)
        learner.step()
        after = learner.params()["network"]
        return {
            name.partition("/")[0]
            for name in after
            if "w" in after[name] and (after[name]["w"] != before[name]["w"]).any()
        }

    assert modules_moved() == modules_moved() == ({"value_head"} if share_torso else {"value", "value_head"})
    assert modules_moved() == {"logits", "value_head"} | ({"shared"} if share_torso else {"policy", "value"})


def test_the_same_agent_takes_critics_targets_and_statistics_and_skips_its_random_steps(capsys):
    source = train_small("td3", normalize_observations=True, steps=1200)
    result = train_from(source, "td3", env="toys:Constant", steps=4, random_steps=0)
    for copy in ("params", "targets"):
        jax.tree.map(np.testing.assert_array_equal, learner_of(result)[copy], learner_of(source)[copy])
    assert (learner_of(source)["targets"]["critic"] != learner_of(source)["params"]["critic"]).any()
    assert "took: critic, policy, reward_size, statistics" in capsys.readouterr().err

    result = train("td3", "toys:Cue", env_args={"continuous": True}, init_from=source, steps=32, log_every=32)
    assert rows_of(result)[-1]["episode_return"] > 6.5


def test_layers_that_no_longer_fit_are_named_and_the_rest_is_taken(capsys):
    shutil.copytree(DATA / "td3", "old")
    result = train_from("old", "td3", env="tasks:Putt", env_args={}, steps=4)
    said = capsys.readouterr().err
    assert "policy/linear (b[4] w[3, 4] here, b[4] w[1, 4] there)" in said
    assert "warning: the policy will not act as" in said
    np.testing.assert_array_equal(
        learner_of(result)["params"]["policy"][16:], learner_of("old")["params"]["policy"][8:]
    )


@pytest.mark.parametrize(("source", "agent"), [("bc", "ppo"), ("ppo", "ppo")])
def test_a_run_of_format_1_is_a_source(source, agent):
    policy = load_policy(train_from(DATA / source, agent, env_args={"continuous": True}, steps=4, quiet=True))
    observations = np.random.RandomState(0).uniform(-1, 1, (6, 1)).astype(np.float32)
    actions = json.loads((DATA / "actions.json").read_text())[source]
    np.testing.assert_allclose([policy(each) for each in observations], actions, atol=1e-4)


def test_a_source_that_cannot_serve_is_refused_and_leaves_no_folder(refused):
    continuous = {"env_args": {"continuous": True}, "out": "run"}
    with refused("nothing in", "policy/linear b[4] w[1, 4]", "network/policy/~/torso/linear b[7] w[1, 7]"):
        train_from(DATA / "bc", "ppo", hidden_sizes=[7], **continuous)
    with refused("nothing in", "q/linear"):
        train_from(DATA / "dqn", "ppo", **continuous)
    with refused("activation relu", "tanh"):
        train_from(DATA / "bc", "ppo", activation="tanh", **continuous)
    with refused("as pixels", "as codes"):
        train_from(DATA / "dqn", "dqn", env="toys:PixelCue", uint8="codes", out="run")
    with refused("nowhere", "does not exist"):
        train_from("nowhere", "ppo", **continuous)
    assert not Path("run").exists()
    with refused("init_from", "set_params"):
        build("ppo", "CartPole-v1", init_from=DATA / "bc")


def test_a_resume_needs_no_source_with_or_without_a_checkpoint(refused):
    shutil.copytree(DATA / "bc", "source")
    result = train_from("source", "ppo", env_args={"continuous": True}, steps=64, quiet=True)
    shutil.rmtree("source")
    shutil.rmtree(result.folder / "checkpoints")
    (result.folder / "summary.json").unlink()
    assert resume(result, quiet=True).params_sha256 == result.params_sha256
    assert resume(result, steps=96, quiet=True).learner_steps == result.learner_steps * 3 / 2
    with refused("init_from", "cannot change"):
        resume(result, init_from=DATA / "bc")


@pytest.mark.slow
def test_actors_in_other_processes_start_with_what_was_taken():
    result = train_from(clone(), "ppo", actors=1, steps=96, log_every=1, quiet=True)
    first = next(row["episode_return"] for row in rows_of(result) if "episode_return" in row)
    assert first > 6.5  # a few episodes of sampled actions, where a new policy earns 4


def sensing(sizes, motors=None):
    return {"env": "recorded_tasks:Sensors", "env_args": {"sizes": sizes, "motors": motors}}


@pytest.mark.parametrize(
    ("before", "after"),
    [({"left": 1}, {"right": 1}), ({"a": 1, "b": 1}, {"z": 1, "b": 1}), ({"a": 1, "b": 2}, {"a": 2, "b": 1})],
    ids=["another key", "a renamed key that sorts elsewhere", "other widths of the same sum"],
)
def test_a_layer_that_read_other_parts_of_the_observation_starts_afresh(before, after, capsys, trained):
    source = trained("dqn", **sensing(before), steps=64)
    warm = train_from(source, "dqn", **sensing(after), steps=4)
    theirs, taken = (load_policy(run).params()["q"] for run in (source, warm))
    is_same = jax.tree.map(np.array_equal, taken, theirs)
    assert [name for name in taken if not jax.tree.all(is_same[name])] == ["linear"]
    assert "q/linear (for other parts" in capsys.readouterr().err.partition("did not fit: ")[2]


@pytest.mark.slow
def test_a_head_for_other_parts_of_the_action_starts_afresh(capsys):
    source = train_small("ppo", **sensing({"a": 1}, ["left", "right"]), steps=16)
    train_from(source, "ppo", **sensing({"a": 1}, ["right", "up"]), steps=16)
    said = capsys.readouterr().err
    assert "logits" in said.partition("starts afresh: ")[2].splitlines()[0]
    assert "network/policy/~/torso/linear" in said.partition("took: ")[2].splitlines()[0]


def test_the_same_parts_are_taken_whole(capsys, trained):
    train_from(trained("dqn", **sensing({"a": 1, "b": 1}), steps=64), "dqn", **sensing({"b": 1, "a": 1}), steps=4)
    assert "took: q, reward_size, statistics\n" in capsys.readouterr().err


def test_the_networks_of_an_add_on_are_taken_if_both_runs_have_it_and_else_start_afresh(capsys):
    first = train_from(DATA / "ppo", "ppo", env_args={"continuous": True}, add=["rnd"], steps=4)
    assert "rnd" in capsys.readouterr().err.partition("starts afresh: ")[2].splitlines()[0]
    train_from(first, "ppo", env_args={"continuous": True}, add=["rnd"], rnd_scale=0.5, steps=4)
    said = capsys.readouterr().err
    assert "rnd" in said.partition("took: ")[2].splitlines()[0] and "afresh" not in said


def test_a_run_of_format_2_without_the_groups_added_since_is_a_source(capsys):
    train_from(DATA.with_name("format-2") / "runs" / "d4pg", "d4pg", steps=4)
    assert "took: critic, policy" in capsys.readouterr().err


def test_iql_goes_on_online_with_its_critics_and_its_dataset(capsys):
    cue_dataset(expert_share=0.35)
    offline = train_small("iql", dataset="cue.npz", steps=400, critics=3, out="offline")
    online = small("iql", steps=400, min_replay_size=64, samples_per_insert=16, eval_every=200, log_every=100)
    assert main(["train", "iql", *flags(online), "--init-from", "offline", "--out", "online"]) == 0
    report = "".join(capsys.readouterr())
    assert (
        "took: critic, policy, reward_size, statistics, value" in report
        and "cue.npz" in report
        and "afresh" not in report
    )
    scores = [row["eval_return"] for row in rows_of("online") if "eval_return" in row]
    assert scores[0] == offline.eval_return == 8 == min(scores)
    assert summary_of("online")["env_steps"] >= 400 and summary_of("online")["learner_steps"] > 200

"""`auto` chooses an agent and its settings, and `--search auto` what to tune."""

import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from kit import cue_dataset, flags, small, summary_of

from troupe.agents import build
from troupe.cli.main import main
from troupe.configs.catalog import BUILT_IN, config_type
from troupe.configs.layers import Layer
from troupe.configs.sweep import SweepConfig
from troupe.configs.yaml_text import plain, read_mapping
from troupe.experiments import resume, sweep, train
from troupe.experiments.sweeps.launch import _agents_ranges
from troupe.experiments.sweeps.search_space import SearchSpace
from troupe.experiments.training.choosing import with_auto_chosen
from troupe.experiments.training.settings import settle_run

CONTINUOUS = {"env": "toys:Cue", "env_args": {"continuous": True}}


def chosen(**settings):
    return settle_run(*with_auto_chosen("auto", [Layer(settings)], quiet=True))


def test_auto_learns_says_what_it_chose_and_leaves_an_ordinary_run(capsys):
    assert main(["train", "auto", "--env", "tasks:FarCue", "--steps", "1400", "--out", "run"]) == 0
    assert "auto chose dqn, because the actions are discrete" in capsys.readouterr().err
    assert summary_of("run")["eval_return"] > 7.5
    assert plain(read_mapping(Path("run/config.yaml"))).items() >= {"agent": "dqn", "preset": "none"}.items()
    assert resume("run", steps=1450, quiet=True).env_steps == 1450


@pytest.mark.parametrize(
    ("agent", "settings"),
    [
        ("xqc", CONTINUOUS | {"steps": 50_000}),
        ("sac", CONTINUOUS | {"steps": 200_000}),
        ("ppo", CONTINUOUS | {"steps": 2_000_000}),
        ("ppo", {"env": "CartPole-v1", "steps": 2_000_000}),
        ("sac", {"env": "toys:Spaces", "env_args": {"action": "multi_discrete"}, "steps": 10_000}),
        ("ppo", {"env": "toys:Spaces", "env_args": {"action": "unbounded"}, "steps": 10_000}),
        ("ppo", {"env": "toys:Recall", "core": "gru", "steps": 10_000}),
        ("ppo", {"env": "games:Roles", "steps": 10_000}),
        ("ppo", {"env": "simulators:Wheel", "steps": 10_000}),
        ("sac", {"env": "goal_toys:Reach", "hindsight": 2, "steps": 2_000_000}),
    ],
)
def test_the_choice_follows_the_spaces_and_the_steps(agent, settings):
    assert chosen(**settings)[0].agent == agent


def test_a_dataset_is_cloned_only_if_it_has_no_rewards():
    arrays = cue_dataset(expert_share=0.5)
    np.savez("bare.npz", **{key: each for key, each in arrays.items() if key != "rewards"})
    assert [chosen(dataset=name)[0].agent for name in ("cue.npz", "bare.npz")] == ["iql", "bc"]


def test_the_users_settings_win_and_one_that_the_choice_lacks_is_refused(refused):
    _, config = chosen(env="CartPole-v1", steps=1000, batch_size=7, discount=0.5)
    assert (config.batch_size, config.discount, config.prioritized) == (7, 0.5, False)  # the preset has priorities
    with refused("auto chose dqn", "'clip_range'"):
        chosen(env="CartPole-v1", steps=1000, clip_range=0.1)
    with refused("auto", "`train` and `sweep`"):
        build("auto", "CartPole-v1")


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        CONTINUOUS,
        {"env": "toys:Spaces", "env_args": {"observation": "all", "action": "all"}},
        {"env": "toys:Spaces", "env_args": {"observation": "masked", "action": "discrete"}},
        {"env": "toys:Spaces", "env_args": {"observation": "image", "action": "box"}},
        {"env": "toys:Spaces", "env_args": {"observation": "tuple", "action": "multi_binary"}},
        {"env": "ALE/Pong-v5", "eval_episodes": 0, "steps": 1200},
        {"env": "games:Nim", "steps": 4200},
        {"env": "pure_toys:Cue"},
        {"env": "simulators:Wheel", "steps": 2100},
        {"env": gymnasium.make("Pendulum-v1")},
        {"dataset": "cue.npz", "steps": 100},
    ],
    ids=str,
)
def test_auto_trains_on_every_kind_of_task(settings):
    cue_dataset(expert_share=0.5)
    result = train("auto", **{"steps": 1100, "eval_every": 0, "quiet": True} | settings)
    assert result.learner_steps > 0 and not result.skipped_updates


def test_search_auto_tunes_the_agents_own_ranges_but_not_what_the_user_has_set(capsys):
    settings = {key: value for key, value in small("ppo", steps=32).items() if key != "learning_rate"}
    words = ["sweep", "ppo", *flags(settings), "--search", "auto", "--trials=2", "--seeds=1", "--no-rerun", "--jobs=1"]
    assert main([*words, "--out", "sweep"]) == 0
    trials = json.loads(Path("sweep/results.json").read_text())["trials"]
    assert [sorted(each["values"]) for each in trials] == [["entropy_cost", "gae_lambda", "learning_rate"]] * 2
    assert sweep("ppo", search="auto", trials=2, seeds=1, rerun=False, out="sweep", **settings).trials == trials
    assert main([*words, "--search", "epochs=1..3"]) == 1
    assert "--search" in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("agent", BUILT_IN)
def test_every_agent_declares_ranges_that_its_config_takes(agent):
    config = config_type(agent)()
    space = SearchSpace(_agents_ranges(config, [], SweepConfig(quiet=True)), config, agent)
    assert len(space.fields) > 1
    for values in ({name: space.examples(name)[end] for name in space.fields} for end in (0, -1)):
        assert config_type(agent)(**values) != config

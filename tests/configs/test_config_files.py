import dataclasses
from pathlib import Path

import pytest

from troupe.configs import RunConfig
from troupe.configs.catalog import BUILT_IN, config_type
from troupe.configs.layers import Layer, file_layers, presets_of
from troupe.configs.settings import settings_of, values_of
from troupe.configs.yaml_text import dump_yaml
from troupe.experiments.training.settings import settle_run

CLEAN = (
    "env: toys:Cue\nsteps: 1000000\nlearning_rate: 0.001\nreplay_size: 100000\nhidden_sizes: [32, 8]\ndueling: true\n"
)


def read(content, **flags):
    Path("c.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
    return settle_run("dqn", [*file_layers("c.yaml"), Layer(flags)])


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("1000000", "1e6").replace("0.001", "1e-3").replace("100000", "100_000"),
        CLEAN.replace("1000000", "1.0E+6").replace("0.001", '".001"'),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\t\r"),
        CLEAN.replace(": ", ":\xa0"),
        "---\n# déjà vu\n" + CLEAN.replace("true", "Yes  # why not").replace("learning_rate", "learning-rate"),
        CLEAN.replace(" [32, 8]", "\n  - 32\n  - 8"),
        CLEAN.replace("[32, 8]", "32, 8"),
    ],
)
def test_a_file_reads_as_people_mean_it(content):
    run, config = read(content)
    assert (run.steps, config.learning_rate, config.replay_size) == (1_000_000, 0.001, 100_000)
    assert (run.env, config.hidden_sizes, config.dueling) == ("toys:Cue", (32, 8), True)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("lerning_rate: 1", ["lerning_rate", "Did you mean learning_rate"]),
        ("seed: 1\nseed: 2", ["line 2", "'seed' is set twice"]),
        ("n_step: 1\nn-step: 2", ["'n_step' is set twice"]),
        ("steps: 1.5", ["steps must be a whole number"]),
        ("steps: 100,000", ["steps", "no commas"]),
        ("steps: 1e999999999", ["steps must be a whole number"]),
        ("steps:", ["steps must be a whole number"]),
        ("discount: nan", ["discount must be a number"]),
        ("discount: 99", ["discount must be at most 1"]),
        ("hidden_sizes: [0]", ["hidden_sizes must be at least 1"]),
        ("dueling: maybe", ["dueling must be true or false"]),
        ("activation: rleu", ["Did you mean relu"]),
        ("agent: ppo", ["is for the agent ppo"]),
        ("env_args:\n\tg: 1", ["line 2", "tabs"]),
        ("steps=5", ["key: value"]),
        ("env: !!python/object/apply:os.getcwd []", ["tag"]),
        (b"# caf\xe9\nsteps: 5", ["line 1", "UTF-8"]),
        pytest.param("#" * 1_000_001, ["too large"], id="huge"),
        pytest.param("a: " + "[" * 100_000, ["nested"], id="deep"),
        ("a: &a [*a]", ["nested"]),
        pytest.param(
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)),
            ["aliases"],
            id="bomb",
        ),
    ],
)
def test_a_bad_file_is_refused_by_name(content, words, refused):
    with refused("c.yaml", *words):
        read(content)


def test_flags_beat_the_file_which_beats_the_preset():
    run, config = read(
        "env: CartPole-v1\nn_step: 7\nseed: 1\nenv_args: {a: 1e-3, b: '2', c: no}", seed=2, env_args="d=1_000"
    )
    assert (run.steps, config.n_step, run.seed) == (50_000, 7, 2)
    assert run.env_args == {"a": 0.001, "b": "2", "c": False, "d": 1000}


def test_a_written_config_reads_back_the_same():
    awkward = {"a": "1e3", "b": "no", "c": "x: y\n#z", "d": [1e-7, None, float("inf")], "e": "None", "f": ""}
    run, config = read(CLEAN, env_args=awkward, loss="q=m:f")
    assert read(dump_yaml(values_of(run, config))) == (run, config)
    assert run.env_args == awkward


@pytest.mark.parametrize("agent", BUILT_IN)
def test_fields_have_help_and_presets_load(agent):
    real = settings_of(config_type(agent))
    assert all(setting.help for setting in (real | settings_of(RunConfig)).values())
    for env in presets_of(agent):
        _, config = settle_run(agent, [Layer({"env": env, "dataset": "d.npz"})])
        assert dataclasses.asdict(config) != dataclasses.asdict(config_type(agent)())


@pytest.mark.parametrize("agent", ["ppo", "impala", "pqn", "dqn"])
def test_an_accelerator_preset_takes_the_place_of_the_cpus_and_flags_override_it(agent, refused):
    run, config = settle_run(agent, [Layer({"env": "ALE/Pong-v5", "preset": "accelerator", "num_envs": 3})])
    assert (run.actor_threads, run.steps, config.num_envs, config.normalize_observations) == (2, 50_000_000, 3, False)
    with refused("no accelerator preset for 'CartPole-v1'"):
        settle_run(agent, [Layer({"env": "CartPole-v1", "preset": "accelerator"})])

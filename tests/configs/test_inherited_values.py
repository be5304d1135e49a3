"""What a config gets without being told: a built-in agent's preset, and the values of the day it was stored."""

import dataclasses
import json
import shutil
from pathlib import Path

from kit import ROOT, small

from troupe.agents import ppo
from troupe.configs import setting
from troupe.configs.catalog import canonical_name
from troupe.configs.layers import Layer, file_layers, settle
from troupe.configs.settings import values_of
from troupe.configs.yaml_text import dump_yaml, plain, read_mapping
from troupe.experiments import resume, sweep, train

DATA = ROOT / "tests" / "data" / "format-1"
LANDER = Layer({"env": "LunarLander-v3"})


@dataclasses.dataclass(frozen=True, kw_only=True)
class MyConfig(ppo.PPOConfig):
    gae_lambda: float = 0.5
    bonus: float = setting(0.1, "A field of one's own.")


def make_mine(config: MyConfig, spec):
    return ppo.make_ppo(config, spec)


def settled(agent, *layers):
    run, config = settle(canonical_name(agent), layers)
    return values_of(run, config)


def test_a_derived_agent_differs_from_its_baseline_only_where_its_class_does():
    baseline, mine = settled("ppo", LANDER), settled(make_mine, LANDER)
    assert baseline["learning_rate"] == 1e-3  # the preset's
    assert {key for key in mine if mine[key] != baseline.get(key)} == {"agent", "gae_lambda", "bonus"}


def test_a_derived_agent_takes_its_baselines_config_file_and_no_others(refused):
    baseline = settled("ppo", LANDER, Layer({"epochs": 3}))
    Path("config.yaml").write_text(dump_yaml(baseline))
    assert settled(make_mine, *file_layers("config.yaml")) == baseline | {
        "agent": canonical_name(make_mine),
        "bonus": 0.1,
    }
    with refused("is for the agent impala"):
        settled(make_mine, *file_layers(DATA / "impala" / "config.yaml"))


def test_a_run_names_its_preset(capsys):
    train(make_mine, **small("ppo", env="troupe/CartPoleNoVelocity-v1", steps=16, eval_episodes=1))
    assert "the ppo preset for troupe/CartPoleNoVelocity-v1" in "".join(capsys.readouterr())


def test_a_stored_run_resumes_with_the_old_value_of_a_newer_field():
    shutil.copytree(DATA / "ppo", "run")
    resume("run", steps=200, quiet=True)
    assert plain(read_mapping(Path("run/config.yaml")))["min_advantage_std"] == 0 < ppo.PPOConfig().min_advantage_std


def test_a_stored_config_takes_nothing_from_a_preset():
    assert (
        settled("ppo", Layer(LANDER.values, is_stored=True))["entropy_cost"]
        == 0
        < settled("ppo", LANDER)["entropy_cost"]
    )


def test_presets_can_be_turned_off():
    assert settled("ppo", LANDER, Layer({"preset": "none"}))["entropy_cost"] == 0


def test_a_stored_sweep_goes_on_with_the_old_value_of_a_newer_field(refused):
    shutil.copytree(DATA / "sweep", "sweep")
    state = json.loads(Path("sweep/sweep.json").read_text())
    Path("sweep/sweep.json").write_text(json.dumps(state | {"trials": []}))
    with refused("min_advantage_std 0.0, not 0.3"):
        sweep("ppo", out="sweep", seeds=1, config="sweep/best.yaml", min_advantage_std=0.3)
    sweep("ppo", out="sweep", seeds=1, config="sweep/best.yaml", quiet=True)
    assert plain(read_mapping(Path("sweep/trial-000/seed-0/config.yaml")))["min_advantage_std"] == 0

"""`--policy-keys` and `--value-keys`."""

import dataclasses

import jax
import numpy as np
import onnxruntime
import pytest
import yaml
from kit import CONTINUOUS, MODEL_FREE, flags, plan_of, small, summary_of, train_small

from troupe.agents import dqn
from troupe.agents.building.policies import compile_policy
from troupe.cli.main import main
from troupe.configs.catalog import config_type
from troupe.experiments import export_policy, load_policy, resume, train
from troupe.networks import Network, linear_head

ROBOT = {"env": "robots:Privileged"}
WITH_A_CRITIC = [agent for agent in MODEL_FREE if hasattr(config_type(agent), "value_keys")]
STATE = np.ones((1, 1), np.float32)


def observed(privileged):
    return {"state": STATE, "privileged_state": np.full((1, 2), privileged, np.float32)}


def test_a_policy_that_is_trained_with_a_privileged_critic_is_deployed_without_it(refused):
    words = [*flags(small("ppo", **ROBOT, steps=2000, normalize_observations=True)), "--out=run", "--quiet"]
    assert main(["train", "ppo", *words, "--policy-keys", "state", "--value-keys", "state", "privileged_state"]) == 0
    assert summary_of("run")["eval_return"] == 8
    policy = load_policy("run")
    assert policy({"state": STATE[0]}) == 6 == policy(observed(1))[0] == jax.jit(policy)({"state": STATE[0]})
    assert policy.probabilities({"state": -STATE[0]})[0] > 0.9
    assert policy.value(observed(0.1)) != policy.value(observed(0.9))
    with refused("privileged_state"):
        policy.value({"state": STATE})
    session = onnxruntime.InferenceSession(export_policy("run", "policy.onnx"))
    assert [each.name for each in session.get_inputs()] == ["observation/state"]
    assert session.run(["action"], {"observation/state": STATE})[0] == [6]
    exported = jax.export.deserialize(bytearray(export_policy("run", "policy.jax").read_bytes()))
    assert exported.call({"state": STATE[0]}) == 6


def acting_and_values(agent, privileged, **settings):
    """The decision after two steps, and every critic's output."""
    settings |= {
        "env_args": {"action": settings.pop("action", "box" if agent in (*CONTINUOUS, "td3bc") else "discrete")}
    }
    plan = plan_of(agent, **ROBOT, **settings, normalize_observations=False)
    networks, seen = plan.agent.networks, observed(privileged)
    policy = compile_policy(plan.agent, plan.spec, "explaining", np.zeros(1), [0])

    def compute(key):
        params = {name: group.init(key) for name, group in plan.agent.groups.items()}
        params = jax.tree.map(lambda leaf: leaf + 0.01, params) if agent == "xqc" else params  # Its head starts at 0.
        inputs = (np.zeros(2, np.uint32), np.zeros(2, np.float32))
        decision = policy.decide(params, seen, policy.decide(params, seen, policy.state, *inputs).state, *inputs)
        extras = dict(decision.extras or {})
        values = [extras.pop("value")] if hasattr(networks, "unroll") and agent != "r2d2" else []
        if hasattr(networks, "critics"):
            action = () if agent in ("sac", "cql") and plan.spec.is_discrete else (plan.spec.blank_action(1),)
            values += list(networks.critics(params["critic"], seen, *action))
        values += [networks.value(params["value"], seen)] if agent == "iql" else []
        return (decision.action, extras), values

    return jax.jit(compute)(jax.random.key(0))


@pytest.mark.parametrize(
    ("agent", "settings"),
    [*((agent, {}) for agent in MODEL_FREE), ("sac", {"action": "discrete"}), ("ppo", {"core": "lstm"})],
    ids=str,
)
def test_the_privileged_part_changes_every_value_and_no_action(agent, settings):
    (acting, values), (other_acting, other_values) = (acting_and_values(agent, each, **settings) for each in (0, 1))
    jax.tree.map(np.testing.assert_array_equal, acting, other_acting)
    assert bool(values) == (agent in WITH_A_CRITIC)
    assert all((one != other).any() for one, other in zip(values, other_values, strict=True))


def test_the_keys_can_be_turned_round():
    keys = {"policy_keys": ["state", "privileged_state"], "value_keys": ["state"]}
    (acting, values), (other_acting, other_values) = (acting_and_values("td3", each, **keys) for each in (0, 1))
    np.testing.assert_array_equal(values, other_values)
    assert acting[0] != other_acting[0]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"policy_keys": ["sate"]}, "policy_keys: the observation has no key 'sate'. Did you mean state?"),
        ({"value_keys": ["image"]}, "value_keys: the observation has no key 'image'"),
        ({"policy_keys": ["state"], "env": "toys:Cue"}, "among the keys of a Dict"),
        ({"share_torso": True}, "share_torso needs a policy and a value that read the same keys"),
    ],
)
def test_keys_that_cannot_hold_are_refused(settings, words, refused):
    with refused(words):
        train_small("ppo", **ROBOT | settings)


def test_an_agent_whose_own_network_reads_the_privileged_part_is_refused(refused):
    def make(config: dqn.DQNConfig, spec):
        q = Network(lambda seen: linear_head(seen["privileged_state"], 2), spec.blank_observation(1))
        agent = dqn.make_dqn(config, spec)
        groups = {"q": dataclasses.replace(agent.groups["q"], init=q.init)}
        return dataclasses.replace(agent, networks=dqn.DQNNetworks(q), groups=groups)

    with refused("reads privileged_state", "--policy-keys privileged_state state"):
        train(make, quiet=True, **small("dqn", **ROBOT))


def test_a_run_from_before_these_keys_goes_on_reading_everything(tmp_path):
    train_small("ppo", **ROBOT, policy_keys=["state", "privileged_state"], out="run")
    config = tmp_path / "run/config.yaml"
    kept = {key: value for key, value in yaml.safe_load(config.read_text()).items() if not key.endswith("y_keys")}
    config.write_text(yaml.safe_dump(kept))
    assert resume("run", steps=320, quiet=True).env_steps == 320
    assert list(load_policy("run").spec.observation) == ["privileged_state", "state"]

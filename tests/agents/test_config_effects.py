"""Changing any field of any agent changes what would run."""

import dataclasses
import hashlib
import itertools
import re
from typing import Literal

import jax
import numpy as np
import pytest
from kit import CONTINUOUS, cue_dataset, plan_of, small, some_of

from troupe.agents.building.plan import Plan
from troupe.agents.building.users_losses import with_users_losses
from troupe.configs.catalog import BUILT_IN, config_type
from troupe.configs.settings import alternatives, settings_of
from troupe.environments.opening import open_environment
from troupe.learners.sgd_step import Batches, SGDStep
from troupe.replay.datasets.loading import load_dataset

# A field that only matters in some setting is tried in that setting.
CONTEXTS = [
    ({}, set()),
    (
        {
            "optimizer": "adamw",
            "prioritized": True,
            "q_loss": "munchausen",
            "exploration": "ou",
            "core": "gru",
            "noisy": True,
            "loss": True,
        },
        {
            "weight_decay",
            "priority_exponent",
            "importance_exponent",
            "anneal_importance",
            "munchausen_temperature",
            "munchausen_scale",
            "ou_damping",
            "core_size",
            "burn_in",
            "sequence_length",
            "initial_noise",
            "loss_settings",
        },
    ),
    (
        {"q_loss": "categorical", "env": "toys:Spaces", "env_args": {"observation": "image"}},
        {"image_torso", "random_shift", "reuse_values", "atoms", "min_value", "max_value"},
    ),
    (
        {"normalize_observations": True, "env": "toys:Spaces", "env_args": {"observation": "image"}},
        {"per_pixel_statistics"},
    ),
    ({"env": "robots:Privileged", "env_args": {"action": "discrete"}}, {"policy_keys", "value_keys"}),
    (
        {"env_args": {"continuous": True}},
        {"initial_scale", "action_samples", "target_entropy", "excess_cost", "kl_mean_bound", "kl_scale_bound"},
    ),
    ({"env_args": {"continuous": False}}, {"kl_bound", "target_entropy_share"}),
    ({"env": "toys:Spaces", "env_args": {"observation": "scalar", "action": "box"}}, {"per_dimension"}),
]
VALUES = {
    "network": "plugins:torso",
    "add": ["add_ons:head"],
    "teacher": "teachers:always_high",
    "optimizer": "sgd",
    "products": "bfloat16",
    "loss_settings": {"scale": 3.0},
    "hidden_sizes": [4],
    "policy_sizes": [4],
    "sequence_period": 1,
    "policy_lag": 1,
    "policy_keys": ["privileged_state"],
    "value_keys": ["state"],
}


def another_value(setting, current):
    if setting.name in VALUES:
        return VALUES[setting.name]
    if isinstance(current, str):
        return next(choice for choice in alternatives(setting.type)[0].__args__ if choice != current)
    if isinstance(current, bool) or setting.name == "share_torso":
        return not current
    return current * 2 + 2 * (current == 0) if isinstance(current, int) else 0.7 * current if current else 0.3


def parts_of(plan):
    """What runs, cheapest first: the table, the actor's width, the data, and the traced programs."""
    agent, run = with_users_losses(plan.agent), plan.run
    yield (
        "table",
        (
            agent.table,
            plan.policy_lag,
            dataclasses.replace(agent.schedule, prepare=None),
            [each.every for each in agent.objectives.values()],
        ),
    )
    if hasattr(plan.config, "num_envs"):
        yield "actor", open_environment(run, plan.config.num_envs, [0]).count
    if hasattr(plan.config, "validation_fraction") and run.env == "toys:Cue":
        dataset = load_dataset("cue.npz" if plan.spec.is_discrete else "continuous.npz", plan.spec, run.env)
        yield "data", Plan.of(run, plan.config, plan.spec, dataset).data.training.size

    step = SGDStep(agent, None)
    state = jax.eval_shape(step.init, np.zeros(2, np.uint32))
    yield "state", str(state)
    items = jax.tree.map(lambda leaf: np.zeros((1, 4, *leaf.shape), leaf.dtype), plan.tables.blank)
    yield "learner", digest(step, state, Batches(items, None, None, np.float32(0)))
    policy, blank = plan.policy(np.zeros(1), [0], evaluating=False), plan.blank_step
    params = {name: layout.shapes for name, layout in plan.layouts.items()}
    yield (
        "policy",
        digest(policy.decide, params, blank.observation, blank.state, np.zeros(2, np.uint32), np.zeros(2, np.float32)),
    )
    if agent.policy.annotate and run.env == "toys:Cue":
        yield "label", repr(agent.policy.annotate(blank.observation))
    yield "start", digest(step.init, np.zeros(2, np.uint32))


def digest(function, *inputs):
    program = jax.make_jaxpr(function)(*inputs)
    return hashlib.sha256((re.sub(r"0x[0-9a-f]+", "", str(program)) + str(program.consts)).encode()).hexdigest()


def is_quick(agent, whose):
    return (agent, whose) == ("dqn", "inherited") or (whose == "own" and agent in ("dqn", "td3", "ppo", "bc"))


@pytest.mark.parametrize(("agent", "whose"), some_of(itertools.product(BUILT_IN, ["own", "inherited"]), is_quick))
def test_every_field_has_an_effect(agent, whose):
    cue_dataset()
    cue_dataset("continuous.npz", continuous=True)
    fields = settings_of(config_type(agent))
    loss = {next(iter(plan_of(agent).agent.objectives)): "plugins:scaled"}
    own = vars(config_type(agent))["__annotations__"]
    fields = {name: each for name, each in fields.items() if (name in own) == (whose == "own")}
    fields = {name: each for name, each in fields.items() if each.type != Literal["none"]}  # it cannot change
    if agent != "dqn":  # The one learner reads these, in the same way for every agent.
        fields = {
            name: each for name, each in fields.items() if each.owner != "OptimizerConfig" or name == "learning_rate"
        }
    if agent == "alphazero":  # Its game shows only categories.
        fields.pop("observation_epsilon", None)
    special, idle = set().union(*(names for _, names in CONTEXTS)), []
    for context, names in CONTEXTS:
        names = [name for name in fields if name in names or (not context and name not in special)]
        if not names or (agent == "alphazero" and "env" in context):  # it cannot plan in those environments
            continue
        context = {
            key: loss if key == "loss" else value
            for key, value in context.items()
            if key in settings_of(config_type(agent)) or key.startswith("env")
        }
        if agent in (*CONTINUOUS, "td3bc") and context.get("env"):
            context["env_args"] = context["env_args"] | {"action": "box"}
        base = plan_of(agent, **context)
        before = dict(parts_of(base))
        if not context:
            assert dict(parts_of(plan_of(agent))) == before, "the parts must repeat, or any change would pass"
        for name in names:
            value = loss if name == "loss" else another_value(fields[name], getattr(base.config, name))
            value = 4 if (name, getattr(base.config, name)) == ("sequence_length", 16) else value  # to fit a batch
            changed = plan_of(agent, **context | {name: value})
            if all(part == before[key] for key, part in parts_of(changed)):
                idle.append(name)
    assert not idle, small(agent)

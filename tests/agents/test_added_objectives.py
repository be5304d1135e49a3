"""Objectives and `prepare` steps that are added to an agent change only what they are meant to."""

import dataclasses
import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kit import MODEL_FREE, OFFLINE, assert_trees_close, cue_dataset, small, some_of

from troupe.agents import build, dqn, ppo, td3
from troupe.configs import AgentConfig
from troupe.configs.catalog import config_type
from troupe.experiments import load_policy, train
from troupe.learners import Group, Loss, Objective, Prepared, Schedule
from troupe.learners.recipe import Recipe
from troupe.learners.sgd_step import Batches, SGDStep

CASES = [
    ("ppo", {"optimizer": "adamw", "weight_decay": 0.1, "l2_penalty": 0.01, "max_kl": 0.5}),
    # A bias before batch norm has only rounding errors for a gradient, which Adam would blow up to full steps.
    ("td3", {"optimizer": "sgd", "share_torso": True, "normalization": "batch", "critic_learning_rate": 1e-4}),
    ("dqn", {"env": "games:PureParallel", "teams": {"one": "a_0", "two": ["a_1", "a_2"]}}),
    ("sac", {"devices": 2, "accumulate": 2, "reset_every": 32}),
    *((name, {"optimizer": "sgd"} if name == "r2d2" else {}) for name in MODEL_FREE),
]


def with_weightless_objective(name):
    """The agent, with an objective of weight 0 that repeats each of its own and also trains a new group."""

    def make(config, spec):
        base = getattr(importlib.import_module(f"troupe.agents.{name}"), f"make_{name}")(config, spec)

        def copy_of(own):
            def loss(step, config, networks):
                return 0.0 * (own.loss(step, config, networks).value + step.params["head"].sum())

            return Objective(loss, ["head", *own.groups])

        return base.extend(
            groups={"head": Group(lambda key: jax.random.normal(key, (2,)))},
            objectives={f"added_{key}": copy_of(own) for key, own in base.objectives.items()},
        )

    make.__annotations__["config"] = config_type(name)
    return make


@pytest.mark.parametrize(("name", "changes"), some_of(CASES, lambda _, changes: "l2_penalty" in changes))
def test_an_objective_of_weight_0_leaves_every_parameter_as_it_is_without_it(name, changes):
    cue_dataset(continuous=name == "td3bc")
    settings = small(name, steps=128 if name == "r2d2" else 64, eval_episodes=0, **changes) | (
        {"dataset": "cue.npz"} if name in OFFLINE else {}
    )

    def trained_by(agent):
        policy = load_policy(train(agent, quiet=True, **settings))
        members = [policy[each] for each in ("a_0", "a_1")] if "teams" in changes else [policy]
        return [{group: tree for group, tree in each.params().items() if group != "head"} for each in members]

    # XLA fuses the two programs differently, so their rounding may differ.
    assert_trees_close(trained_by(with_weightless_objective(name)), trained_by(name), atol=1e-5)


def after_updates(objectives, count):
    """The scalar groups `w` and `head`, which start at 0, after plain gradient descent at a rate of 1."""
    config = AgentConfig(optimizer="sgd", momentum=0.0, learning_rate=1.0, max_gradient_norm=4.0)
    groups = {name: Group(lambda _: jnp.zeros(())) for name in ("w", "head")}
    step = SGDStep(
        Recipe(config=config, networks=None, groups=groups, objectives=objectives, schedule=Schedule(1)), None
    )
    state, *_ = step(step.init(np.zeros(2, np.uint32)), Batches(np.zeros((count, 1)), None, None, np.float32(0)))
    return [float(state.params[name].weights) for name in groups]


@pytest.mark.parametrize(
    ("slope", "own_every", "added_every", "expected"),
    [(2.0, 1, 1, [-6, -2]), (9.0, 1, 1, [-8, -2]), (2.0, 2, 1, [-3, -2]), (2.0, 1, 2, [-4, -1])],
    ids=["summed", "clipped_together", "own_is_delayed", "added_is_delayed"],
)
def test_a_group_takes_one_step_on_the_sum_of_its_objectives(slope, own_every, added_every, expected):
    own = Objective(lambda step, *_: step.params["w"], ["w"], own_every)
    added = Objective(lambda step, *_: slope * step.params["w"] + step.params["head"], ["head", "w"], added_every)
    assert after_updates({"own": own, "added": added}, 2) == pytest.approx(expected)


def test_a_group_to_which_its_objective_gives_no_gradient_is_refused(refused):
    def detached(step, config, networks):
        return (step.params["head"] * jax.lax.stop_gradient(networks.q(step.params["q"], step.batch.observation))).sum()

    def make(config: dqn.DQNConfig, spec):
        head, objective = Group(lambda _: jnp.ones(())), Objective(detached, ["head", "q"])
        return dqn.make_dqn(config, spec).extend(groups={"head": head}, objectives={"detached": objective})

    with refused("detached", "no gradient to the group 'q'", 'step.params["q"]'):
        build(make, "toys:Cue").plan.step  # noqa: B018


def test_a_penalty_on_the_critics_weights_need_not_reach_the_torso_that_they_share():
    def penalty(step, config, networks):
        return sum(jnp.square(leaf).sum() for leaf in jax.tree.leaves(step.params["critic"]))

    def make(config: td3.TD3Config, spec):
        return td3.make_td3(config, spec).extend(objectives={"penalty": Objective(penalty, ["critic"])})

    assert build(make, "Pendulum-v1", share_torso=True, hidden_sizes=[4], batch_size=8).plan.step.examples == 8


def logging(name):
    return lambda step, config, networks: Prepared(step.batch, metrics={name: 1.0})


def with_metric(agent, name):
    def loss(step, config, networks):
        return ppo.ppo_loss(step, config, networks) + Loss(0.0, {name: 1.0})

    return dataclasses.replace(agent, objectives={"ppo": Objective(loss, ["network"])})


@pytest.mark.parametrize(
    ("name", "add"),
    [
        ("bonus", lambda agent, name: agent.extend(prepare=logging(name)).extend(prepare=logging(name))),
        ("observation_mean", lambda agent, name: agent.extend(prepare=logging(name))),
        ("entropy", lambda agent, name: agent.extend(prepare=logging(name))),
        ("entropy", with_metric),
        ("gradient_norm", with_metric),
    ],
    ids=["two_steps", "step_and_normalisation", "step_and_loss", "two_terms", "loss_and_learner"],
)
def test_two_metrics_of_one_name_are_refused(name, add, refused):
    def make(config: ppo.PPOConfig, spec):
        return add(ppo.make_ppo(config, spec), name)

    with refused(f"two metrics are named '{name}'", "Rename"):
        build(make, "toys:Cue", normalize_observations=True, hidden_sizes=[4]).plan.step  # noqa: B018

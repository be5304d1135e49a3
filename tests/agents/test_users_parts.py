"""What a user plugs into an agent has the effect that it seems to have, or is refused."""

import dataclasses
import importlib

import flax.linen
import haiku as hk
import jax
import numpy as np
import pytest
from flax import nnx
from kit import cue_dataset, rows_of, small, some_of, train_small

from troupe.actors import Policy
from troupe.agents import Agent, build, dqn
from troupe.cli.flags import parse_flags
from troupe.configs import ActorCriticConfig, setting
from troupe.configs.settings import settings_of
from troupe.experiments import resume, train
from troupe.learners import Group, Loss, Objective, Schedule
from troupe.networks import Network, linear_head, stochastic_policy, torso
from troupe.replay import Queue, TableSpec, Transitions
from troupe.replay.items import select


def test_pqns_loss_reads_info():
    def loss(step, config, networks, *, original):
        return original(step, config, networks) + Loss(0.0, {"cost": step.batch.info["cost"].mean()})

    assert rows_of(train_small("pqn", env="payers:Wage", info=["cost"], loss=loss))[-1]["learner/cost"] == 2


@pytest.mark.parametrize("env", ["payers:Wage", "payers:PureWage"])
def test_prioritised_replay_needs_a_loss_with_priorities(env, refused):
    def bare(step, config, networks, *, original):
        return original(step, config, networks).value

    with refused("no loss returns priorities", "--no-prioritized"):
        train_small("dqn", env=env, prioritized=True, loss=bare)


def bare_loss(step, config, networks, *, original):
    return original(step, config, networks).value + Loss(0.0, {"lowest_weight": step.weights.min()})


def loss_with_priorities(step, config, networks, *, original):
    return original(step, config, networks) + Loss(0.0, {"lowest_weight": step.weights.min()})


@pytest.mark.parametrize(
    ("agent", "env", "loss"),
    some_of(
        [
            ("dqn", "CartPole-v1", bare_loss),
            ("dqn", "CartPole-v1", loss_with_priorities),
            ("dqn", "gymnax/CartPole-v1", bare_loss),
            ("r2d2", "CartPole-v1", bare_loss),
        ],
        lambda agent, env, _: (agent, env) == ("dqn", "CartPole-v1"),
    ),
)
def test_replay_that_the_user_did_not_ask_to_prioritise_follows_what_the_loss_returns(agent, env, loss):
    train_small(agent, env=env, loss=loss, eval_episodes=0, out="run")
    lowest_weight = rows_of("run")[-1]["learner/lowest_weight"]
    assert lowest_weight == pytest.approx(1) if loss is bare_loss else lowest_weight < 0.9
    if loss is bare_loss:
        assert resume("run", steps=300, quiet=True).env_steps >= 300


def test_prioritized_takes_auto_on_the_command_line():
    words = ["--prioritized", "auto", "dqn"]
    assert parse_flags(words, settings_of(dqn.DQNConfig), "train") == (["dqn"], {"prioritized": "auto"})


def test_asking_for_what_the_preset_has_still_needs_a_loss_with_priorities(refused):
    with refused("no loss returns priorities", "--no-prioritized"):
        train_small("dqn", env="CartPole-v1", prioritized=True, loss=bare_loss)


def make_own_actor_critic(config: ActorCriticConfig, spec):
    def loss(step, config, policy):
        log_prob = policy(step.params["policy"], step.batch.observation).log_prob(step.batch.action)
        return Loss(-log_prob.mean(), {"seen": step.batch.observation.std()})

    def act(step, config, policy):
        return policy(step.params["policy"], step.observation).sample(step.key)

    policy = stochastic_policy(spec, config)
    return Agent(
        config=config,
        networks=policy,
        groups={"policy": Group(policy.init)},
        policy=Policy(act, ["policy"]),
        objectives={"policy": Objective(loss, ["policy"])},
        schedule=Schedule(64),
        table=TableSpec(Transitions(), Queue()),
    )


def test_an_actor_critic_written_from_scratch_gets_normalised_observations():
    result = train(make_own_actor_critic, "tasks:FarCue", normalize_observations=True, steps=256, eval_episodes=0)
    assert rows_of(result)[-1]["learner/seen"] == pytest.approx(1, abs=0.1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClashingConfig(dqn.DQNConfig):
    info: float = setting(0.5, "A name that every run has.")


def test_a_field_with_the_name_of_a_runs_is_refused(refused):
    def make(config: ClashingConfig, spec):
        return dqn.make_dqn(config, spec)

    with refused("ClashingConfig", "'info'", "Rename"):
        build(make, "toys:Cue")


def test_a_loss_that_fails_on_masked_observations_is_refused_and_never_trains_without_masks(refused):
    def loss(step, config, networks):
        return (step.batch.observation**2).mean() * step.params["q"]["linear"]["w"].sum()

    with refused("TypeError", "test_users_parts.py", "spec.without_mask", "--action-masks ignore"):
        train_small("dqn", env="worlds:Masked", loss=loss)
    assert train_small("dqn", env="worlds:Masked", loss=loss, action_masks="ignore", steps=64).learner_steps


def test_a_policy_that_never_reads_the_mask_is_refused(refused):
    def make(config: dqn.DQNConfig, spec):
        q = Network(lambda seen: linear_head(torso(seen, spec, config), spec.num_actions), spec.blank_observation(1))
        return dataclasses.replace(dqn.make_dqn(config, spec), networks=dqn.DQNNetworks(q))

    with refused("never reads the mask", "mask_actions"):
        train(make, quiet=True, **small("dqn", env="worlds:Masked"))


def calls_nnx(observation):
    return nnx.Linear(1, 4, rngs=nnx.Rngs(0))(observation)


def calls_linen(observation):
    layer = flax.linen.Dense(4)
    return layer.apply(layer.init(jax.random.key(0), observation), observation)


def calls_equinox(observation):
    layer = importlib.import_module("equinox").nn.Linear(1, 4, key=jax.random.key(0))
    return hk.Linear(4)(jax.vmap(layer)(observation))


@pytest.mark.parametrize("network", [calls_nnx, calls_linen, calls_equinox])
def test_a_module_of_another_library_that_would_stay_frozen_is_refused(network, refused):
    importlib.import_module("equinox")
    with refused("would never be trained", "hk.get_parameter"):
        build("dqn", "toys:Cue", network=network)


def test_a_module_filled_with_haikus_parameters_is_trained():
    def network(observation):
        kernel = hk.get_parameter("kernel", (1, 4), init=hk.initializers.RandomNormal())
        return flax.linen.Dense(4, use_bias=False).apply({"params": {"kernel": kernel}}, observation)

    cue_dataset()
    parts = build("bc", dataset="cue.npz", network=network, steps=10, updates_per_call=10)
    learner = parts.learner(parts.table())
    before = learner.params()["policy"]["~"]["kernel"]
    learner.step()
    assert (learner.params()["policy"]["~"]["kernel"] != before).all()


def test_rate_factors_are_given_the_parameters():
    def make(config: dqn.DQNConfig, spec):
        def large_ones_only(params, progress):
            return jax.tree.map(lambda leaf: 1.0 * (abs(leaf) > 0.5), params)

        agent = dqn.make_dqn(config, spec)
        group = dataclasses.replace(agent.groups["q"], rate_factors=large_ones_only)
        return dataclasses.replace(agent, groups={"q": group})

    cue_dataset()
    parts = build(make, dataset="cue.npz", hidden_sizes=[8], steps=1, updates_per_call=1)
    learner = parts.learner(parts.table())
    before = learner.params()["q"]["linear"]["w"]
    learner.step()
    assert 0 < (abs(before) > 0.5).sum() < before.size
    np.testing.assert_array_equal(learner.params()["q"]["linear"]["w"] != before, abs(before) > 0.5)


def test_the_parameter_norm_leaves_out_running_statistics():
    cue_dataset()
    parts = build("bc", dataset="cue.npz", normalization="renorm", hidden_sizes=[8], steps=50)
    learner = parts.learner(parts.table())
    logged = learner.step()["parameter_norm"]
    weights = [module for name, module in learner.params()["policy"].items() if name != "~state"]
    assert logged == pytest.approx(np.sqrt(sum((leaf**2).sum() for leaf in jax.tree.leaves(weights))), rel=1e-5)


@pytest.mark.parametrize("source", ["dataset", "demonstrations"])
def test_inserting_never_pushes_a_dataset_out_of_its_table(source, refused):
    cue_dataset()
    table = build("dqn", "toys:Cue", **{source: "cue.npz"}).table()
    table = table if source == "dataset" else table["demonstrations"]
    items = table.sample(480).items
    with refused("holds a dataset", "room for 33 more"):
        table.insert(items)
    table.insert(select(items, slice(33)))
    assert table.size() == 320 + 33

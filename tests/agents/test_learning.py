"""Every agent learns, in whole runs."""

import itertools

import jax
import numpy as np
import pytest
from kit import CONTINUOUS, OFFLINE, ONLINE, cue_dataset, plan_of, rows_of, some_of, train_small

from troupe.experiments import record, train
from troupe.learners.sgd_step import Batches, SGDStep

SLOW = pytest.mark.slow
ACTOR_CRITICS = ("ppo", "impala", "vmpo")
RAINBOW = {"q_loss": "double_categorical", "noisy": True, "dueling": True, "prioritized": True}
RAINBOW |= {"epsilon_start": 0, "epsilon_end": 0}
LAYOUTS = {"memory": {"replay": "memory"}, "reverb-two-devices": {"replay": "reverb", "devices": 2}}


@pytest.mark.parametrize(
    ("agent", "way"),
    some_of(
        itertools.product([*ONLINE, *OFFLINE], LAYOUTS),
        lambda agent, way: way == "memory" or agent == "sac",
    ),
)
def test_every_agent_learns_on_both_back_ends_and_on_two_devices(agent, way):
    layout = LAYOUTS[way]
    settings = {"steps": 1600}
    if agent in OFFLINE:  # CRR and IQL must find the good third of their data
        cue_dataset(continuous=agent == "td3bc", expert_share=0.8 if agent in ("bc", "td3bc") else 0.35)
        settings = {"steps": 400, "dataset": "cue.npz"} | ({"temperature": 0.3} if agent == "crr" else {})
    assert train_small(agent, **settings, **layout).eval_return > 7


@pytest.mark.parametrize(
    ("agent", "settings"),
    [
        ("dqn", {"q_loss": "munchausen", "prioritized": True, "dueling": True}),
        pytest.param("dqn", {"q_loss": "categorical", "min_value": -1, "max_value": 3, "atoms": 9}, marks=SLOW),
        ("dqn", {"q_loss": "quantile", "atoms": 5, "normalization": "batch", "average_decay": 0.9}),
        ("dqn", RAINBOW | {"min_value": -1, "max_value": 3, "atoms": 9, "n_step": 3}),
        ("ddpg", {"exploration": "ou", "target_rate": 1, "target_period": 10, "dqda_clipping": 1}),
        pytest.param("dqn", {"env": "toys:PixelCue", "learning_rate": 1e-3, "steps": 400}, marks=SLOW),
        ("ppo", {"env": "toys:PixelCue", "learning_rate": 1e-3, "steps": 800, "activation": "relu"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(map(str, value.values())),
)
def test_variants_learn(agent, settings):
    assert train_small(agent, **{"steps": 1600} | settings).eval_return > 7


@pytest.mark.slow
@pytest.mark.parametrize("agent", [*CONTINUOUS, *ACTOR_CRITICS])
def test_a_continuous_action_is_credited_for_the_state_that_it_leads_to(agent):
    settings = {"steps": 12_000, "normalize_observations": True} if agent in ACTOR_CRITICS else {"steps": 4000}
    assert train_small(agent, env="tasks:Putt", discount=0.9, eval_episodes=20, **settings).eval_return > 0.8


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_task_that_ppo_has_solved_stays_solved(seed):
    rows = rows_of(train("ppo", "tasks:Signal", seed=seed, log_every=1024, eval_every=0, quiet=True))
    returns = sorted(row["episode_return"] for row in rows if row["steps"] > 20_000)
    assert returns[0] > 0.7 and returns[1] > 0.98  # One rare wrong action can make PPO overshoot for a single round.


@pytest.mark.parametrize(
    ("agent", "core"),
    some_of(
        [
            ("r2d2", "gru"),
            ("ppo", "lstm"),
            ("impala", "gru"),
            ("vmpo", "lstm"),
            ("sac", "gru"),
            ("ppo", "transformer"),
            ("r2d2", "transformer"),
            ("ppo", "plugins:Leaky"),
        ],
        lambda agent, core: (agent, core) == ("r2d2", "gru"),
    ),
)
def test_a_core_remembers_a_cue(agent, core):
    assert train_small(agent, env="toys:Recall", core=core, core_size=8, steps=6000, eval_episodes=40).eval_return == 1


@pytest.mark.slow
def test_without_a_core_the_cue_is_forgotten():
    assert train_small("ppo", env="toys:Recall", steps=6000, eval_episodes=40).eval_return < 0.8


@pytest.mark.parametrize(
    ("agent", "toys"),
    some_of(
        # The compiled loop knows only a table's kind, so one agent stands for each kind there.
        [
            *itertools.product([*ONLINE, "crr", "iql"], ["toys"]),
            *itertools.product(["td3", "r2d2", "ppo", "impala"], ["pure_toys"]),
        ],
        lambda agent, toys: (agent, toys) in (("dqn", "toys"), ("r2d2", "toys"), ("td3", "pure_toys"), ("ppo", "toys")),
    ),
)
def test_a_time_limit_is_no_end_so_values_approach_one_over_one_minus_gamma(agent, toys):
    settings = {"env": f"{toys}:Constant", "env_args": {"continuous": agent in CONTINUOUS}}
    settings |= {"discount": 0.8, "steps": 3200}
    if agent in CONTINUOUS and agent != "crossq":
        settings |= {"target_rate": 0.2}
    if agent in ACTOR_CRITICS:
        settings |= {"normalize_rewards": False, "learning_rate": 0.02}
    if agent in ("sac", "crossq", "simba"):  # their values hold the entropy too
        settings |= {"initial_temperature": 1e-4, "temperature_learning_rate": 0}
    if agent == "mpo":
        settings |= {"target_rate": 1}
    if agent == "d4pg":
        settings |= {"min_value": 0, "max_value": 10}
    if agent in OFFLINE:
        np.savez("cue.npz", **cue_dataset(expert_share=0.5) | {"rewards": np.ones(320)})
        settings |= {"dataset": "cue.npz", "steps": 1000}
    row = rows_of(train_small(agent, **settings, log_every=400))[-1]
    assert next(row[key] for key in ("learner/q", "learner/critic/q", "learner/value") if key in row) == pytest.approx(
        5, abs=0.2
    )


CLAIMS = [
    *((agent, "masked", "discrete") for agent in ("dqn", "r2d2", "pqn", "sac", "mpo", *ACTOR_CRITICS)),
    *((agent, "masked", "discrete") for agent in OFFLINE if agent != "td3bc"),
    *((agent, "all", "box") for agent in (*CONTINUOUS, "crr", "iql", "cql", "td3bc")),
    *((agent, "all", "all") for agent in (*ACTOR_CRITICS, "bc")),
    *(("sac", "scalar", action) for action in ("bounded", "boxes", "multi_discrete")),
    ("dqn", "frames", "discrete"),
    ("dqn", "discrete", "discrete"),
    ("td3", "scalar", "scalar"),
    ("ppo", "tuple", "multi_discrete"),
    ("impala", "image", "multi_binary"),
    ("vmpo", "multi_binary", "unbounded"),
]


@pytest.mark.parametrize(("agent", "observation", "action"), CLAIMS)
def test_every_agents_policy_and_update_trace_on_every_space_that_it_claims(agent, observation, action):
    """Tracing checks the shapes and types of the action, the losses, and the state that an update leaves."""
    settings = {"env": "tasks:PaidSpaces", "env_args": {"observation": observation, "action": action}}
    plan = plan_of(agent, **settings, **{"image_torso": "resnet"} if observation == "image" else {})
    step, size = SGDStep(plan.agent, None), plan.agent.schedule.batch_size
    state = jax.eval_shape(step.init, np.zeros(2, np.uint32))
    items = jax.tree.map(lambda leaf: np.zeros((1, size, *leaf.shape), leaf.dtype), plan.tables.blank)
    after, metrics, _ = jax.eval_shape(step, state, Batches(items, None, None, np.float32(0)))
    assert jax.tree.map(np.shape, after) == jax.tree.map(np.shape, state)
    assert any(name.endswith("gradient_norm") for name in metrics.names)
    assert jax.tree.map(np.shape, plan.blank_step.action) == jax.tree.map(np.shape, plan.spec.blank_action(1))


@pytest.mark.slow
@pytest.mark.parametrize(("agent", "observation", "action"), CLAIMS)
def test_every_agent_learns_on_every_space_that_it_claims(agent, observation, action):
    """`all` nests every kind of space. The environment itself checks each action."""
    task = {"env": "tasks:PaidSpaces", "env_args": {"observation": observation, "action": action}, "steps": 800}
    settings = {"image_torso": "resnet"} if observation == "image" else {}
    if agent in OFFLINE:
        record(train_small("impala", **task), "data.npz", episodes=40, random_fraction=0.2)
        settings = {"dataset": "data.npz", "steps": 400 if agent == "cql" else 100}
    if agent in CONTINUOUS:  # slowly, or the policy's tanh saturates before the critic has seen through the noise
        settings = {"learning_rate": 5e-4, "min_replay_size": 200, "steps": 1600}
    if agent in ("crossq", "xqc"):  # at that rate, they climb steadily but take longer
        settings["steps"] = 6400
    if agent == "ppo":
        settings = {"normalize_observations": True}
    if agent == "vmpo":
        settings = {"steps": 1600}
    result = train_small(agent, **task | settings, eval_episodes=10)
    assert result.skipped_updates == 0
    assert result.eval_return > 3.5


def test_ppos_ratio_is_one_before_its_first_update_while_statistics_change():
    settings = {
        "env": "Pendulum-v1",
        "epochs": 1,
        "minibatches": 1,
        "normalize_observations": True,
        "core": "lstm",
        "core_size": 4,
        "sequence_length": 4,
    }
    result = train_small("ppo", **settings, env_args={"max_episode_steps": 3}, steps=160, log_every=1)
    rows = [row for row in rows_of(result) if "learner/kl" in row]
    assert len({row["learner/observation_std"] for row in rows}) == len(rows) > 5
    assert max(abs(row["learner/kl"]) for row in rows) < 1e-6
    # So episodes start inside sequences, from stored states.
    assert {row["episode_length"] for row in rows_of(result) if "episode_length" in row} == {3}


@pytest.mark.slow
def test_impala_passes_the_accelerators_check_on_cartpole():
    """The run of benchmarks/accelerator.py, which must reach 150."""
    assert train("impala", "CartPole-v1", steps=60_000, eval_every=0, loggers=[], quiet=True).eval_return >= 150

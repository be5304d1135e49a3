"""What AlphaZero and the mixers need of a game is checked on every step, and neither drops a user's code."""

import pytest
from kit import small, some_of, train_small

from troupe.agents.building.plan import plan_run
from troupe.configs.layers import Layer, settle

LOOPS = [{}, {"actors": 1}, {"actors": 1, "replay": "memory"}]


@pytest.mark.parametrize("loop", some_of(LOOPS, lambda loop: not loop), ids=str)
def test_alphazero_is_refused_at_the_first_step_that_is_not_zero_sum(loop, refused):
    game = {"env": "awkward_games:LatePay", "env_args": {"pay": [1, 1], "takes_turns": True}}
    with refused("step 120", "one wins what the other loses"):
        train_small("alphazero", **game, **loop, steps=1000, eval_episodes=0)


GAMES = [("LatePay", {"pay": [1, 0.9]}), ("ParallelLatePay", {})]


@pytest.mark.parametrize(
    ("game", "arguments", "loop"),
    some_of([(*game, loop) for game in GAMES for loop in LOOPS], lambda game, _, loop: "Parallel" in game and not loop),
    ids=str,
)
def test_a_mixer_is_refused_at_the_first_step_whose_reward_is_not_shared(game, arguments, loop, refused):
    with refused("step 120", "a mixer needs a shared reward", "--average-rewards"):
        train_small("dqn", env=f"awkward_games:{game}", env_args=arguments, **loop, mixer="vdn", steps=1000)


@pytest.mark.slow
def test_with_average_rewards_a_mixer_learns_the_best_mean():
    assert train_small("pqn", env="games:Roles", mixer="vdn", average_rewards=True, steps=3200).eval_return == 4


SPREADS = ["pettingzoo/mpe/simple_spread-v4", "mpe2.simple_reference_v3:parallel_env", "jaxmarl/MPE_simple_spread_v3"]


@pytest.mark.parametrize("env", some_of(SPREADS, lambda env: env == SPREADS[0]))
def test_a_mixer_takes_the_particle_tasks_that_are_known_to_be_cooperative(env):
    assert train_small("pqn", env=env, mixer="vdn", steps=400, eval_episodes=0).learner_steps


def plan_with_a_mixer(agent, like):
    settings = small(like, env="games:Roles", env_args={"shared": True}, mixer="vdn", normalize_observations=True)
    return plan_run(*settle(f"awkward_games:{agent}", [Layer(settings)]))


@pytest.mark.parametrize(
    ("agent", "part"),
    [
        ("dqn_with_a_loss", "loss"),
        ("dqn_with_a_prepare_step", "prepare step"),
        ("pqn_with_a_prepare_step", "prepare step"),
    ],
)
def test_a_mixer_is_refused_where_it_would_drop_a_part_of_a_users_agent(agent, part, refused):
    with refused(f"awkward_games:{agent} has its own {part}, which a mixer would replace"):
        plan_with_a_mixer(agent, agent[:3])


def test_a_mixer_refuses_an_add_on_by_name(refused):
    with refused("a mixer makes its own batches", "rnd"):
        train_small("dqn", env="games:Roles", env_args={"shared": True}, mixer="vdn", add=["rnd"])


def test_a_mixer_takes_a_users_agent_that_keeps_the_built_in_loss():
    assert list(plan_with_a_mixer("plain_dqn", "dqn").agent.objectives) == ["q"]

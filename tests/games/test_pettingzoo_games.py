"""What a PettingZoo game reports is read as its documented loop reads it, or is refused."""

import contextlib

import numpy as np
import pytest
from kit import train_small

from troupe.configs.run import RunConfig
from troupe.environments.opening import open_environment


def play(game, steps, **env_args):
    """Return the results of that many steps of one environment."""
    run = RunConfig(agent="ppo", env=f"awkward_games:{game}", env_args=env_args)
    with contextlib.closing(open_environment(run, 1, [0])) as environment:
        return [environment.step(environment.spec.blank_action(1)) for _ in range(steps)]


@pytest.mark.parametrize(
    ("faults", "words"),
    [
        ({"rewards": {"Baker": 1.0, "Till": 1.0}}, "rewards has the key 'Baker', but its keys must be among"),
        ({"terminations": {"__all__": True}}, "terminations has the key '__all__'"),
        ({"rewards": 1.0}, "rewards must be a dict with a value for each agent, not 1.0"),
        ({"truncations": False}, "truncations must be a dict with a value for each agent, not False"),
        ({"rewards": {"baker": [1, 2]}}, "each agent's reward must be one number"),
        ({"observations": 1}, "observations and infos must be dicts"),
        ({"staying": ["till"]}, "till is terminated, but is still in `agents`"),
        ({"staying": ["baker", "till"]}, "baker is terminated, but is still in `agents`"),
    ],
    ids=str,
)
def test_a_parallel_step_that_breaks_the_interface_is_refused(faults, words, refused):
    with refused(words):
        play("Faulty", 1, **faults)


@pytest.mark.parametrize("through", ["rewards", "last", "both"])
def test_a_game_of_turns_may_pay_through_rewards_or_last_or_both(through):
    results = play("Tips", 4, through=through)
    paid = np.concatenate([result.observation["rewards"] for result in results])
    assert results[-1].last() and sum(result.reward[0] for result in results) == 22
    assert [paid[:2, 0].sum(), paid[2:, 0].sum()] == [11, 11]  # from each of the baker's moves to its next
    assert [paid[1:3, 1].sum(), paid[3:, 1].sum()] == [11, 1]  # and the till's


def test_a_game_whose_rewards_and_last_disagree_is_refused(refused):
    with refused("last() pays till 21, but `rewards` has paid it 11"):
        play("Tips", 4, through="stale")


def test_a_central_value_reads_all_observations_where_state_is_not_a_method():
    assert train_small(
        "ppo", env="pettingzoo/classic/rps-v2", central_value=True, steps=64, eval_episodes=0
    ).learner_steps

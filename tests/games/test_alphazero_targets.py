"""AlphaZero's value learns what its search computes."""

import pytest
from kit import train_small

from troupe.experiments import load_policy


def test_the_value_discounts_every_move_of_either_player_as_the_search_does():
    result = train_small("alphazero", env="awkward_games:Countdown", discount=0.5, steps=2400, eval_episodes=0)
    values = [load_policy(result)["first"].value(sticks) for sticks in (1, 2, 3, 4, 5)]
    assert values == pytest.approx([(-0.5) ** moves for moves in range(5)], abs=0.03)


def test_the_opponents_random_moves_stay_out_of_the_values_target():
    """Whoever faces six sticks loses to good play, but often wins against a player who errs in one move of three."""
    settings = {"discount": 1, "epsilon": 0.7, "trace_decay": 1, "simulations": 16, "sequence_length": 4}
    result = train_small("alphazero", **settings, num_envs=8, steps=8000, eval_episodes=0)
    policy = load_policy(result)["first"]
    assert [policy.value(sticks) for sticks in (3, 6)] == pytest.approx([-1, -1], abs=0.15)

"""How `compute_reward` and `compute_terminated` are called."""

import numpy as np
import pytest
from goal_toys import BatchLadder

from troupe.environments.goals.judge import Goals
from troupe.environments.specs.conversion import make_spec


def verdicts_of(env):
    goals = Goals(env, make_spec(env.observation_space, env.action_space, "ladder"), "ladder")
    return goals.judge(2, np.float32([[1], [3]]), np.float32([[3], [3]]), {"toll": np.float32([0.5, 1])})


def test_methods_that_are_declared_to_take_batches_get_a_batch_of_one():
    np.testing.assert_equal(tuple(verdicts_of(BatchLadder())), ([-2.5, 9], [False, True]))


def test_a_method_that_takes_only_batches_is_told_how_to_declare_that():
    env = BatchLadder()
    env.metadata = {}
    with pytest.raises(IndexError, match="batched_goals"):
        verdicts_of(env)

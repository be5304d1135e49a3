"""A preset that cites published settings follows them, or names where it departs."""

import pytest

from troupe.configs.layers import PRESETS, Layer, settle


def on_an_accelerator(agent, env):
    return settle(agent, [Layer({"env": env, "preset": "accelerator"})])


@pytest.mark.parametrize(
    "task", ["CartpoleSwingup", "CheetahRun", "HopperHop", "HumanoidWalk", "ReacherEasy", "WalkerRun", "WalkerWalk"]
)
def test_a_playground_preset_has_playgrounds_own_numbers(task):
    from mujoco_playground.config.dm_control_suite_params import brax_ppo_config

    (run, ours), theirs = on_an_accelerator("ppo", f"playground/{task}"), brax_ppo_config(task)
    assert (run.steps, ours.num_envs, ours.discount) == (theirs.num_timesteps, theirs.num_envs, theirs.discounting)
    assert (ours.learning_rate, ours.entropy_cost) == (theirs.learning_rate, theirs.entropy_cost)
    assert ours.num_envs * ours.sequence_length == theirs.batch_size * theirs.num_minibatches * theirs.unroll_length


@pytest.mark.parametrize("agent", ["pqn", "dqn", "impala"])
def test_a_lost_life_ends_the_return_where_the_source_has_it_so(agent):
    assert on_an_accelerator(agent, "ALE/Breakout-v5")[0].env_args == {"terminal_on_life_loss": True}


@pytest.mark.parametrize(
    ("agent", "argument"),
    [
        *((agent, "repeat_action_probability=0") for agent in ("pqn", "dqn", "impala")),
        *(("ppo", argument) for argument in ("full_action_space=true", "noop_max=1", "backend=positional")),
    ],
)
def test_a_preset_names_the_argument_that_gives_its_sources_task(agent, argument):
    assert argument in (PRESETS / "accelerator" / f"{agent}.yaml").read_text()

"""Ways in which a batch of environments can show a step that did not happen."""

import awkward
import numpy as np
import pytest
import toys
from batches import batch_of, play

from troupe.agents import build
from troupe.runtime.user_instances import using_instance

TINY = {"hidden_sizes": [4], "n_step": 1, "min_replay_size": 1, "samples_per_insert": 1000}


def test_a_batch_that_would_ignore_each_later_episodes_first_action_is_refused(refused):
    arguments = {"make": "Counter", "kind": "Async", "shared_memory": False}
    with refused("shared_memory=False", "DISABLED"):
        batch_of("awkward:batch", mode="NextStep", **arguments)
    with batch_of("awkward:batch", mode="Disabled", **arguments) as environment:
        assert [step.reward[0] for step in play(environment, 6)] == [1, 2, 3, 1, 2, 3]


def test_an_array_that_is_reused_still_gives_the_last_observation():
    with batch_of("awkward:batch", make="Counter", mode="SameStep") as environment:
        assert [step.observation[0, 0] for step in play(environment, 6)] == [1, 2, 3, 1, 2, 3]


def test_a_lent_batch_gets_its_own_instances_back():
    envs = awkward.batch(4, toys.Counter, mode="SameStep")
    instances = list(envs.envs)
    with using_instance(envs) as name, batch_of(name, 4) as environment:
        play(environment, 4)
    assert envs.envs == instances
    assert not any(vars(each).keys() & {"reset", "step"} for each in instances)


@pytest.mark.parametrize(("make", "steps"), [("Drifting", 6), ("Counter", 24)])
def test_an_array_that_is_reused_in_another_process_is_refused(make, steps, refused):
    with refused("final_obs", "copy"), batch_of("awkward:batch", make=make, kind="Async", mode="SameStep") as batch:
        play(batch, steps)


@pytest.mark.parametrize("kind", ["Sync", "Async"])
def test_a_batch_does_not_wrap_a_value_that_uint8_cannot_hold(kind, refused):
    with refused("uint16", "uint8"), batch_of("awkward:batch", make="Overflowing", kind=kind) as environment:
        play(environment, 3)


def test_a_time_limit_in_the_same_step_keeps_its_mask_or_is_refused(refused):
    arguments = {"make": "masked_until_a_limit", "mode": "SameStep"}
    with batch_of("awkward:batch", **arguments) as environment:
        assert play(environment, 2)[-1].observation["action_mask"].sum(axis=1).tolist() == [1, 1]
    with refused("time limit", "action_mask"), batch_of("awkward:batch", kind="Async", **arguments) as environment:
        play(environment, 2)


@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
def test_a_loop_that_gives_wrong_last_observations_is_refused_before_any_is_in_the_table(mode, refused):
    envs, parts = awkward.batch(3, toys.Counter, mode=mode), build("dqn", toys.Counter(), **TINY)
    actor, (observations, _) = parts.actor(parts.learner(table := parts.table()), table, num_envs=3), envs.reset()
    with refused("SAME_STEP", "its info passed to observe"):
        for _ in range(30):
            observations, *rest, _ = envs.step(actor.select_action(observations))
            actor.observe(observations, *rest)
    items = table.sample(200).items
    np.testing.assert_array_equal(items.next_observation, items.observation + 1)


def test_an_episode_that_ends_where_the_next_begins_by_chance_loses_no_step():
    parts = build("dqn", toys.Counter(), **TINY)
    actor = parts.actor(parts.learner(table := parts.table()), table)
    for episode in [[0, 1, 0], [0, 1, 2], *[[0, 1, 0]] * 20]:
        for time in (1, 2):
            actor.select_action([episode[time - 1]])
            actor.observe([episode[time]], 0, False, time == 2)
    assert table.size() == 44


@pytest.mark.parametrize("name", ["Simulator", "four_simulated", "four_in_one_space"])
def test_a_batch_without_the_batched_interface_is_told_what_that_is(name, refused):
    with refused("num_envs", "single_observation_space"), batch_of(f"awkward:{name}") as environment:
        play(environment, 1)


@pytest.mark.parametrize("by_life", [False, True])
def test_ales_batch_scores_whole_games_unclipped_and_learns_as_it_was_asked_to(by_life):
    with batch_of("awkward:invaders", 1, by_life=by_life) as environment:
        steps = []
        while not (finished := environment.take_finished()):
            steps.append(environment.step(np.array([1])))
    hits = sum(step.reward[0] for step in steps)
    assert {step.reward[0] for step in steps} == {0, 1}
    assert finished[0].score >= 5 * hits, "an invader is worth 5 or more"
    assert sum(step.discount[0] == 0 for step in steps) == (3 if by_life else 1)


@pytest.mark.parametrize(
    ("how", "cure"), [("class", "make_vec"), ("wrapped", "reward_clipping=False"), ("instances", "single environment")]
)
def test_an_atari_batch_whose_score_cannot_be_had_is_refused(how, cure, refused):
    with refused("score", cure), batch_of("awkward:invaders", 1, how=how):
        pass

"""A dataset gives the sequences that an actor would, and agents with a memory learn from them."""

import json

import jax
import numpy as np
import pytest
import toys
from hypothesis import given
from hypothesis import strategies as st
from kit import cue_dataset, flags, rows_of, small, some_of, summary_of, train_small

from troupe.agents import build
from troupe.cli.main import main
from troupe.environments.specs.conversion import make_spec
from troupe.experiments import load_dataset, record, resume
from troupe.replay import Sequences, Trajectory, WindowAdder
from troupe.replay.datasets.episodes import Dataset, Episode
from troupe.replay.items import concatenate, select

SPEC = make_spec(toys.box(1, low=0, high=1e4), toys.Counter.action_space, "a test")
REMEMBERING = {"env": "toys:Recall", "dataset": "recall.npz", "core": "gru", "core_size": 8, "eval_episodes": 20}


class Rememberer:
    def reset(self):
        self.cue = None

    def __call__(self, seen):
        self.cue = seen[0] if self.cue is None else self.cue
        return 5 + int(self.cue > 0)


def test_recurrent_bc_clones_a_controller_that_remembers():
    record(Rememberer, "recall.npz", env="toys:Recall", episodes=100)
    settings = small("bc", **REMEMBERING, sequence_length=4, burn_in=2, steps=200)
    assert main(["train", "bc", *flags(settings), "--out=run", "--quiet"]) == 0
    assert summary_of("run")["eval_return"] == 1
    assert rows_of("run")[-1]["validation/loss"] < 0.1
    assert train_small("bc", **REMEMBERING | {"core": "none"}, steps=200).eval_return < 0.8


@pytest.mark.parametrize(
    ("agent", "way"),
    some_of(
        [("r2d2", {}), ("r2d2", {"replay": "reverb"}), ("r2d2", {"devices": 2}), ("sac", {"sequence_length": 4})],
        lambda agent, way: not way,
    ),
    ids=json.dumps,
)
def test_an_agent_with_a_memory_learns_from_random_play(agent, way):
    record("random", "recall.npz", env="toys:Recall", episodes=200)
    assert train_small(agent, **REMEMBERING | way, steps=600, burn_in=2).eval_return == 1


@pytest.mark.slow
def test_a_run_on_sequences_resumes_to_the_same_parameters():
    record("random", "recall.npz", env="toys:Recall", episodes=20)
    same_rate = {"learning_rate_schedule": "constant", "anneal_importance": False}
    whole, half = (train_small("r2d2", **REMEMBERING | same_rate, steps=each, out=f"{each}") for each in (64, 32))
    assert resume(half, steps=64, quiet=True).params_sha256 == whole.params_sha256


@given(
    st.lists(st.tuples(st.integers(1, 9), st.booleans()), min_size=1, max_size=6),
    st.integers(1, 12),
    st.integers(1, 12),
)
def test_a_datasets_sequences_are_those_that_the_adder_makes_from_the_same_steps(endings, length, period):
    period, episodes, steps = min(period, length), [], []
    for number, (count, terminates) in enumerate(endings):
        seen, time = np.float32(100 * number + np.arange(count + 1))[:, None], np.arange(count)
        episodes.append(Episode(seen, time % 2, np.float32(np.sin(seen[1:, 0])), terminates))
        for now in time:
            is_last, reward = now == count - 1, episodes[-1].rewards[now]
            ending = (np.float32(not (is_last and terminates)), now == 0, is_last)
            steps.append(Trajectory(seen[now], now % 2, reward, *ending, seen[now + 1], (), (), 0))
    found = Dataset("a test", SPEC, episodes).sequences(length, period)

    adder = WindowAdder(Sequences(length, period))
    played = (jax.tree.map(lambda leaf: np.array([[leaf]]), step) for step in steps * (length + 1))
    expected = concatenate([items for items in map(adder.add, played) if items])
    jax.tree.map(np.testing.assert_array_equal, found, select(expected, slice(found.size)))
    assert set(found.observation.ravel()) == {step.observation[0] for step in steps}


def test_no_episode_gives_steps_to_both_training_and_validation():
    arrays = cue_dataset()
    numbers = np.arange(320, dtype=np.float32)[:, None] // 8
    np.savez("cue.npz", **arrays | {"observations": numbers, "next_observations": numbers})
    data = build("bc", dataset="cue.npz", core="gru", validation_fraction=0.25).plan.data
    training, validation = (set(each.observation.ravel()) for each in (data.training, data.validation))
    assert (len(training), len(validation), len(training | validation)) == (30, 10, 40)


def test_a_user_loads_a_dataset(refused):
    arrays, dataset = cue_dataset(), load_dataset("cue.npz")
    assert len(dataset.episodes) == 40 and dataset.episodes[0].actions.tolist() == arrays["actions"][:8].tolist()
    assert dataset.transitions(n_step=2, discount=0.5).reward[:8].tolist() == [1.5] * 7 + [1]
    assert dataset.sequences(8).first.tolist() == [[True] + [False] * 7] * 40
    with refused("absent.npz"):
        load_dataset("absent.npz")


def test_an_on_policy_agent_is_refused(refused):
    cue_dataset()
    with refused("its own fresh steps"):
        train_small("ppo", dataset="cue.npz")

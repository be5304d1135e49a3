"""A run on a dataset alone infers its spaces, and meets its environment only later."""

import numpy as np
import pytest
import toys
from kit import cue_dataset, rows_of, train_small

from troupe.agents import build
from troupe.experiments import evaluate, load_policy, record, resume, save_run
from troupe.replay.datasets.loading import load_dataset

CONTINUOUS = {"env": "toys:Cue", "env_args": {"continuous": True}}


def clone(**settings):
    return train_small("bc", **{"env": None, "dataset": "cue.npz", "steps": 300, "out": "clone"} | settings)


def untrained_clone():
    parts = build("bc", dataset="cue.npz", hidden_sizes=[4])
    save_run(parts, parts.learner(parts.table()), "clone")
    return "clone"


@pytest.mark.parametrize(("env", "continuous"), [("toys:Cue", False), ("pure_toys:Cue", True)])
def test_a_policy_acts_in_the_environment_as_it_does_when_loaded(env, continuous):
    """The continuous actions in the data span half of those that the environment allows."""
    cue_dataset(continuous=continuous)
    run = clone(bc_loss="mse")
    assert evaluate(run, env=env, env_args={"continuous": continuous}, episodes=2).mean_return > 7.9


def test_a_recording_has_the_environments_spaces_and_the_policys_actions(refused):
    arrays = cue_dataset(continuous=True)
    np.savez("cue.npz", **arrays | {"actions": np.float64(arrays["actions"])})
    record(run := untrained_clone(), "played.npz", episodes=1, **CONTINUOUS)
    played = load_dataset("played.npz", None, None)
    assert (str(played.spec.observation), str(played.spec.action)) == ("Box(-1.0, 1.0, (1,))", "Box(2.0, 6.0, (1,))")
    (episode,) = played.episodes
    np.testing.assert_allclose(episode.actions, load_policy(run)(episode.observations[:-1]), atol=1e-5)
    with refused("action is Box(3.0, 5.0", "Discrete(2, start=5)", "--env"):
        evaluate(run, env="toys:Cue")
    with refused("observation is Box(-inf, inf, (1,))", "Pendulum-v1"):
        evaluate(run, env="Pendulum-v1")
    with refused("action is Box(3.0, 5.0", "Box(4.0, 6.0"):
        evaluate(run, env=Narrow)


class Narrow(toys.Cue):
    def __init__(self):
        super().__init__(continuous=True)
        self.action_space = toys.box(1, low=4.0, high=6.0)


@pytest.mark.parametrize(("spread", "is_stretched"), [(2, False), (1, True)])
def test_a_warm_start_calls_actions_stretched_only_if_their_bounds_differ(spread, is_stretched, capsys):
    arrays = cue_dataset(continuous=True)
    np.savez("cue.npz", **arrays | {"actions": 4 + spread * (np.float64(arrays["actions"]) - 4)})
    train_small("ppo", **CONTINUOUS, hidden_sizes=[4], init_from=untrained_clone(), steps=16, eval_episodes=0)
    assert ("stretched" in capsys.readouterr().err) == is_stretched


@pytest.mark.parametrize(
    "lacking", [["rewards"], ["rewards", "next_observations", "terminations", "truncations"], ["terminations"]], ids=str
)
def test_bc_needs_only_observations_and_actions(lacking, refused):
    arrays = cue_dataset()
    np.savez("cue.npz", **{name: values for name, values in arrays.items() if name not in lacking})
    data = build("bc", dataset="cue.npz", validation_fraction=0).plan.data.training
    np.testing.assert_equal(data.action, data.observation[:, 0] > 0)
    assert data.size == 320
    for agent, settings in [("iql", {}), ("bc", {"loss": "troupe.agents.bc:squared_error_loss"})]:
        with refused("cue.npz", "terminat" if "terminations" in lacking else "'rewards'"):
            build(agent, dataset="cue.npz", **settings)


def test_the_best_clone_has_the_lowest_validation_loss(refused):
    """Each observation is new and its action is noise, so the validation loss soon rises."""
    random, arrays = np.random.default_rng(0), cue_dataset(episodes=8)
    noise = {"observations": random.normal(size=(64, 8)), "actions": random.integers(2, size=64)}
    np.savez("cue.npz", **noise, rewards=arrays["rewards"], terminations=arrays["truncations"], timeouts=np.zeros(64))
    clone(steps=100, log_every=20, validation_fraction=0.5)
    resume("clone", steps=200, quiet=True)
    best_step = min(rows_of("clone"), key=lambda row: row["validation/loss"])["steps"]
    best, at_that_step, last = (
        load_policy("clone", checkpoint=each).probabilities(noise["observations"])
        for each in ("best", best_step, "last")
    )
    assert best_step < 100 and np.array_equal(best, at_that_step) and not np.allclose(best, last)
    with refused("no best checkpoint", "--checkpoint last"):
        load_policy(clone(steps=10, validation_fraction=0, out="unscored"), checkpoint="best")

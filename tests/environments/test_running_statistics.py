"""A wrapper's running statistics are in no checkpoint, so evaluation and a resume would see other values."""

import shutil

import awkward
import pytest
from batches import batch_of, play
from kit import ROOT, train_small

from troupe.agents import build
from troupe.experiments import evaluate, load_policy, resume

CURES = {
    "NormalizeObservation": "--normalize-observations",
    "NormalizeReward": "--normalize-rewards",
    "RunningMean": "--normalize-observations",
    "Tidy": "--normalize-rewards",
}
PLACES = {
    "alone": ("awkward:wrapped", {}),
    "sync": ("awkward:each_wrapped", {"kind": "Sync"}),
    "async": ("awkward:each_wrapped", {"kind": "Async"}),
}


def test_a_run_on_a_normalised_environment_is_refused_before_it_starts(refused, tmp_path):
    with refused("NormalizeObservation", "--normalize-observations"):
        train_small("ppo", env="awkward:wrapped", env_args={"wrapper": "NormalizeObservation"}, out="run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("wrapper", CURES)
def test_statistics_that_move_are_refused_wherever_the_instances_are(wrapper, place, refused):
    name, arguments = PLACES[place]
    with refused(wrapper, CURES[wrapper]), batch_of(name, wrapper=wrapper, **arguments) as environment:
        play(environment, 2)


@pytest.mark.parametrize(("name", "workers"), [("all_wrapped", 0), ("wrapped", 1)])
def test_statistics_are_refused_around_a_batch_and_in_a_worker(name, workers, refused):
    with refused("NormalizeReward"), batch_of(f"awkward:{name}", workers=workers, wrapper="NormalizeReward"):
        pass


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    "wrapper", ["frozen", "fixed", "declared_frozen", "NormalizationLog", "RecordEpisodeStatistics"]
)
def test_statistics_that_stand_still_or_change_nothing_are_taken(wrapper, place):
    name, arguments = PLACES[place]
    with batch_of(name, wrapper=wrapper, **arguments) as environment:
        assert len(play(environment, 9)) == 9


def test_in_a_loop_of_ones_own_the_statistics_are_the_users_to_keep(capsys):
    assert build("ppo", awkward.wrapped("NormalizeObservation")).spec.observation.shape == (3,)
    assert capsys.readouterr().err == ""


def test_a_run_that_was_stored_with_such_a_wrapper_opens_but_is_not_played_in_it(refused):
    shutil.copytree(ROOT / "tests/data/format-2/runs/ppo-wrapped", "run")
    assert load_policy("run").spec.observation.shape == (1,)
    with refused("running statistics", "freeze"):
        evaluate("run", episodes=2)
    with refused("running statistics", "freeze"):
        resume("run", steps=1000, quiet=True)

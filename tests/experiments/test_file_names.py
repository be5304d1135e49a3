"""A path is data, and a file is what its name says."""

import os
from pathlib import Path

import imageio.v3
import jax
import pytest
from kit import ROOT, small

from troupe.experiments import evaluate, export_policy, load_policy, plot, record, sweep
from troupe.replay.datasets.loading import load_dataset

RUN = ROOT / "tests" / "data" / "format-1" / "td3"
AWKWARD = "p[lr=3] *?{a,b}\\'q\" $HOME %d"


@pytest.mark.parametrize(
    ("write", "name"),
    [
        (export_policy, "policy.pt"),
        (export_policy, "policy.TFLITE"),
        (export_policy, "policy.onnx.gz"),
        (record, "data.hdf5"),
        (record, "data.csv"),
        (plot, "curves.html"),
        (lambda run, name: evaluate(run, video=name), "film.avi"),
    ],
)
def test_a_format_that_troupe_does_not_write_is_refused(write, name, refused):
    with refused(Path(name).suffix.lower()):
        write(RUN, name)
    assert not os.listdir()


@pytest.mark.parametrize("name", ["policy.bin", "policy.v2", "policy"])
def test_a_name_that_promises_no_format_gets_a_jax_export(name):
    exported = jax.export.deserialize(bytearray(export_policy(RUN, name).read_bytes()))
    assert exported.call(jax.numpy.ones(1)) == pytest.approx(load_policy(RUN)([1.0]), abs=1e-5)


def test_a_minari_folder_may_have_a_dot_in_its_name():
    record(RUN, "./expert.v2", episodes=2)
    assert len(load_dataset("./expert.v2", None, None).episodes) == 2


def test_exports_datasets_plots_and_videos_go_to_any_path():
    folder, name = Path(AWKWARD), Path(AWKWARD, AWKWARD)
    exported = jax.export.deserialize(bytearray(export_policy(RUN, f"{name}.jax").read_bytes()))
    assert exported.call(jax.numpy.ones(1)) == pytest.approx(load_policy(RUN)([1.0]), abs=1e-5)
    for dataset in (f"{name}.npz", str(name)):
        returns = record(RUN, dataset, episodes=2).returns
        assert tuple(episode.rewards.sum() for episode in load_dataset(dataset, None, None).episodes) == returns
    assert plot(RUN, f"{name}.pdf").read_bytes().startswith(b"%PDF")
    evaluate(RUN, episodes=1, video=f"{name}.mp4")
    assert len(imageio.v3.imread(Path(f"{name}.mp4").read_bytes(), extension=".mp4", plugin="FFMPEG")) == 8
    assert os.listdir() == [AWKWARD]
    assert sorted(os.listdir(folder)) == [AWKWARD + ending for ending in ("", ".jax", ".mp4", ".npz", ".pdf")]


@pytest.mark.slow
def test_a_sweep_runs_goes_on_and_is_plotted_under_any_path():
    settings = small("ppo", steps=64, loggers=["tensorboard"]) | {"out": AWKWARD, "seeds": 1, "quiet": True}
    settings["search"] = {"gae_lambda": [0.5, 0.8]}
    first = sweep("ppo", trials=1, **settings)
    assert sweep("ppo", trials=2, **settings).trials[:1] == first.trials
    assert evaluate(Path(AWKWARD, "trial-001", "seed-0"), episodes=1).episodes == 1
    assert plot(AWKWARD, "curves.svg").read_text().count("gae_lambda=") == 2

"""Which GPUs each of several learners takes, and whether an actor takes one."""

import os
from pathlib import Path

import jax
import pytest

from troupe.cli.main import main
from troupe.cluster import roles
from troupe.runtime.xla.joining import own_gpus, view_of_gpus


@pytest.fixture
def seeing(monkeypatch):
    def view(visible):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        return view_of_gpus()

    return view


def test_an_actor_that_is_told_to_use_an_accelerator_must_find_one(monkeypatch, capsys):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    monkeypatch.setattr(roles, "allow_only", lambda _: pytest.fail("it went on"))
    assert main(["actor", "--replay", "127.0.0.1:1", "--accelerator"]) == 1
    assert "--accelerator was given, but JAX finds none" in capsys.readouterr().err


@pytest.mark.parametrize(("flags", "platforms"), [([], "cpu"), (["--accelerator"], None)])
def test_an_actor_is_kept_off_accelerators_unless_it_is_told_otherwise(flags, platforms, monkeypatch):
    seen = []
    monkeypatch.setattr(os, "environ", {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"})
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(roles, "allow_only", lambda _: None)
    monkeypatch.setattr(roles, "play_role", lambda *_: seen.append(os.environ.get("JAX_PLATFORMS")))
    assert main(["actor", "--replay", "127.0.0.1:1", *flags]) == 0
    assert seen == [platforms]


def test_each_host_deals_its_gpus_among_its_own_learners(seeing):
    here = seeing("0,1,2,3")
    views = [here, here | {"host": "another"}] * 2
    assert [own_gpus(views, index, devices=2) for index in range(4)] == [[0, 1], [0, 1], [2, 3], [2, 3]]


def test_learners_that_a_scheduler_has_given_their_gpus_keep_them(seeing):
    by_ray = [seeing("2"), seeing("3")]
    by_slurm = [seeing("0") | {"files": [name]} for name in ("nvidia2", "nvidia3")]
    assert [own_gpus(views, 1, devices=1) for views in (by_ray, by_slurm)] == [None, None]


def test_more_learners_than_gpus_are_refused_unless_they_are_on_the_cpu(seeing, monkeypatch, refused):
    Path("jax_plugins").mkdir()
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    with refused("need 2 GPUs, and can see 1", "JAX_PLATFORMS=cpu"):
        own_gpus([seeing("0")] * 2, 0, devices=1)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    assert own_gpus([seeing("0")] * 2, 1, devices=1) == [1]

import importlib.metadata
import os
import re
from pathlib import Path

# Before JAX loads. Tests compile far more than they compute, and share the cores with each other.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
if importlib.metadata.version("jaxlib").startswith("0.10."):  # its older code generator takes half the time
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
os.environ["PJRT_NPROC"] = "8"
os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["PYTHONPATH"] = str(Path(__file__).with_name("support"))

import contextlib
import dataclasses
import gc
import shutil

import hypothesis
import jax
import pytest

from troupe.replay.reverb.server import Server
from troupe.runtime import TroupeError
from troupe.runtime.xla.process import claim_process, prepare_jax

claim_process()
prepare_jax(devices=2)
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def server():
    """One real Reverb server process; each `serve` gives it fresh tables."""
    with contextlib.closing(Server()) as server:
        yield server


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """`train_small` for a test that only needs a run to be there. It trains once, and gives each test a copy."""
    from kit import train_small

    made = {}

    def copy(agent, out="run", **settings):
        if (key := repr((agent, settings))) not in made:
            made[key] = train_small(agent, out=tmp_path_factory.mktemp("trained"), **settings)
        return dataclasses.replace(made[key], folder=Path(shutil.copytree(made[key].folder, out)).absolute())

    return copy


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


@pytest.fixture(autouse=True)
def room_for_compiled_code():
    """JAX keeps what it has compiled, each kernel in memory maps of its own. Linux allows a process 65,530."""
    yield
    if Path("/proc/self/maps").read_bytes().count(b"\n") > 25_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def refused():
    """`with refused("some", "words")`: a TroupeError whose message holds them all."""
    return lambda *words: pytest.raises(
        TroupeError, match="(?s)" + "".join(f"(?=.*{re.escape(word)})" for word in words)
    )


@pytest.fixture(autouse=True)
def no_early_rows(monkeypatch):
    """Which rows a test finds must not depend on how busy the machine is."""
    monkeypatch.setattr("troupe.experiments.training.run._SECONDS_UNTIL_A_FIRST_ROW", 3600)

"""What Troupe does on an accelerator, tried on a CPU that is taken for one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import toys
from kit import as_on_an_accelerator, assert_trees_close, plan_of, small, train_small

from troupe.actors import compiled_policy
from troupe.agents import Parts
from troupe.cli.main import main
from troupe.experiments import resume
from troupe.experiments.loops import host_rounds
from troupe.learners import devices


@pytest.fixture
def accelerator(monkeypatch):
    monkeypatch.setattr(devices, "is_accelerator", lambda device: True)


@pytest.mark.parametrize("acts_on_host", [True, False])
def test_a_run_ends_the_same_whether_or_not_the_learner_runs_ahead(acts_on_host, monkeypatch):
    settings = {"samples_per_insert": 64, "steps": 128}  # several calls in each round
    monkeypatch.setattr(compiled_policy, "_SMALL_POLICY", 10**6 * acts_on_host)
    plain = train_small("dqn", **settings)
    monkeypatch.setattr(devices, "is_accelerator", lambda device: True)
    monkeypatch.setattr(host_rounds, "needs_a_hosts_table", lambda _: "the device's samples with other random numbers")
    monkeypatch.setattr(compiled_policy, "cpu_for_acting", lambda small: jax.local_devices()[1] if small else None)
    assert train_small("dqn", **settings, out="run").params_sha256 == plain.params_sha256
    assert resume("run", steps=160, quiet=True).learner_steps > plain.learner_steps


def test_a_call_is_read_only_once_the_next_has_started(accelerator, refused):
    parts = Parts(plan_of("dqn", prioritized=True, loss="plugins:nan_from_update_20", max_skipped_updates=10))
    learner = parts.learner(table := parts.table())
    table.insert(
        jax.tree.map(lambda leaf: np.full((500, *leaf.shape), 9, leaf.dtype), table.packer.blank)._replace(
            action=np.zeros(500, np.int32)
        )
    )
    learner.update()
    assert (learner.steps, table.max_priority) == (8, 1)
    learner.update()
    assert table.max_priority > 1
    assert isinstance(learner.snapshot().vectors["q"], jax.Array)
    learner.update(), learner.update()
    with refused("12 updates in a row"):
        learner.take_metrics()


def test_bfloat16_products_keep_float32_parameters_and_nearly_the_same_outputs():
    exact, rough = (
        plan_of("dqn", env="toys:PixelCue", products=kind).agent.networks.q for kind in ("float32", "bfloat16")
    )
    params, image = rough.init(jax.random.key(0)), toys.PixelCue().reset(seed=0)[0][None]
    assert {leaf.dtype for leaf in jax.tree.leaves(params)} == {np.dtype(np.float32)}
    rough = as_on_an_accelerator(rough)
    assert_trees_close(rough(params, image), exact(params, image), atol=0.01)
    lines = rough.lower(params, image).as_text().splitlines()
    products = [line for line in lines if "stablehlo.dot_general" in line or "stablehlo.convolution" in line]
    assert sorted("bf16" in line for line in products) == [False, True, True, True]


def test_a_run_records_its_device_and_eval_stays_off_accelerators(monkeypatch):
    train_small("ppo", devices=2, out="run")
    assert json.loads(Path("run/run.json").read_text())["starts"][0]["devices"] == "2 × CPU"
    monkeypatch.setattr(os, "environ", {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"})
    assert main(["eval", "run"]) == 0
    assert os.environ["JAX_PLATFORMS"] == "cpu"


def test_a_small_policy_acts_where_jax_has_no_cpu_platform():
    """As with JAX_PLATFORMS=cuda. The only platform here is a CPU under another name."""
    script = (
        "import jax.extend, jaxlib.xla_client, troupe.experiments\n"
        "jax.extend.backend.register_backend_factory('other', jaxlib.xla_client.make_cpu_client)\n"
        f"print(troupe.experiments.train('ppo', quiet=True, **{small('ppo')!r}).env_steps)"
    )
    variables = os.environ | {"JAX_PLATFORMS": "other"}
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=400, env=variables)
    assert done.stdout.split() == ["256"], done.stderr

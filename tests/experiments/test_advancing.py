"""A plan is frozen, a run advances, and a policy is deployed without either."""

import dataclasses
import inspect
from pathlib import Path

import numpy as np
import pytest
from kit import RAW, ROOT, plan_of, rows_of, small, train_small

from troupe.agents.building.policies import deploy
from troupe.configs.layers import Layer
from troupe.experiments import resume
from troupe.experiments.loops.single_process import SingleProcess
from troupe.experiments.storage.run_folder import saved_in
from troupe.experiments.training.invocation import Invocation
from troupe.experiments.training.launch import launched
from troupe.learners.compiled_step import CompiledStep

SOURCE = [ROOT / folder for folder in ("actors", "agents", "experiments", "learners", "replay", "runtime")]


def launch(**changes):
    return launched("dqn", [Layer(small("dqn", **changes))], "advanced", Invocation(quiet=True))


def test_a_run_that_advances_in_stages_ends_as_one_that_does_not(trained):
    with launch(eval_every=64) as run:
        assert [run.advance(until=steps).env_steps for steps in (64, 128)] == [64, 128]
        assert not Path("advanced/summary.json").exists()
        result = run.advance()
    whole = trained("dqn", eval_every=64)
    assert result.params_sha256 == whole.params_sha256
    assert [row.get("eval_return") for row in rows_of(result)] == [row.get("eval_return") for row in rows_of(whole)]


def test_a_run_that_is_closed_midway_saves_and_can_be_resumed(trained):
    with launch(eval_every=64) as run:
        assert [run.advance(one_round=True) for _ in range(20)] == [None] * 20
    assert saved_in(Path("advanced/checkpoints"))
    assert resume("advanced", quiet=True).params_sha256 == trained("dqn", eval_every=64).params_sha256


def test_at_most_six_calls_stand_between_train_and_sgd_step(monkeypatch):
    """The round hands its updates to a second thread, so the calls are counted on both."""
    stacks = {}

    def spy(owner, name):
        original = getattr(owner, name)

        def spying(*arguments):
            files = [(Path(each.filename).resolve(), each.function) for each in inspect.stack(0)[::-1]]
            stacks[name] = [function for path, function in files if any(map(path.is_relative_to, SOURCE))]
            return original(*arguments)

        monkeypatch.setattr(owner, name, spying)

    spy(SingleProcess, "_due_work")
    spy(CompiledStep, "batches")  # whose caller passes the result to `sgd_step`
    train_small("dqn")
    between = stacks["_due_work"][stacks["_due_work"].index("train") + 1 :] + stacks["batches"]
    assert between[-1] == "update" and len(between) <= 6, between


def test_a_plan_cannot_be_changed():
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan_of("dqn").is_compiled = True


def test_an_agent_is_deployed_from_its_parameters_alone():
    plan = plan_of("dqn", hidden_sizes=[], **RAW)
    assert plan.layouts["q"].size == 4  # a bias and a weight for each of two actions
    policy = deploy(plan.agent, plan.spec, {"q": np.array([0, 0, -1, 1], np.float32)})
    assert [policy(np.array([cue], np.float32)) for cue in (-1, 1)] == [5, 6]

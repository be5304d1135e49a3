"""Callbacks see every row, add metrics, steer environments and stop the run."""

import collections
from pathlib import Path
from types import SimpleNamespace
from typing import ClassVar

import lessons
import numpy as np
import pytest
import toys
from kit import cue_dataset, latest, rows_of, train_small

from troupe.experiments import resume
from troupe.experiments.storage.checkpoints import newest_checkpoint
from troupe.experiments.training.callbacks import Callbacks

CORRIDOR = {"env": "lessons:Corridor", "steps": 60_000, "log_every": 256, "eval_every": 1024, "eval_episodes": 1}
CORRIDOR |= {"num_envs": 8, "sequence_length": 16, "discount": 0.95, "hidden_sizes": [64], "epochs": 4}


def test_a_callback_sees_each_row_and_evaluation_adds_metrics_and_stops_the_run():
    seen = []

    def watch(run, row):
        seen.append((row["steps"], run.evaluation and run.evaluation.mean_return))
        row["in_place"] = np.float32(2)
        if row["steps"] >= 512:
            run.stop()
        return {"norm": np.linalg.norm(run.params()["network"]["value_head"]["w"])}

    result = train_small("ppo", steps=10_000, log_every=64, eval_every=256, callbacks=[watch])
    rows = rows_of(result)
    assert seen == [(row["steps"], row.get("eval_return")) for row in rows]
    assert (result.env_steps, rows[-1]["in_place"], sum(score is not None for _, score in seen)) == (512, 2, 2)
    assert rows[0]["norm"] != rows[-1]["norm"]


def test_the_last_evaluation_of_a_stopped_run_is_in_its_last_row():
    seen = []

    def stop(run, row):
        run.stop()
        seen.append(run.evaluation and run.evaluation.mean_return)
        return {"calls": len(seen)}

    result = train_small("ppo", log_every=64, callbacks=[stop])
    assert [(row["steps"], row.get("eval_return"), row["calls"]) for row in rows_of(result)] == [
        (64, result.eval_return, 2)
    ]
    assert seen == [None, result.eval_return]


KEPT = {1: (2, 3.0), "1": [None, {(0, 1): True}], "array": np.ones((1, 2), np.int8), "scalar": np.float32(0.1)}
KEPT |= {"counts": collections.Counter({3: 1}), "lists": collections.defaultdict(list, {0: [1]})}


class Told(toys.Cue):
    heard: ClassVar[list] = []

    def tell(self, *args, **kwargs):
        self.heard.append(repr((args, kwargs)))


def test_memory_and_calls_keep_their_keys_and_types_across_a_resume(monkeypatch):
    monkeypatch.setattr(Told, "heard", [])
    seen = []

    def keep(run, row):
        run.memory.update(KEPT)
        run.call_environments("tell", KEPT, levels=(1, 2))

    train_small("ppo", env=Told, steps=64, log_every=64, callbacks=[keep], out="run")
    resume("run", steps=128, callbacks=[lambda run, row: seen.append(repr(run.memory))], quiet=True)
    assert seen == [repr(KEPT)]
    assert Told.heard == [repr(((KEPT,), {"levels": (1, 2)}))] * 8


def test_memory_and_calls_that_were_saved_as_plain_json_come_back():
    memory, call = {"type": "tuple", "elements": [1]}, ["show", [{"a": 1}], {"b": [2]}]
    (old := Callbacks([])).restore({"memory": memory, "calls": [call]})
    (new := Callbacks([])).restore(old.state())
    new.attach(run := SimpleNamespace())
    assert (run.memory, run.calls) == (memory, [tuple(call)])


@pytest.mark.slow
def test_the_corridor_is_too_long_without_a_curriculum():
    assert train_small("ppo", **CORRIDOR).best_eval_return == 0


@pytest.mark.parametrize("actors", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_curriculum_solves_it_across_a_resume(actors):
    callbacks = [lessons.curriculum, lessons.pause_halfway]
    assert train_small("ppo", **CORRIDOR, actors=actors, callbacks=callbacks, out="run").eval_return == 0
    rows = len(rows_of("run"))
    result = resume("run", callbacks=callbacks[:1], quiet=True)
    after = rows_of("run")[rows:]
    assert max(row["start"] for row in after) <= 12, "from cell 0, the new environments would never see a reward"
    assert result.eval_return == 1


def raises(run, row):
    return {"share": 1 / (row["steps"] < 128)}


@pytest.mark.parametrize(
    ("callback", "words"),
    [
        (raises, ["callback", "raises failed", "ZeroDivisionError", "test_callbacks.py"]),
        (lambda run, row: late(row, True), ["returned True", "run.stop()"]),
        (lambda run, row: late(row, {"w": np.ones(2)}), ["'w'", "one number"]),
        (lambda run, row: late(row, {"steps": 0}), ["changed the metric 'steps'"]),
        (lambda run, row: late(row, 1) and run.memory.update(f=len), ["run.memory", "saved with the run"]),
        (lambda run, row: late(row, 1) and run.call_environments("sho"), ["no method 'sho'", "show"]),
    ],
)
def test_a_faulty_callback_is_named_and_costs_nothing(callback, words, refused):
    with refused(*words, "last good state is saved"):
        train_small("ppo", log_every=64, callbacks=[callback], out="run")
    assert latest("steps") == 128
    saved = newest_checkpoint(Path("run/checkpoints")).read("training")["learner"]
    assert saved["counts"][0] == latest("learner_steps") > 0


def late(row, value):
    return value if row["steps"] >= 128 else None


def test_what_cannot_work_is_refused_by_name(refused):
    with refused("callback(run, row)"):
        train_small("ppo", callbacks=[lambda row: None])
    cue_dataset()
    with refused("cannot call 'show'", "dataset"):
        train_small("bc", dataset="cue.npz", callbacks=[lambda run, row: run.call_environments("show")])
    with refused("other processes cannot import", "<lambda>"):
        train_small("ppo", env=lambda: lessons.Paid(), actors=1)

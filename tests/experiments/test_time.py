"""Where a run says that its time went. A clock that the test turns stands in for slow work."""

import itertools
import time

import pytest
import toys
from kit import rows_of, small, train_small

from troupe.actors.compiled_policy import CompiledPolicy
from troupe.experiments import resume, train
from troupe.experiments.training import run as training
from troupe.learners.compiled_step import CompiledStep
from troupe.learners.device_feed import DeviceFeed
from troupe.replay import Table
from troupe.runtime.clocks import Stopwatch

ON_THE_HOST = ["environment", "acting", "replay", "updates", "evaluation", "compiling"]


def spent(row):
    return {name.removeprefix("time/"): seconds for name, seconds in row.items() if name.startswith("time/")}


def test_work_inside_other_work_counts_only_as_itself(monkeypatch):
    monkeypatch.setattr(time, "perf_counter", iter([0, 1, 11, 13]).__next__)
    stopwatch = Stopwatch()
    with stopwatch.timing("acting"), stopwatch.timing("compiling"):
        pass
    monkeypatch.undo()
    assert stopwatch.read() == {"acting": 3, "compiling": 10}


def test_each_kind_of_work_gets_its_own_seconds_which_go_on_after_a_resume(monkeypatch, capsys):
    hours, real, step = [0], time.perf_counter, toys.Cue.step
    monkeypatch.setattr(time, "perf_counter", lambda: real() + 3600 * hours[0])
    monkeypatch.setattr(toys.Cue, "step", lambda *given: hours.append(hours.pop() + 1) or step(*given))

    def hours_spent():
        return {work: round(seconds / 3600) for work, seconds in spent(rows_of("run")[-1]).items()}

    train("ppo", **small("ppo", steps=64, out="run"))
    on_this_thread = {"environment": 64, "acting": 0, "replay": 0, "updates": 0, "evaluation": 64}  # half of it random
    assert list(hours_spent()) == ON_THE_HOST
    assert hours_spent().items() >= on_this_thread.items()
    assert "Seconds spent, added up over threads: environment 230,40" in capsys.readouterr().err
    resume("run", steps=96, quiet=True)
    assert hours_spent().items() >= {"environment": 96, "evaluation": 96}.items()


@pytest.mark.parametrize("threads", [{}, {"actors": 1, "replay": "memory"}], ids=["alone", "thread"])
@pytest.mark.parametrize(
    ("cause", "owner", "method"),
    [
        ("environments", toys.Cue, "step"),
        ("inference", CompiledPolicy, "start_episodes"),
        ("replay", Table, "insert_trusted"),
        ("updates", CompiledStep, "batches"),
    ],
)
def test_a_row_says_what_the_run_waits_for(cause, owner, method, threads, monkeypatch):
    if threads and cause == "replay":
        owner, method = DeviceFeed, "draw"
    hours, real, work = [0], time.perf_counter, getattr(owner, method)

    def slowly(*given):
        time.sleep(0.05 * (owner in (DeviceFeed, CompiledStep)))  # so that the main thread has begun to wait
        hours[0] += 1
        return work(*given)

    monkeypatch.setattr(time, "perf_counter", lambda: real() + 3600 * hours[0])
    monkeypatch.setattr(owner, method, slowly)
    train_small("ppo", **threads, steps=192, log_every=64, out="run")
    shares = {name: share for name, share in rows_of("run")[1].items() if name.startswith("waiting/")}
    assert len(shares) == 4 and sum(shares.values()) == pytest.approx(1) and shares[f"waiting/{cause}"] > 0.99


@pytest.mark.parametrize("agent", ["ppo", "dqn"])
def test_a_slow_run_gets_an_early_row_that_changes_nothing_else(agent, monkeypatch):
    def run():
        result = train_small(agent, log_every=128, callbacks=[lambda _, row: seen.append(row["steps"])])
        timed = ("seconds", "steps_per_second", "time/", "waiting/")
        rows = [{key: row[key] for key in row if not any(word in key for word in timed)} for row in rows_of(result)]
        return result.params_sha256, rows

    seen = []
    usual, usual_rows = run()
    monkeypatch.setattr(training, "_SECONDS_UNTIL_A_FIRST_ROW", 0)
    slow, (early, *rows) = run()
    assert early["steps"] == 4  # one step of each environment, in the middle of a round
    assert (slow, rows) == (usual, usual_rows)
    assert seen == [row["steps"] for row in itertools.chain(rows, rows)]

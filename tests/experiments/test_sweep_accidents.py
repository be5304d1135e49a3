"""Random sequences of Ctrl-C, failures, resumed runs and growth. The table matches the folders, and nothing is lost."""

import contextlib
import json
import random
import statistics
from pathlib import Path

import pytest
from kit import rows_of, some_of, summary_of
from studies import graded_runs, shared_programs  # noqa: F401

from troupe.configs.yaml_text import plain, read_mapping
from troupe.experiments import resume, sweep
from troupe.runtime import TroupeError

GRADE = "loss_settings.grade"
KINDS = {"search": {"trials": 2}, "pruned": {"trials": 3, "pruner": "halving"}, "population": {"population": 3}}
EVENTS = ("ctrl-c", "fail", "resume", "resume and ctrl-c", "grow", "mistype")


def runs():
    return sorted(path.parent for path in Path("s").rglob("config.yaml") if "checkpoints" not in path.parts)


def config_of(run):
    return plain(read_mapping(run / "config.yaml"))


class Accidents:
    """A user with a tiny sweep. A run's score is the grade with which it has really trained."""

    def __init__(self, kind, seed):
        self.draws, self.is_population = random.Random(seed), kind == "population"
        self.settings = graded_runs(callbacks=["studies:upsets"], steps=96, seed=seed, keep_checkpoints=5)
        self.settings |= {"out": "s", "seeds": 1, "rerun": False, "quiet": True, "metric": "learner/grade"}
        self.settings |= {"search": {GRADE: "0..1"}, **KINDS[kind]}
        self.finished_rows = {}  # by run, its log as it was when it had last finished

    def apply(self, event):
        if event == "grow":
            name = self.draws.choice(["steps"] if self.is_population else ["steps", "seeds", "trials"])
            self.settings[name] += 32 if name == "steps" else 1
        if event != "resume":
            rows = 1 if event == "mistype" else self.draws.randint(1, 6)
            Path("fail-in" if event == "fail" else "ctrl-c-in").write_text(str(rows))
        with contextlib.suppress(KeyboardInterrupt):
            if not event.startswith("resume"):
                self.command(**{"steps": 10 * self.settings["steps"]} if event == "mistype" else {})
            elif unfinished := [run for run in runs() if self.is_worth_resuming(run)]:
                resume(self.draws.choice(unfinished), quiet=True)
        for order in Path().glob("*-in"):
            order.unlink()
        self.check_nothing_is_lost()

    def is_worth_resuming(self, run):
        return not (run / "summary.json").exists() and config_of(run)["steps"] <= self.settings["steps"]

    def command(self, **changes):
        try:
            result = sweep("ppo", **self.settings | changes)
        except TroupeError as error:
            assert "no trial finished" in str(error) or "every member" in str(error)
            return None
        (self.check_members if self.is_population else self.check_trials)(result)
        return result

    def check_nothing_is_lost(self):
        for run, rows in self.finished_rows.items():
            assert rows_of(run)[: len(rows)] == rows
        for run in runs():
            steps = [row["steps"] for row in rows_of(run)]
            assert steps == sorted(set(steps))
            if (run / "summary.json").exists():
                self.finished_rows[run] = rows_of(run)

    def check_trials(self, result):
        steps, first = self.settings["steps"], self.settings["seed"]
        for number, trial in enumerate(result.trials):
            seeds = [Path(f"s/trial-{number:03d}/seed-{first + each}") for each in range(self.settings["seeds"])]
            begun = [run for run in seeds if run.exists()]
            assert {config_of(run)["loss_settings"]["grade"] for run in begun} == {trial["values"][GRADE]}
            assert ("failure" in trial) == any((run / "failure.json").exists() for run in begun)
            ended = [run for run in begun if (run / "summary.json").exists() and summary_of(run)["env_steps"] == steps]
            scores = [rows_of(run)[-1]["learner/grade"] for run in ended]
            assert [each for each in trial["returns"] if each is not None] == scores
            assert trial["score"] == (statistics.fmean(scores) if ended == seeds else None)
            assert ended == seeds or "failure" in trial or "pruned_at" in trial
        best = max(trial["score"] or 0 for trial in result.trials)
        assert config_of(result.best)["loss_settings"]["grade"] == pytest.approx(best)

    def check_members(self, result):
        steps = self.settings["steps"]
        assert [each["steps"] for each in result.generations] == list(range(32, steps + 1, 32))
        for number, run in enumerate(runs()):
            assert ("failure" in result.members[number]) == (run / "failure.json").exists()
            assert "failure" in result.members[number] or summary_of(run)["env_steps"] == steps
            logged = {row["steps"]: row["learner/grade"] for row in rows_of(run)}
            for generation in result.generations:
                if "failure" not in (member := generation["members"][number]):
                    assert member["score"] == logged[generation["steps"]] == pytest.approx(member["values"][GRADE])
        assert rows_of(result.best)[-1]["learner/grade"] == max(each["score"] or 0 for each in result.members)
        assert json.loads(Path("s/results.json").read_text())["generations"] == result.generations


CASES = [(kind, seed) for seed in range(8) for kind in KINDS]


@pytest.mark.parametrize(("kind", "seed"), some_of(CASES, lambda kind, seed: kind != "pruned" and not seed))
def test_the_table_matches_the_folders_and_no_finished_work_is_lost(kind, seed):
    user = Accidents(kind, seed)
    user.apply("ctrl-c")
    for event in user.draws.choices(EVENTS, k=9) if seed else user.draws.sample(EVENTS, len(EVENTS)):
        print(event)  # pytest shows the sequence if the test fails
        user.apply(event)
    user.command()
    user.check_nothing_is_lost()
    for run in runs():
        if (run / "failure.json").exists():
            resume(run, quiet=True)
    result = user.command()
    user.check_nothing_is_lost()
    assert not any("failure" in each for each in (result.members if user.is_population else result.trials))

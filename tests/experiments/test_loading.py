"""Which checkpoint and which environment `eval` and `record` use."""

import json
import subprocess
import sys

import lessons
import toys
from kit import ROOT, rows_of, train_small

from troupe.agents import build
from troupe.cli.main import main
from troupe.experiments import evaluate, export_policy, load_policy, record


def test_env_args_go_on_top_of_the_runs_own(capsys):
    run = train_small("ppo", env=lessons.Paid, env_args={"bonus": 10}, eval_env_args={"pay": 2}, steps=16, out="run")
    assert main(["eval", "run", "--env-args", "pay=3", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["mean_return"] == 13
    assert evaluate(run, env_args={"bonus": 20}).mean_return == 22
    assert record(run, "data.npz", episodes=1, env_args={"pay": 4}).mean_return == 14
    assert evaluate(run, env=lessons.Paid).mean_return == evaluate(run, env="lessons:Paid").mean_return == 12
    assert evaluate(run, env="toys:Cue").lengths[0] == 8, "another environment, which takes none of them"
    assert "warning" not in capsys.readouterr().err


def test_eval_names_its_checkpoint_and_the_step_of_that(capsys):
    run = train_small("ppo", steps=128, eval_every=32, out="run")
    scores = {row["steps"]: row["eval_return"] for row in rows_of(run) if "eval_return" in row}
    best = evaluate(run, checkpoint="best")
    assert (best.checkpoint, scores[best.checkpoint_steps]) == ("best", max(scores.values()))
    assert main(["eval", "run"]) == 0
    assert "the last checkpoint (step 128)" in capsys.readouterr().out


def test_a_policy_in_the_place_of_a_run_folder_is_refused(refused):
    parts = build("ppo", toys.Cue(), hidden_sizes=[8])
    policy = parts.policy(parts.learner(parts.table()))
    for call in (evaluate, load_policy, lambda policy: record(policy, "data.npz")):
        with refused("run's folder", "TrainedPolicy"):
            call(policy)
    with refused("run's folder", "parts.policy(learner)"):
        export_policy(parts)
    with refused("checkpoint='best'", "run's folder"):
        export_policy(policy, checkpoint="best")


FORKS = """
import os, signal, sys
from troupe.experiments import load_policy
from troupe.runtime import TroupeError
policy = load_policy(sys.argv[1])
policy([[1.0], [1.0]])  # JAX starts its threads
if not (child := os.fork()):
    signal.alarm(60)  # in case it hangs
    for call in (policy, lambda observation: policy.step(observation, ())):
        try:
            call([1.0])
        except TroupeError as error:
            print(error, flush=True)
    os._exit(0)
os.waitpid(child, 0)
print(policy([1.0]).shape)
"""


def test_a_forked_child_is_refused_an_inherited_policy_and_its_parent_goes_on():
    command = [sys.executable, "-c", FORKS, str(ROOT / "tests" / "data" / "format-1" / "td3")]
    *refusals, shape = subprocess.check_output(command, text=True, timeout=300).splitlines()
    assert (["spawn" in line for line in refusals], shape) == ([True, True], "(1,)")

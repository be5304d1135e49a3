"""A run's numbers change, by a resume or a callback; and any kept policy can be chosen by its step."""

import dataclasses
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from kit import assert_trees_close, cue_dataset, rows_of, some_of, summary_of, train_small

from troupe.actors import evaluator
from troupe.cli.main import main
from troupe.experiments import compare, evaluate, load_policy, plot_figure, resume
from troupe.experiments.results.loading import _changes_since, load
from troupe.experiments.storage.changes import Change
from troupe.experiments.storage.checkpoints import newest_checkpoint
from troupe.learners import Loss

HOST, IN_JAX = "toys:Cue", "pure_toys:Cue"


def changes_of(folder):
    return [tuple(each.values())[:4] for each in json.loads(Path(folder, "changes.json").read_text())["changes"]]


def logged(folder, key):
    return [row[key] for row in rows_of(folder) if key in row]


def test_a_run_resumes_at_another_rate_which_is_recorded_plotted_and_kept_apart(trained, capsys):
    for name in ("runs/changed", "runs/plain"):
        trained("ppo", out=name, log_every=64)
    assert main(["resume", "runs/changed", "--steps", "384", "--learning-rate", "1e-4"]) == 0
    assert "From step 256: learning_rate=0.0001" in capsys.readouterr().err
    assert logged("runs/changed", "learner/learning_rate") == pytest.approx([5e-3] * 4 + [1e-4] * 2)
    assert changes_of("runs/changed") == [(256, "resume", {"learning_rate": 5e-3}, {"learning_rate": 1e-4})]
    resume("runs/changed", steps=448, quiet=True)
    assert logged("runs/changed", "learner/learning_rate")[-1] == pytest.approx(1e-4)
    assert len(changes_of("runs/changed")) == 1

    (marks,) = plot_figure("runs/changed", x="updates").axes[0].collections
    assert marks.get_offsets()[:, 0].tolist() == [rows_of("runs/changed")[3]["learner_steps"]]
    resume("runs/plain", steps=448, quiet=True)
    labels = {group.label for group in compare("runs").environments[0].groups}
    assert labels == {"ppo changed=no", "ppo changed=learning_rate=0.0001 at 256"}


def test_a_loaded_policy_has_the_numbers_of_its_own_step(trained):
    trained("ppo", out="run", log_every=64)
    resume("run", steps=320, learning_rate=1e-4, eval_episodes=0, quiet=True)  # so the best policy stays at step 256
    rates = [load("run", which)[0].config.learning_rate for which in ("best", 256, "last", 320)]
    assert rates == [5e-3, 5e-3, 1e-4, 1e-4]


@dataclasses.dataclass(frozen=True)
class ChoiceSettings:
    action: int = 0


def choice(agent, settings: ChoiceSettings, spec):
    def act(step, config, networks):
        return np.full(len(step.rank), settings.action)

    return dataclasses.replace(agent, policy=dataclasses.replace(agent.policy, act=act))


def test_the_best_policy_is_scored_anew_with_the_numbers_of_its_own_step(monkeypatch):
    train_small("dqn", add=[choice], steps=64, out="run")
    actions, play = [], evaluator.play_episodes

    def noting_the_action(environment, policy, *rest):
        actions.append(int(policy(policy._spec.blank_observation(len(policy._rank)))[0][0]))
        return play(environment, policy, *rest)

    monkeypatch.setattr(evaluator, "play_episodes", noting_the_action)
    resume("run", steps=80, choice_action=1, eval_episodes=2, quiet=True)
    assert actions == [0, 1]  # the best policy so far, and then the last one


@pytest.mark.parametrize(
    ("steps", "policy", "is_newest", "undone"),
    [
        ({"last": None, "best": 20}, "last", True, [30]),  # as the copy saved it
        ({"last": None, "best": 20}, "best", False, [20, 30]),  # the member's own, from before the copy
        ({"last": 20}, "last", False, [20, 30]),
        ({"last": 30}, "last", True, [30]),  # The resume stopped before it saved.
        ({"last": 40, "best": None}, "best", False, [10, 20, 30]),
        ({}, "last", True, [10, 20, 30]),
    ],
)
def test_loading_undoes_just_the_changes_that_came_after_the_policy(steps, policy, is_newest, undone):
    changes = [Change(10, "callback", {}, {}), Change(20, "sweep", {}, {}, "member-1"), Change(30, "resume", {}, {})]
    assert [each.steps for each in _changes_since(changes, steps, policy, is_newest)] == undone


def changes_once(run, row):
    run.memory["rows"] = run.memory.get("rows", 0) + 1
    if row["steps"] == 128:
        run.change(learning_rate=1e-3, epsilon_end=0.9, loss_settings={"scale": 3})
    return {"rows": run.memory["rows"]}


def stops_there(run, row):
    if row["steps"] == 128:
        run.stop()


@pytest.mark.parametrize("env", [HOST, pytest.param(IN_JAX, marks=pytest.mark.slow)])
def test_a_callbacks_change_is_that_of_a_resume_and_outlasts_a_kill(env):
    settings = {"env": env, "log_every": 64, "loss": "plugins:scaled"}
    whole = train_small("dqn", **settings, callbacks=[changes_once], loggers=["plugins:FileLogger"], out="whole")
    assert logged(whole, "learner/scale") == pytest.approx([2, 2, 3, 3]) and logged(whole, "rows") == [1, 2, 3, 4]
    assert [row["steps"] for row in json.loads(Path("whole/mine.json").read_text())] == [64, 128, 192, 256]
    before = {"learning_rate": 5e-3, "epsilon_end": 0.02, "loss_settings.scale": None}
    after = {"learning_rate": 1e-3, "epsilon_end": 0.9, "loss_settings.scale": 3}
    assert changes_of(whole) == [(128, "callback", before, after)]

    train_small("dqn", **settings, callbacks=[stops_there], out="stopped")
    stopped = shutil.copyfile("stopped/config.yaml", "first.yaml")
    resume("stopped", quiet=True, **after)
    assert_trees_close(load_policy("stopped").params(), load_policy(whole).params(), atol=1e-5)

    for has_recorded in (True, False):  # killed just after the change, or just before it
        killed = Path(shutil.copytree("whole", f"killed-{has_recorded}"))
        shutil.rmtree(killed / "checkpoints/000002")
        if not has_recorded:
            (killed / "changes.json").unlink()
            (killed / "config.yaml").write_text(Path(stopped).read_text().replace("stops_there", "changes_once"))
        assert resume(killed, quiet=True).params_sha256 == whole.params_sha256
        assert changes_of(killed) == changes_of(whole)


@pytest.mark.parametrize(
    ("env", "others"), some_of([(HOST, {}), (IN_JAX, {}), (HOST, {"actors": 1})], lambda env, others: not others)
)
def test_another_ratio_of_updates_holds_only_for_new_steps(env, others):
    first = train_small("dqn", env=env, steps=512, out="run", **others)
    second = resume("run", steps=1024, samples_per_insert=16, batch_size=8, quiet=True)
    steps = second.env_steps - first.env_steps
    assert second.learner_steps - first.learner_steps == pytest.approx(steps * 16 / 8, rel=0.25 if others else 0.05)


def shows_discount(step, config, networks, *, original):
    return original(step, config, networks) + Loss(0.0, {"discount": step.batch.discount.max()})


@pytest.mark.parametrize("source", [{"env": IN_JAX}, {"dataset": "cue.npz"}])
def test_another_discount_holds_for_all_of_replay(source):
    cue_dataset()
    train_small("dqn", **source, n_step=1, loss=shows_discount, log_every=64, out="run")
    resume("run", steps=320, discount=0.25, quiet=True)
    assert logged("run", "learner/discount") == pytest.approx([0.5] * 4 + [0.25])


def test_what_cannot_change_is_named_and_leaves_the_run_as_it_was(trained, refused, capsys):
    trained("dqn")
    files = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    for changes, words in [
        ({"replay_size": 500}, ["replay_size cannot change"]),
        ({"hidden_sizes": [4]}, ["hidden_sizes cannot change"]),
        ({"initial_noise": 0.1}, ["initial_noise cannot change", "starting value"]),
        ({"average_decay": 0.9}, ["average_decay cannot change", "other shapes"]),
        ({"discount": 0.9}, ["discount cannot change", "items in this run's replay"]),
        ({"loss_settings": {"cost": 1}}, ["no loss has a setting 'cost'"]),
        ({"learning_rate": 1e-4, "steps": 256}, ["has finished", "Raise --steps"]),
    ]:
        with refused(*words):
            resume("run", quiet=True, **{"steps": 512} | changes)
    assert {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()} == files
    assert main(["resume", "run", "--help"]) == 0
    assert "--epsilon-end" in (shown := capsys.readouterr().out) and "--replay-size" not in shown


def test_a_callbacks_change_that_cannot_work_is_refused_at_once_and_the_run_can_go_on(refused):
    with refused("callback", "minibatches", "does not divide"):
        train_small("ppo", log_every=64, callbacks=[lambda run, row: run.change(minibatches=3)], out="run")
    assert resume("run", callbacks=[], quiet=True).env_steps == 256
    assert [after for *_, after in changes_of("run")] == [{"callbacks": []}]


@pytest.mark.slow
def test_a_callback_changes_the_exploration_of_actors_in_other_processes():
    def explores(run, row):
        if row["steps"] > 2000:
            run.change(epsilon_end=1.0)

    result = train_small("dqn", actors=1, steps=4000, log_every=500, exploration_fraction=0.05, callbacks=[explores])
    returns = logged(result, "episode_return")
    assert max(returns) > 7 and returns[-1] < 5 and len(changes_of(result)) == 1


def test_a_kept_policy_is_chosen_by_its_step(capsys):
    early = load_policy(train_small("dqn", steps=128, out="run")).params()
    state = newest_checkpoint(Path("run/checkpoints")).read("training")["learner"]
    resume("run", steps=256, quiet=True)
    assert_trees_close(load_policy("run", checkpoint=128).params(), early, atol=0)
    assert not np.array_equal(*(jax.tree.leaves(each)[0] for each in (early, load_policy("run").params())))
    assert evaluate("run", checkpoint=128).checkpoint_steps == 128
    assert main(["eval", "run", "--checkpoint", "128"]) == 0 and "(step 128)" in capsys.readouterr().out
    assert main(["export", "run", "--checkpoint", "128"]) == 0
    exported = jax.export.deserialize(bytearray(Path("run/policy.jax").read_bytes()))
    assert exported.call(np.float32([1])) == load_policy("run", checkpoint=128)([1.0])
    assert main(["eval", "run", "--checkpoint", "100"]) == 1
    assert "Choose from last, best, 128, 256" in capsys.readouterr().err

    train_small("dqn", init_from="run", init_checkpoint=128, steps=8, out="warm")
    warm = newest_checkpoint(Path("warm/checkpoints")).read("training")["learner"]
    assert_trees_close([warm["params"], warm["targets"]], [state["params"], state["targets"]], atol=0)


def wrecks(step, config, networks, *, original, sign=1.0):
    return sign * original(step, config, networks)


def test_a_warm_start_from_the_best_policy_scores_as_that_did(refused):
    train_small("dqn", steps=512, loss=wrecks, out="run")
    resume("run", steps=1024, loss_settings={"sign": -1}, learning_rate=0.1, quiet=True)
    assert summary_of("run")["best_eval_return"] == 8 > summary_of("run")["eval_return"]
    assert train_small("dqn", init_from="run", init_checkpoint="best", steps=4).eval_return == 8
    with refused("init_checkpoint does nothing"):
        train_small("ppo", init_checkpoint="best")

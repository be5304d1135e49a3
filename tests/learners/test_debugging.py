"""A planted mistake is named by its line, with `--debug` and without, and debugging changes no result."""

import inspect
import re
import sys

import jax
import numpy as np
import pytest
import slips
import toys
from kit import (
    MODEL_FREE,
    OFFLINE,
    assert_trees_close,
    cue_dataset,
    flags,
    rows_of,
    small,
    some_of,
    train_small,
    troupe,
)

from troupe.agents import build, loss_arguments
from troupe.agents.dqn import DQNConfig
from troupe.cli.main import main
from troupe.experiments import evaluate, failed_update, load_policy, resume
from troupe.replay import Transition
from troupe.runtime import TroupeError

SHORT = {"steps": 96, "updates_per_call": 2, "samples_per_insert": 2, "max_skipped_updates": 2, "eval_episodes": 1}
LOOPS = {
    "host": {},
    "compiled": {"env": "pure_toys:Cue"},
    "dataset": {"dataset": "cue.npz", "steps": 6},
    "threads": {"actors": 2, "replay": "memory"},
    "actors": {"actors": 1},
    "actors in JAX": {"actors": 1, "env": "pure_toys:Cue"},
}


def blamed(function):
    lines, first = inspect.getsourcelines(function)
    (place,) = [place for place, line in enumerate(lines) if "# to blame" in line]
    return f"slips.py:{first + place}, `{lines[place].strip()}`"


def test_a_run_that_skips_its_updates_names_the_line_and_keeps_the_batch(capsys):
    assert main(["train", "dqn", *flags(small("dqn")), "--loss=slips:nan_in_the_loss", "--out=run"]) == 1
    message = capsys.readouterr().err
    assert "the loss of objective 'q' is not finite" in message and blamed(slips.nan_in_the_loss) in message
    assert "the result of `log`, of shape (16,), with 16 of 16 values nan" in message and "Traceback" not in message

    arguments = failed_update("run")
    assert np.isnan(slips.nan_in_the_loss(*arguments)) and np.isfinite(slips.all_pairs(*arguments))
    np.testing.assert_array_equal(np.load("run/failed_update.npz")["batch/reward"], arguments.step.raw_batch.reward)
    np.savez("run/failed_update.npz", format=2)
    with pytest.raises(TroupeError, match="newer Troupe"):
        failed_update("run")


MISTAKES = {
    "loss": ({"loss": slips.nan_in_the_loss}, "the loss of objective 'q'", slips.nan_in_the_loss),
    "gradient": ({"loss": slips.nan_in_the_gradient}, "the gradient of objective 'q'", slips.nan_in_the_gradient),
    "overflow": ({"loss": slips.overflow_in_a_scan}, "It led to NaN in", slips.overflow_in_a_scan),
    "prepare": ({"add": ["slips:nan_in_prepare"]}, "slips:standardize returned is not finite", slips.standardize),
    "crossed": ({"loss": slips.crossed}, "broadcasts (16, 1) with (16,) to (16, 16)", slips.crossed),
    "where": ({"loss": slips.crossed_in_where}, "pairs every row", slips.crossed_in_where),
}


@pytest.mark.parametrize("debug", [False, True])
@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_in_learning_is_named_by_its_line(name, debug, refused):
    settings, words, function = MISTAKES[name]
    with refused(words, blamed(function)):
        train_small("dqn", **SHORT | settings, debug=debug)


@pytest.mark.parametrize("debug", [False, True])
def test_a_group_with_no_gradient_is_named(debug, refused):
    with refused("slips:forgetful has no gradient to the group 'head'"):
        train_small("dqn", **SHORT, add=["slips:no_gradient"], debug=debug)


@pytest.mark.parametrize("loop", some_of(sorted(LOOPS.keys() - {"dataset"}), lambda loop: loop in ("host", "compiled")))
def test_nan_in_a_policy_is_found_although_argmax_hides_it(loop, refused):
    with refused("the policy has computed NaN", blamed(slips.act_on_logarithms)):
        train_small("dqn", **SHORT | LOOPS[loop], add=["slips:nan_in_the_policy"], debug=True, max_restarts=0)


def test_an_action_that_is_nan_never_reaches_the_environment(refused):
    with refused("what the policy returned is not finite, in action", blamed(slips.act_on_roots)):
        train_small("td3", add=["slips:nan_in_an_action"])


@pytest.mark.parametrize(
    ("agent", "loop"),
    some_of(
        [
            *(("dqn", loop) for loop in LOOPS if loop != "host"),
            ("ppo", "host"),
            ("ppo", "compiled"),
            ("dqn", "devices"),
        ],
        lambda agent, loop: loop == "compiled",
    ),
)
def test_every_loop_replays_its_failing_update(agent, loop, refused):
    cue_dataset()
    settings = {"max_skipped_updates": 2, "loss": slips.nan_for_any_agent} | LOOPS.get(loop, {"devices": 2})
    with refused("updates in a row were skipped", blamed(slips.nan_for_any_agent)):
        train_small(agent, out="run", **settings)
    assert set(np.unique(failed_update("run").step.raw_batch.observation)) == {-1, 1}


@pytest.mark.parametrize("loss", [slips.all_pairs, slips.as_many_atoms_as_rows])
def test_a_broadcast_that_is_meant_passes(loss):
    assert train_small("dqn", **SHORT, loss=loss).learner_steps


def test_a_masked_value_is_no_mistake():
    assert not train_small("dqn", **SHORT, loss=slips.masked, debug=True).skipped_updates


@pytest.mark.parametrize("loop", some_of(LOOPS, lambda loop: loop in ("host", "compiled")))
def test_print_shows_values_once_for_each_update(loop, capfd):
    cue_dataset()
    result = train_small("dqn", **SHORT | LOOPS[loop], loss=slips.looking, debug=True)
    lines = [line.split()[1:] for line in capfd.readouterr().out.splitlines()]
    assert len(lines) == result.learner_steps > 0
    assert all(list(map(float, line)) == pytest.approx([float(line[2])] * 3, abs=1e-3) for line in lines)


def test_a_policy_may_look_at_its_values_at_each_step_of_training(capfd):
    assert train_small("dqn", **SHORT, add=["slips:looking_policy"], debug=True).eval_return is not None
    assert capfd.readouterr().out.count("largest") == SHORT["steps"] // 4


def test_a_breakpoint_stops_on_real_batches_in_ones_own_learner(monkeypatch):
    def stopping(step, config, networks, *, original):
        breakpoint(step)
        return original(step, config, networks)

    monkeypatch.setattr(sys, "breakpointhook", (seen := []).append)
    cue_dataset()
    parts = build("bc", dataset="cue.npz", updates_per_call=2, hidden_sizes=[4], loss=stopping, debug=True)
    parts.learner(parts.table()).step()
    assert [set(np.unique(step.raw_batch.observation)) for step in seen] == [{-1, 1}] * 2


@pytest.mark.parametrize(
    ("agent", "loop"),
    some_of(
        [*((agent, "host") for agent in MODEL_FREE), ("dqn", "compiled"), ("ppo", "compiled"), ("alphazero", "host")],
        lambda agent, loop: agent == "dqn",
    ),
)
def test_a_debug_run_sets_off_nothing_and_matches_the_compiled_one(agent, loop):
    settings = LOOPS[loop] | {"steps": 64, "eval_episodes": 1, "optimizer": "sgd"}
    settings |= {"updates_per_call": 2, "products": "float32"} if "updates_per_call" in small(agent) else {}
    settings |= {"samples_per_insert": 2, "min_replay_size": 16} if "min_replay_size" in small(agent) else {}
    settings |= {"min_replay_size": 4, "steps": 96} if agent in ("r2d2", "alphazero") else {}  # of sequences
    if agent in OFFLINE:
        cue_dataset(continuous=agent == "td3bc")
        settings |= LOOPS["dataset"]
    compiled, debugged = (train_small(agent, out=str(each), **settings, debug=each) for each in (False, True))
    assert compiled.learner_steps == debugged.learner_steps > 1
    weights = [jax.tree.leaves(weights_of(each, agent)) for each in (compiled, debugged)]
    assert_trees_close(*weights, atol=2e-3)


def weights_of(result, agent):
    policy = load_policy(result)
    return (policy["first"] if agent == "alphazero" else policy).params()


@pytest.mark.parametrize(
    ("switch", "loop"),
    some_of(
        [
            (switch, loop)
            for switch in ("JAX_DISABLE_JIT", "JAX_DEBUG_NANS")
            for loop in ("host", "compiled", "threads")
        ],
        lambda switch, loop: (switch, loop) == ("JAX_DISABLE_JIT", "host"),
    ),
)
def test_jaxs_own_switches_debug_too(switch, loop):
    settings = small("dqn", **SHORT | LOOPS[loop], prioritized=True)
    done = troupe("train", "dqn", *flags(settings), "--loss=slips:looking", "--out=run", **{switch: "1"})
    assert done.returncode == 0 and re.match(r"loss [\d.]+ ", done.stdout), done.stderr
    if loop != "host":
        done = troupe("train", "dqn", *flags(settings), "--loss=slips:nan_in_the_gradient", **{switch: "1"})
        assert done.returncode == 1 and blamed(slips.nan_in_the_gradient) in done.stderr


def test_a_run_resumes_with_and_without_debugging_and_on_one_device_only(refused):
    first = train_small("dqn", **SHORT, out="run")
    assert resume("run", steps=128, debug=True, quiet=True).learner_steps > first.learner_steps
    assert evaluate("run").episodes == 10
    with refused("debugged on one device"):
        resume("run", steps=160, devices=2, quiet=True)
    assert resume("run", steps=160, debug=False, quiet=True).env_steps == 160


def test_the_norms_of_the_layers_add_up_to_those_of_the_whole():
    settings = SHORT | {"updates_per_call": 1, "steps": 48, "log_every": 4, "overlap": False}
    rows = rows_of(
        train_small("dqn", **settings, log_layers=True, normalize_rewards=False, normalize_observations=False)
    )
    row = next(row for row in rows if "learner/loss" in row)
    assert row["learner_steps"] == 1
    for kind, whole in {"gradient": "gradient", "update": "update", "weight": "parameter"}.items():
        layers = [value for key, value in row.items() if key.startswith(f"learner/{kind}_norm/q/")]
        assert len(layers) > 1 and np.linalg.norm(layers) == pytest.approx(row[f"learner/{whole}_norm"], rel=1e-3)


def test_a_loss_is_called_by_itself_on_played_steps():
    step, config, networks = loss_arguments("dqn", "CartPole-v1", n_step=1, batch_size=40)
    assert isinstance(config, DQNConfig) and step.batch.observation.shape == (40, 4)
    assert set(np.unique(step.raw_batch.reward)) == {1}
    assert slips.errors(step, networks).shape == (40,)


@pytest.mark.parametrize("batch", ["played", "made up"])
@pytest.mark.parametrize("agent", some_of(MODEL_FREE, lambda agent: agent in ("ppo", "td3")))
def test_every_objective_of_every_agent_takes_its_arguments(agent, batch):
    cue_dataset(continuous=agent == "td3bc")
    settings = {key: value for key, value in small(agent).items() if not key.startswith(("eval", "loggers"))}
    settings |= {"dataset": "cue.npz"} if agent in OFFLINE else {}
    for name, objective in build(agent, **settings).agent.objectives.items():
        loss = objective.loss(*loss_arguments(agent, objective=name, batch=batch, **settings))
        assert np.isfinite(loss.value)


def test_a_batch_may_be_ones_own_and_the_environment_an_instance_or_have_masks(refused):
    seen = np.float32([[1], [-1]])
    batch = Transition(seen, np.array([0, 1]), np.float32([3, 4]), np.zeros(2), seen, (), np.zeros(2, int))
    step, *_ = loss_arguments("dqn", toys.Cue(), batch=batch, normalize_rewards=False)
    assert step.batch.reward.tolist() == [3, 4]
    assert loss_arguments("dqn", toys.Cue(), batch_size=3).step.batch.size == 3
    assert loss_arguments("dqn", "Taxi-v4", batch="made up").step.batch.observation["action_mask"].all()
    with refused("no objective 'critic'"):
        loss_arguments("dqn", "toys:Cue", objective="critic")

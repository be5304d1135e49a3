"""Runs with actor processes, and what goes wrong with them."""

import signal
import time
from pathlib import Path

import pytest
from kit import Background, flags, is_running, latest, rows_of, small, summary_of, train_small, wait_until

from troupe.experiments import resume
from troupe.experiments.storage.checkpoints import newest_checkpoint


def launch(agent, *words, **settings):
    return Background(
        "train",
        agent,
        *flags(small(agent, **{"actors": 1, "steps": 10**8, "log_every": 200} | settings)),
        "--out",
        "run",
        *words,
    )


def test_an_off_policy_run_holds_its_ratio_adds_up_its_steps_and_resumes_with_other_actors():
    train_small("dqn", steps=400, loss="plugins:scaled", prioritized=True, n_step=1, out="run")
    result = resume("run", steps=4000, actors=2, eval_every=500, quiet=True)
    assert result.eval_return == 8
    assert latest("replay/samples_per_insert") == pytest.approx(8, rel=0.1)
    assert result.learner_steps * 16 == pytest.approx(8 * result.env_steps, rel=0.1)
    assert 0 <= result.env_steps - latest("replay/size") <= 2 * 64
    assert 0 <= result.env_steps - 8 * result.episodes <= 3 * 64
    assert latest("actors/waiting_share") > 0 < latest("replay/policy_lag")
    first, last = (row for row in rows_of("run") if row["steps"] in (400, result.env_steps))
    assert all(last[f"time/{work}"] > first[f"time/{work}"] for work in ("environment", "acting", "updates"))
    alone = resume("run", steps=result.env_steps + 400, actors=0, quiet=True)
    assert latest("replay/size") > 4000
    assert alone.learner_steps - result.learner_steps == pytest.approx(200, abs=16)


@pytest.mark.slow
def test_ppo_stays_on_policy_while_actors_are_killed_or_frozen_and_sigterm_saves():
    with launch("ppo", actors=2, epochs=1, minibatches=1, timeout=8, eval_every=400) as run:
        run.until(lambda: latest("actors/connected") == 2 and latest("eval_return") == 8)
        first, second = (child for child in run.descendants("cluster.roles") if child.cmdline()[-1].isdigit())
        first.kill()
        second.suspend()
        run.until(lambda: latest("actors/restarts") == 2)
        steps = latest("steps")
        run.until(lambda: latest("steps") > steps + 1000)
        children = run.descendants()
        run.process.terminate()
        assert run.wait(10) == 128 + signal.SIGTERM
    assert not any(map(is_running, children))
    assert "troupe resume run" in run.output
    assert {row.get("replay/policy_lag", 0) for row in rows_of("run")} == {0}
    assert max(abs(row.get("learner/kl", 0)) for row in rows_of("run")) < 1e-6


@pytest.mark.slow
def test_a_hung_actor_is_restarted_and_stale_items_are_dropped():
    Path("once").touch()
    faulty = {"env": "toys:Faulty", "env_args": {"fault": "hang", "at": 50, "while_exists": "once"}, "env_timeout": 4}
    with launch("impala", steps=4000, max_policy_lag=1, **faulty) as run:
        assert run.wait() == 0
    assert "restarting actor 0 with a new seed: the environment has hung" in run.output
    assert summary_of("run")["eval_return"] == 8
    assert max(row.get("replay/policy_lag", 0) for row in rows_of("run")) <= 1
    # Every sequence that the actors made was learned from, dropped, or left on its way: in the queue or an actor.
    learned, dropped = 4 * summary_of("run")["learner_steps"], latest("replay/dropped_items")
    assert dropped > 0
    assert 0 <= summary_of("run")["env_steps"] // 4 - learned - dropped <= 32


@pytest.mark.slow
def test_past_the_restart_limit_the_run_shows_the_environments_error():
    with launch("dqn", env="toys:Faulty", env_args={"fault": "crash"}, max_restarts=1) as run:
        assert run.wait() == 1
    assert run.output.count("restarting actor 0") == 1
    assert all(
        text in run.output.partition("error: actor 0 failed")[2] for text in ("toys.py", "the simulator exploded")
    )


@pytest.mark.slow
def test_a_slow_learner_makes_actors_wait_and_kill_9_leaves_no_process():
    with launch("dqn", samples_per_insert=4000, log_every=1) as run:
        run.until(lambda: latest("learner_steps") > 10_000)
        assert latest("steps") < 32 + latest("learner_steps") * 16 / 4000 + 100
        children = run.descendants()
    assert len(children) == 2
    wait_until(lambda: not any(map(is_running, children)), 5)


@pytest.mark.slow
def test_a_dead_server_is_restarted_until_max_restarts_and_then_the_run_saves_and_ends():
    with launch("ppo", max_restarts=1) as run:
        run.until(lambda: latest("learner_steps"))
        run.descendants("server_main.py")[0].kill()
        run.until(lambda: latest("replay/restarts") == 1)
        updates = latest("learner_steps")
        run.until(lambda: latest("learner_steps") > updates + 50)
        children = run.descendants()
        run.descendants("server_main.py")[0].kill()
        assert run.wait(30) == 1
    assert "warning: the Reverb server was killed by SIGKILL. It goes on empty" in run.output
    assert "error: the Reverb server was killed by SIGKILL, after 1 restarts" in run.output
    saved = newest_checkpoint(Path("run/checkpoints")).read("training")["learner"]
    assert saved["counts"][0] >= latest("learner_steps")
    assert not any(map(is_running, children))


@pytest.mark.parametrize("state", ["starting", pytest.param("hung", marks=pytest.mark.slow)])
def test_ctrl_c_ends_a_run_in_any_state(state):
    Path("once").touch()
    faulty = {"env": "toys:Faulty", "env_args": {"fault": "hang", "while_exists": "once"}, "actors": 0}
    with launch("dqn", **(faulty if state == "hung" else {})) as run:
        run.until(lambda: not Path("once").exists() if state == "hung" else run.descendants("server_main.py"))
        time.sleep(0.2)
        children = run.descendants()
        run.process.send_signal(signal.SIGINT)
        assert run.wait(10) == 128 + signal.SIGINT
    assert "Traceback" not in run.output
    assert not any(map(is_running, children))


@pytest.mark.slow
def test_actors_and_the_evaluator_close_every_environment_when_all_are_sent_sigterm():
    slow = {"env": "worlds:Licensed", "env_args": {"folder": "sims", "closing": 2.0}, "eval_episodes": 1}
    with launch("dqn", **slow, eval_every=200) as run:
        run.until(lambda: latest("learner_steps") and len(list(Path("sims").iterdir())) == 5)
        for process in [run.process, *run.descendants()]:
            process.terminate()
        assert run.wait() == 128 + signal.SIGTERM
    assert list(Path("sims").iterdir()) == []

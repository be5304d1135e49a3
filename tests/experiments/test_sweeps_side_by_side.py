"""Sweeps in several processes, and vectorised."""

import signal
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pure_toys
import pytest
from kit import Background, flags, is_running, on_request, rows_of, small, summary_of, train_small, troupe, wait_until

from troupe.experiments import load_policy, sweep
from troupe.experiments.loops.compiled.program import Program


def hashes(folder):
    return {
        str(path.parent.relative_to(folder)): summary_of(path.parent)["params_sha256"] for path in summaries(folder)
    }


def summaries(folder):
    return sorted(Path(folder).glob("*/*/summary.json"))


@pytest.fixture
def traces(monkeypatch):
    calls, call = [], Program.__call__
    monkeypatch.setattr(Program, "__call__", lambda *arguments: calls.append(1) or call(*arguments))
    return calls


@on_request
def test_processes_give_each_seed_its_own_result_and_go_on_past_a_refused_trial():
    settings = small("ppo") | {"seeds": 2, "search": {"minibatches": [2, 7]}, "quiet": True}
    del settings["minibatches"]
    apart, in_turn = (sweep("ppo", out=f"jobs-{jobs}", jobs=jobs, **settings) for jobs in (2, 1))
    assert apart.trials == in_turn.trials
    assert sorted("failure" in trial for trial in apart.trials) == [False, True]
    assert hashes("jobs-2") == hashes("jobs-1") and len(set(hashes("jobs-1").values())) == 2


@on_request
def test_a_signal_saves_every_run_and_a_killed_sweep_leaves_no_process():
    words = ["sweep", "ppo", *flags(small("ppo", steps=10**8, log_every=64)), "--out=s", "--seeds=2", "--jobs=2"]
    folders = [Path(f"s/trial-000/seed-{seed}") for seed in (0, 1)]
    with Background(*words) as first:
        first.until(lambda: all(map(rows_of, folders)))
        first.process.send_signal(signal.SIGINT)
        assert first.wait() == 130 and "same command" in first.output
    assert all(any(folder.glob("checkpoints/[0-9]*")) for folder in folders)
    with Background(*words) as second:
        second.until(lambda: len(second.descendants("sweeps.processes")) == 2)
        children = second.descendants()
    wait_until(lambda: not any(map(is_running, children)))


@on_request
def test_compiled_seeds_are_traced_once_and_end_as_they_would_alone(traces, capsys):
    sweep("ppo", out="s", seeds=3, jobs=2, quiet=True, **small("ppo", env=lambda: pure_toys.Cue()))
    assert "the runs take turns" in capsys.readouterr().err
    assert len(traces) == 1 and len(set(hashes("s").values())) == 3
    assert hashes("s")["trial-000/seed-2"] == train_small("ppo", env="pure_toys:Cue", seed=2).params_sha256


def test_a_vectorised_sweep_ends_with_its_table_and_best_config():
    words = ["sweep", "ppo", "--env", "gymnax/CartPole-v1", "--seeds", "2", "--vectorize", "--steps", "2048"]
    for _ in ("trains", "finds its runs finished"):
        ended = troupe(*words)
        assert ended.returncode == 0, ended.stderr
        (folder,) = Path("sweeps").iterdir()
        returns = [f"{summary_of(path.parent)['eval_return']:.4g}" for path in summaries(folder)]
        assert ended.stdout.splitlines()[1].split()[-2:] == returns
        assert (folder / "best.yaml").is_file()


class Fragile(pure_toys.Clock):
    """Its reward is NaN once in a while."""

    def step(self, key, time, action):
        time, step = super().step(key, time, action)
        return time, step._replace(reward=jnp.where(jax.random.uniform(key) < 0.0015, jnp.nan, action))


def weights(folder):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(load_policy(folder).params())])


def test_vectorised_seeds_match_single_ones_and_outlive_one_that_fails(traces, refused):
    settings = small("dqn", env=lambda: Fragile(), steps=400, log_every=100)
    with refused("the reward is NaN"):
        sweep("dqn", out="s", seeds=5, vectorize=True, quiet=True, **settings)
    finished = [path.parent for path in summaries("s")]
    assert len(traces) == 1 and 0 < len(finished) < 5
    seed = int(finished[-1].name.removeprefix("seed-"))
    alone = train_small("dqn", **settings, seed=seed)
    np.testing.assert_allclose(weights(finished[-1]), weights(alone), atol=1e-4)
    for key in ("steps", "episode_return"):
        assert [row.get(key) for row in rows_of(finished[-1])] == [row.get(key) for row in rows_of(alone)]


@on_request
def test_a_signal_saves_every_vectorised_seed_and_the_sweep_goes_on():
    words = ["sweep", "ppo", *flags(small("ppo", env="pure_toys:Cue", steps=10**9, log_every=10**4)), "--vectorize"]
    folders, reached = [Path(f"s/trial-000/seed-{seed}") for seed in (0, 1)], 0
    for _ in range(2):
        with Background(*words, "--out=s", "--seeds=2") as running:
            running.until(lambda before=reached: all(len(rows_of(folder)) > before for folder in folders))
            running.process.send_signal(signal.SIGINT)
            assert running.wait() == 130 and "warning" not in running.output
        assert all(any(folder.glob("checkpoints/[0-9]*")) for folder in folders)
        reached = max(len(rows_of(folder)) for folder in folders)


def test_vectorising_is_refused_on_a_host_environment(refused):
    with refused("--vectorize", "toys:Cue is not written in JAX"):
        sweep("ppo", vectorize=True, **small("ppo"))

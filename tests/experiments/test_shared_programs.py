"""Runs that share a program, in turn or side by side."""

import signal
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pure_toys
import pytest
from kit import Background, assert_trees_close, flags, rows_of, small, summary_of, train_small, troupe

from troupe.experiments import load_policy, sweep
from troupe.experiments.loops.compiled.program import Program
from troupe.replay import footprint
from troupe.runtime.xla.compiling import FOR_COMPILED_RUNS


def finished(folder="s"):
    return [path.parent for path in sorted(Path(folder).glob("*/*/summary.json"))]


@pytest.fixture(autouse=True)
def usual_code_generator(monkeypatch):
    """With the older one, which conftest.py picks for its speed, PPO's running returns differ under `vmap`."""
    monkeypatch.setenv("XLA_FLAGS", "--xla_backend_optimization_level=0")
    monkeypatch.setitem(FOR_COMPILED_RUNS, "xla_cpu_use_fusion_emitters", True)


@pytest.fixture
def programs(monkeypatch):
    """For each that was compiled: how many runs it holds, and how often it was called."""
    made, start, call = {}, Program.start_compiling, Program.__call__

    def started(self):
        start(self)
        made[self] = [self._size, 0]
        return self

    def called(self, *inputs):
        made[self][1] += 1
        return call(self, *inputs)

    monkeypatch.setattr(Program, "start_compiling", started)
    monkeypatch.setattr(Program, "__call__", called)
    return made.values()


def assert_ends_as_alone(folder, agent, **settings):
    alone = train_small(agent, **settings, seed=int(folder.name.partition("-")[2]))
    assert_trees_close(load_policy(folder).params(), load_policy(alone).params(), atol=1e-4)
    for key in ("steps", "episode_return", "eval_return"):
        assert [row.get(key) for row in rows_of(folder)] == [row.get(key) for row in rows_of(alone)]


def test_a_vectorised_sweep_ends_with_its_table_and_best_config():
    words = ["sweep", "ppo", "--env", "gymnax/CartPole-v1", "--seeds", "2", "--vectorize", "--steps", "2048"]
    for _ in ("trains", "finds its runs finished"):
        ended = troupe(*words)
        assert ended.returncode == 0, ended.stderr
        (folder,) = Path("sweeps").iterdir()
        returns = [f"{summary_of(each)['eval_return']:.4g}" for each in finished(folder)]
        assert ended.stdout.splitlines()[1].split()[-2:] == returns
        assert (folder / "best.yaml").is_file()


def test_seeds_and_numbers_are_one_state_with_one_call_a_round(programs):
    settings = small("ppo", env="pure_toys:Cue", steps=160, log_every=16)
    del settings["learning_rate"], settings["discount"]
    search = {"learning_rate": [1e-3, 1e-2], "discount": [0.3, 0.8]}
    result = sweep(
        "ppo", out="s", seeds=2, trials=2, search=search, jobs=4, vectorize=True, quiet=True, rerun=False, **settings
    )
    assert list(programs) == [[4, 10]]
    assert_ends_as_alone(finished()[-1], "ppo", **settings | result.trials[-1]["values"])


def branching(step, config, networks, *, original, scale=1.0):
    return original(step, config, networks) * (scale if scale > 0.01 else 1.0)


@pytest.mark.parametrize(
    ("agent", "loss", "fields", "compiled"),
    [
        ("dqn", "plugins:scaled", ["learning_rate", "l2_penalty", "loss_settings.scale"], 1),
        ("dqn", branching, ["loss_settings.scale"], 2),
        pytest.param("ppo", None, ["entropy_reward", "value_warmup", "policy_rate"], 1, marks=pytest.mark.slow),
    ],
)
def test_runs_in_turn_share_a_program_unless_python_needs_the_number(agent, loss, fields, compiled, programs):
    settings = small(agent, env="pure_toys:Cue", steps=96, loss=loss)
    search = dict.fromkeys(fields, (1e-3, 3e-2))
    settings = {name: value for name, value in settings.items() if name not in search}
    result = sweep(agent, out="s", seeds=2, trials=2, search=search, rerun=False, quiet=True, **settings)
    assert [size for size, _ in programs] == [1] * compiled
    assert_ends_as_alone(finished()[-1], agent, **settings | result.trials[-1]["values"])


@pytest.mark.parametrize("vectorize", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_member_of_a_population_without_copying_ends_as_alone_and_all_share_a_program(vectorize, programs):
    settings = small("dqn", env="pure_toys:Cue", steps=192, log_every=32, eval_every=64, loss="plugins:scaled")
    search = {"learning_rate": "log:1e-3..1e-2", "loss_settings.scale": "1..3"}
    del settings["learning_rate"]
    options = {"population": 3, "replace_share": 0, "rerun": False, "vectorize": vectorize}
    result = sweep("dqn", out="s", search=search, quiet=True, **options, **settings)
    assert [size for size, _ in programs] == [3 if vectorize else 1]
    assert_ends_as_alone(Path("s/member-002"), "dqn", **settings | result.members[2]["values"])


def halves_the_rate(run, row):
    run.change(learning_rate=run.config.learning_rate / 2)


def test_a_callback_compiles_again_only_at_its_first_change(programs):
    result = train_small("ppo", env="pure_toys:Cue", steps=160, log_every=32, callbacks=[halves_the_rate])
    assert [row["learner/learning_rate"] for row in rows_of(result)] == pytest.approx(5e-3 / 2 ** np.arange(5))
    assert len(programs) == 2


class Fragile(pure_toys.Clock):
    """Its reward is NaN once in a while."""

    def step(self, key, time, action):
        time, step = super().step(key, time, action)
        return time, step._replace(reward=jnp.where(jax.random.uniform(key) < 0.0015, jnp.nan, action))


@pytest.mark.slow
def test_a_fault_names_its_member_and_the_others_end_as_they_would_alone(programs, refused, capsys):
    settings = small("dqn", env=lambda: Fragile(), steps=400, log_every=100, eval_every=200, checkpoint_seconds=0.05)
    with refused("the reward is NaN"):
        sweep("dqn", out="s", seeds=5, vectorize=True, quiet=True, **settings)
    assert len(programs) == 1 and 0 < len(finished()) < 5
    failed, warnings = set(Path("s").glob("*/seed-*")) - set(finished()), capsys.readouterr().err
    assert all(f"{each} failed" in warnings for each in failed) and any(min(failed).glob("checkpoints/[0-9]*"))
    assert_ends_as_alone(finished()[-1], "dqn", **settings)


def stops_one_seed(run, row):
    if run.folder.name == "seed-0" and row["steps"] == 128 and not Path("stopped").exists():
        Path("stopped").touch()
        signal.raise_signal(signal.SIGINT)


@pytest.mark.slow
def test_a_signal_saves_every_member_and_they_go_on_from_wherever_each_was(programs):
    settings = small("dqn", env="pure_toys:Cue", log_every=32, n_step=3, prioritized=True, callbacks=[stops_one_seed])
    with pytest.raises(KeyboardInterrupt):
        sweep("dqn", out="s", seeds=3, vectorize=True, quiet=True, **settings)
    assert all(any(each.glob("checkpoints/[0-9]*")) for each in Path("s").glob("*/seed-*")) and not finished()
    Path("s/trial-000/seed-1").rename("elsewhere")  # so that one starts from nothing
    for folder in ("s", "unbroken"):
        sweep("dqn", out=folder, seeds=3, vectorize=True, quiet=True, **settings)
    hashes = [[summary_of(each)["params_sha256"] for each in finished(folder)] for folder in ("s", "unbroken")]
    assert hashes[0] == hashes[1] and len(set(hashes[0])) == 3


def test_a_population_that_cannot_fit_is_refused_with_the_size_that_would(monkeypatch, refused, programs):
    monkeypatch.setattr(footprint, "_memory", lambda: 27_000_000)
    settings = small("dqn", env="pure_toys:Cue", replay_size=100_000)
    with refused("5 runs at once do not fit", "Add --jobs 3"):
        sweep("dqn", out="s", seeds=5, vectorize=True, quiet=True, **settings)
    assert not programs and not list(Path("s").glob("[!.]*"))


@pytest.mark.slow
def test_ctrl_c_saves_every_member_and_the_command_goes_on():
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

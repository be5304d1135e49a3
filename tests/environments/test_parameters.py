"""`--randomize`, and a callback's `set_env_params`."""

import jax
import numpy as np
import pytest
import robots
from kit import flags, rows_of, small, train_small

from troupe.cli.main import main
from troupe.configs import RunConfig
from troupe.environments.pure.batch import PureBatch
from troupe.environments.pure.opening import open_pure
from troupe.experiments import evaluate, resume, sweep, train
from troupe.experiments.loops.compiled.program import Program
from troupe.runtime.references import refer_to

WEIGHED = {"env": "robots:Weighed", "info": ["mass", "level"], "log_every": 32}
WAYS = {"compiled": {}, "threads": {"actors": 2, "replay": "memory"}, "actors": {"actors": 1}}


def last_of(key, folder="run"):
    return [row[f"info_last/{key}"] for row in rows_of(folder) if f"info_last/{key}" in row]


def test_training_is_randomised_and_evaluation_is_not():
    assert (
        main(["train", "ppo", *flags(small("ppo", **WEIGHED)), "--randomize", "robots:up_to_double", "--out=run"]) == 0
    )
    masses = last_of("mass")
    assert len(set(masses)) == len(masses) == 8 and 2.7 < np.mean(masses) < 3.3
    assert evaluate("run").returns == (8,) * 10


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
@pytest.mark.parametrize("per", ["episode", "environment"])
def test_a_draw_lasts_for_an_episode_or_for_good(per, backend, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    batch = PureBatch(open_pure(RunConfig(env="robots:Weighed", randomize="robots:up_to_double", randomize_per=per)), 5)
    state, step, masses = jax.jit(batch.reset)(jax.random.key(0)), jax.jit(batch.step), []
    for time in range(12):
        state, result = step(jax.random.key(time + 1), state, np.zeros(5, np.int32))
        masses.append(result.reward)
    by_episode = np.reshape(masses, (3, 4, 5))
    assert (by_episode == by_episode[:, :1]).all() and ((by_episode >= 2) & (by_episode < 4)).all()
    assert len(np.unique(by_episode)) == (15 if per == "episode" else 5)


@pytest.mark.parametrize("way", ["compiled", "threads", pytest.param("actors", marks=pytest.mark.slow)])
def test_a_callback_changes_parameters_which_the_randomiser_and_a_resume_go_on_from(way, monkeypatch):
    compiled, start = [], Program.start_compiling
    monkeypatch.setattr(Program, "start_compiling", lambda program: compiled.append(1) or start(program))
    settings = WEIGHED | WAYS[way] | {"randomize": "robots:up_to_double", "steps": 3000 if way == "actors" else 256}
    train_small("ppo", **settings, callbacks=["robots:heavier"], out="run")
    assert last_of("mass")[0] < 4 and 20 < last_of("mass")[-1] < 40 and last_of("level")[-1] == 3
    assert len(compiled) == (way == "compiled")
    rows = len(last_of("mass"))
    resume("run", steps=2 * settings["steps"], callbacks=[], actors=0, quiet=True)
    assert min(last_of("mass")[rows + 1 :]) > 20


def test_a_resumed_curriculum_ends_as_an_unbroken_one():
    settings = WEIGHED | {"randomize": "robots:up_to_double", "callbacks": ["robots:heavier"]}
    train_small("dqn", **settings, steps=72, exploration_fraction=1e-6, out="run")
    whole = train_small("dqn", **settings, steps=256, exploration_fraction=1e-6)
    assert resume("run", steps=256, quiet=True).params_sha256 == whole.params_sha256


def test_each_member_of_a_population_has_parameters_of_its_own():
    def by_seed(run, row):
        run.set_env_params(level=1 + int(run.folder.name[-1]))

    sweep("ppo", **small("ppo", **WEIGHED, callbacks=[by_seed]), seeds=2, vectorize=True, out="sweep", quiet=True)
    assert [last_of("level", f"sweep/trial-000/seed-{seed}")[-1] for seed in (0, 1)] == [1, 2]


@pytest.mark.slow
def test_a_policy_from_randomised_masses_does_better_on_masses_that_neither_saw():
    settings = {"env_args": {"max_episode_steps": 40}, "steps": 100_000, "num_envs": 32, "sequence_length": 40}
    settings |= {"discount": 0.97, "initial_scale": 0.5, "minibatches": 4, "eval_episodes": 0, "quiet": True}

    def scores(randomize, seed):
        run = train("ppo", robots.Dock, randomize=randomize, seed=seed, **settings)
        return [evaluate(run, env_args={"mass": mass}, episodes=1).mean_return for mass in (1.75, 2.25)]

    plain, randomised = (np.array([scores(each, seed) for seed in range(3)]) for each in (None, robots.light_or_heavy))
    print(plain.round(1), randomised.round(1))
    assert (randomised.min(axis=0) > plain.max(axis=0)).all()


def test_gymnaxs_parameters_are_drawn():
    def no_gravity(key, params):
        return {"g": 0 * params["g"]}

    def speed_after_a_step(**settings):
        env = open_pure(RunConfig(env="gymnax/Pendulum-v1", **settings))
        state, before, _ = env.reset(jax.random.key(0))
        return env.step(jax.random.key(1), state, np.zeros(1, np.float32))[1].observation[2] - before[2]

    assert speed_after_a_step(randomize=refer_to(no_gravity)) == 0 != speed_after_a_step()


@pytest.mark.slow
def test_playgrounds_own_randomisers_reach_the_physics(monkeypatch):
    def heavy(model, keys):
        masses = jax.vmap(lambda key: model.body_mass * jax.random.uniform(key, minval=9, maxval=11))(keys)
        axes = jax.tree.map(lambda _: None, model).tree_replace({"body_mass": 0})
        return model.tree_replace({"body_mass": masses}), axes

    def speed_after_a_push(**settings):
        env = open_pure(RunConfig(env="playground/CartpoleBalance", **settings))
        state, before, _ = jax.jit(env.reset)(jax.random.key(0))
        return jax.jit(env.step)(jax.random.key(1), state, np.ones(1, np.float32))[1].observation[3] - before[3]

    monkeypatch.setattr("mujoco_playground._src.registry.get_domain_randomizer", lambda _: heavy)
    assert 8 < speed_after_a_push() / speed_after_a_push(randomize="task") < 12


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"randomize": lambda key, params: {"mass": np.ones(3)}}, "'mass' the shape (3,), and it must keep ()"),
        ({"randomize": lambda key, params: {"mas": 1.0}}, "no parameter 'mas'. Did you mean mass?"),
        ({"randomize": lambda key, params: {"level": 0.5}}, "fractions"),
        ({"randomize": lambda key, params: params["mass"]}, "must return a dict"),
        ({"randomize": lambda key, params: {"mass": np.random.default_rng().random()}}, "must draw with jax.random"),
        ({"randomize": lambda key, params: {"mass": params["mas"]}}, "no parameter 'mas'. Did you mean mass?"),
        ({"randomize": "task"}, "comes with no randomiser"),
        ({"randomize": "robots:up_to_double", "env": "pure_toys:Cue"}, "has none"),
        ({"randomize": "robots:up_to_double", "env": "toys:Cue"}, "needs an environment in JAX"),
        ({"callbacks": [lambda run, _: run.set_env_params(mass=[1, 2])]}, "must keep ()"),
        ({"callbacks": [lambda run, _: run.set_env_params(mass=np.nan)]}, "no number"),
        ({"callbacks": [lambda run, _: run.set_env_params(mass=1)], "env": "toys:Cue"}, "use call_environments"),
    ],
)
def test_what_could_not_be_a_parameter_is_named(settings, words, refused):
    with refused(words):
        train_small("ppo", **{"env": "robots:Weighed"} | settings)

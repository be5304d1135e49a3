"""Every id of the suites in JAX gives in Troupe what it gives in its library's own loop, or is refused by name.

The usual tests play cheap ids of every suite. All of them are played by `scripts/test --all`.
"""

import functools
import itertools
import re

import jax
import numpy as np
import pytest
import suite_loops
from jax.flatten_util import ravel_pytree
from kit import ROOT, some_of
from suite_loops import Seen

from troupe.configs import RunConfig
from troupe.environments.pure.opening import open_pure
from troupe.environments.specs.game import AGENTS, REWARDS, STATUS, WORLD_STATE, Status
from troupe.environments.specs.spaces import map_spaces
from troupe.runtime.references import refer_to

LOOPS = {
    "jaxmarl": suite_loops.JaxMARL,
    "gymnax": suite_loops.Gymnax,
    "jumanji": suite_loops.Jumanji,
    "pgx": suite_loops.Pgx,
    "brax": suite_loops.Brax,
    "playground": suite_loops.Playground,
}
USUAL = {
    *("jaxmarl/MPE_simple_v3", "jaxmarl/switch_riddle", "jaxmarl/hanabi"),
    *("gymnax/CartPole-v1", "jumanji/Snake-v1", "jumanji/LevelBasedForaging-v0", "pgx/2048", "pgx/kuhn_poker"),
    "brax/fast",
}
SHORT_LIMIT = 10
LONGEST_EPISODE = 5000  # some tasks have no time limit


@functools.cache
def registered():
    """Each id, and whether making it would download something."""
    import brax.envs
    import gymnax
    import jaxmarl
    import jumanji
    import mujoco_playground as playground
    import pgx

    tasks = {
        "jaxmarl": jaxmarl.registered_envs,
        "gymnax": gymnax.registered_envs,
        "jumanji": sorted(jumanji.registered_environments()),
        "pgx": pgx.available_envs(),
        "brax": brax.envs._envs,
        "playground": playground.registry.ALL_ENVS,
    }
    downloads = {"gymnax/MNISTBandit-bsuite", "jumanji/Sokoban-v0"}
    downloads |= {f"playground/{task}" for task in (*playground.locomotion.ALL_ENVS, *playground.manipulation.ALL_ENVS)}
    return {f"{suite}/{task}": f"{suite}/{task}" in downloads for suite in tasks for task in tasks[suite]}


def listed_as_refused():
    section = (ROOT / "docs/reference/jax-environments.md").read_text().split("### Refused ids")[1].split("\n#")[0]
    return re.findall(r"`(\w+/[^`]+)`", "".join(row.split("|")[1] for row in re.findall(r"(?m)^\|.*", section)))


REFUSED = listed_as_refused()
PLAYED = [name for name, downloads in registered().items() if not downloads and name not in REFUSED]


@functools.lru_cache(maxsize=4)  # Tasks with the same body are listed together.
def compiled_simulator(function, settings, unravel, size):
    """Compiles a call of a simulator from one vector to another. It remembers its last result."""
    unravel_result = None

    def on_vectors(vector):
        nonlocal unravel_result
        result, unravel_result = ravel_pytree(function(*unravel(vector), *settings))
        return result

    compiled = jax.jit(on_vectors).lower(jax.ShapeDtypeStruct((size,), np.float32)).compile()
    run = functools.lru_cache(maxsize=1)(lambda data: np.asarray(compiled(np.frombuffer(data, np.float32))))
    return lambda vector: unravel_result(
        jax.pure_callback(lambda vector: run(np.asarray(vector).tobytes()), compiled.out_info, vector)
    )


def simulate(function, arrays, *settings):
    vector, unravel = ravel_pytree(arrays)
    return compiled_simulator(function, settings, unravel, len(vector))(vector)


def brax_frames(system, state, action, pipeline, count):
    return jax.lax.scan(lambda state, _: (pipeline.step(system, state, action), None), state, length=count)[0]


@pytest.fixture(autouse=True)
def one_compiled_simulator(monkeypatch):
    """Both sides call one compiled copy of the physics, each with its own model, state, action and number of substeps.

    Two copies would take twice as long to compile and run. They would also round differently, and a solver of few
    iterations makes that visible within one step.
    """
    from brax.envs import PipelineEnv
    from mujoco import mjx
    from mujoco_playground._src import mjx_env

    def system(env):
        return env.sys.replace(mj_model=None)  # Only rendering reads that, and it differs from one copy to the next.

    def pipeline_init(env, *start):
        return simulate(env._pipeline.init, (system(env), *start))

    def pipeline_step(env, state, action):
        return simulate(brax_frames, (system(env), state, action), env._pipeline, env._n_frames)

    step, forward = mjx_env.step, mjx.forward
    monkeypatch.setattr(mjx_env, "step", lambda model, data, action, n=1: simulate(step, (model, data, action), n))
    monkeypatch.setattr(mjx, "forward", lambda model, data: simulate(forward, (model, data)))
    monkeypatch.setattr(PipelineEnv, "pipeline_init", pipeline_init)
    monkeypatch.setattr(PipelineEnv, "pipeline_step", pipeline_step)


class Ours:
    """Troupe's environment, as its loops step it."""

    def __init__(self, name, **arguments):
        self.env = open_pure(RunConfig(env=name, env_args=arguments, central_value=name.startswith("jaxmarl/")))
        self._reset, self._step = jax.jit(self.env.reset), jax.jit(self.env.step_raw)
        self._structure = jax.tree.structure(self.env.layout.example)

    def reset(self, seed):
        state, observation, fault = self._reset(jax.random.key(seed))
        assert not fault, self.env.faults.explain(fault)
        return state, self._seen(jax.device_get(observation))._replace(reward=None)

    def step(self, key, state, action):
        map_spaces(assert_inside, self.env.spec.action, action)
        state, step, fault = self._step(key, state, action)
        assert not fault, self.env.faults.explain(fault)
        observation, reward, terminated, truncated = jax.device_get(step[:4])
        seen = self._seen(observation, reward)
        return state, seen._replace(last=bool(terminated | truncated), terminated=bool(terminated))

    def own_state(self, state):
        return jax.tree.unflatten(self._structure, state[: self._structure.num_leaves])

    def _seen(self, observation, reward=None):
        if not (game := self.env.spec.game):
            return Seen(observation, reward)
        movers = [agent for agent, each in zip(game.agents, observation[STATUS], strict=True) if each == Status.ACTS]
        rewards = dict(zip(game.agents, observation[REWARDS], strict=True))
        return Seen(observation[AGENTS], rewards, movers=movers, world_state=observation.get(WORLD_STATE))


def assert_inside(space, action):
    assert np.shape(action) == space.shape and np.all((space.low <= action) & (action <= space.high))


def assert_same(ours, theirs, where):
    if isinstance(theirs, dict):
        assert isinstance(ours, dict) and ours.keys() == theirs.keys(), where
        for key in theirs:
            assert_same(ours[key], theirs[key], f"{where}/{key}")
    elif not np.array_equal(ours, theirs):
        assert np.shape(ours) == np.shape(theirs), where
        np.testing.assert_allclose(np.float64(ours), np.float64(theirs), rtol=1e-4, atol=1e-4, err_msg=where)


def assert_agree(ours, theirs, where):
    assert (ours.last, ours.terminated) == (theirs.last, theirs.terminated), f"{where}: (last, terminated)"
    assert theirs.last or ours.movers == theirs.movers, f"{where}: who acts"
    # Pgx shows only the player that is to move.
    shown = {agent: ours.observation[agent] for agent in theirs.observation} if theirs.movers else ours.observation
    assert_same(shown, theirs.observation, f"{where}: observation")
    assert_same(ours.reward, theirs.reward, f"{where}: reward")
    assert_same(ours.world_state, theirs.world_state, f"{where}: world state")


def play_both(ours, theirs, episodes=3, enough_steps=200):
    """Plays whole episodes with the same random, legal actions. Returns each one's length and last step."""
    random, endings = np.random.default_rng(0), []
    keys = (jax.random.key(number) for number in itertools.count(1000))
    for seed in range(episodes):
        (our_state, our_seen), (state, seen), steps = ours.reset(seed), theirs.reset(seed), []
        assert_agree(our_seen, seen, f"episode {seed}, reset")
        while not seen.last and len(steps) < LONGEST_EPISODE:
            key, (action, our_action) = next(keys), theirs.choose(state, seen, random)
            steps.append((key, action))
            state = theirs.in_step_with(state, ours.own_state(our_state))
            our_state, our_seen = ours.step(theirs.inner_key(key), our_state, our_action)
            state, seen = theirs.step(key, state, action)
            if seen.terminated is None:
                seen = seen._replace(terminated=theirs.ends_without_limit(seed, steps))
            assert_agree(our_seen, seen, f"episode {seed}, step {len(steps)}")
        endings.append((len(steps), seen))
        if sum(length for length, _ in endings) >= enough_steps:
            break
    return endings


@pytest.mark.parametrize("name", some_of(PLAYED, USUAL.__contains__))
def test_an_id_plays_as_in_its_library(name):
    suite, _, task = name.partition("/")
    ours = Ours(name)  # first, since it mends the calls that Brax's swimmer and Playground's reachers fail at
    play_both(ours, LOOPS[suite](task))


def is_cheap(name):
    """Rigid bodies are slow to compile, and a suite's tasks share the code that limits them, so one stands for all."""
    suite, _, task = name.partition("/")
    has_bodies = suite in ("brax", "playground") or re.search(r"_\d[x|]\d", task)
    return not has_bodies or name in ("brax/fast", "playground/PendulumSwingup", "jaxmarl/hopper_3x1")


@pytest.mark.parametrize(
    "name",
    some_of(
        [name for name in PLAYED if is_cheap(name) and not name.startswith("pgx/")],
        ("jaxmarl/overcooked", "gymnax/BernoulliBandit-misc", "playground/PendulumSwingup").__contains__,
    ),
)
def test_max_episode_steps_acts_as_the_librarys_own_limit(name):
    suite, _, task = name.partition("/")
    if not LOOPS[suite](task).has_limit:
        pytest.skip("the library has no time limit for it")
    play_both(Ours(name, max_episode_steps=SHORT_LIMIT), LOOPS[suite](task, SHORT_LIMIT))


@pytest.mark.parametrize(
    ("name", "limit"),
    some_of(
        [("jaxmarl/coin_game", 120), ("jaxmarl/halfcheetah_6x1", 1005), ("jaxmarl/MPE_simple_v3", 30)],
        lambda name, _: name == "jaxmarl/coin_game",
    ),
)
def test_a_time_limit_can_be_raised(name, limit):
    theirs = suite_loops.JaxMARL(name.removeprefix("jaxmarl/"), limit)
    [(length, seen)] = play_both(Ours(name, max_episode_steps=limit), theirs, episodes=1)
    assert (length, seen.terminated) == (limit, False)


@pytest.mark.parametrize(
    ("task", "arguments"),
    some_of(
        [
            ("jaxnav", {"act_type": "Discrete"}),
            ("jaxnav", {"evaporating": True}),
            ("hanabi", {"num_agents": 3, "shuffle_player_order": True}),
            ("MPE_simple_spread_v3", {"action_type": "Continuous"}),
        ],
        lambda *_: False,
    ),
    ids=str,
)
def test_a_variant_of_a_jaxmarl_task_plays_as_in_its_library(task, arguments):
    play_both(Ours(f"jaxmarl/{task}", **arguments), suite_loops.JaxMARL(task, **arguments))


@pytest.mark.slow
def test_playground_repeats_actions_as_its_config_says():
    from mujoco_playground import registry

    config = {"action_repeat": 4, "episode_length": 12}
    ours = Ours(refer_to(lambda: registry.load("PendulumSwingup", None, config | {"impl": "jax"})))
    [(length, seen)] = play_both(ours, suite_loops.Playground("PendulumSwingup", **config), episodes=1)
    assert (length, seen.terminated) == (3, False)


@pytest.mark.parametrize("name", REFUSED)
def test_an_id_that_the_manual_lists_as_refused_is_refused_by_name(name, refused):
    assert name in registered()
    with refused(name):
        open_pure(RunConfig(env=name))


def test_the_usual_ids_are_played():
    assert set(PLAYED) >= USUAL

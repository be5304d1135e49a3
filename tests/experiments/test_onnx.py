"""ONNX files give what the policy gives, where JAX cannot be imported."""

import json
import re
import subprocess
import sys
from pathlib import Path

import gymnasium
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
import toys
from kit import MODEL_FREE, ROOT, plan_of, some_of

from troupe.agents import build
from troupe.agents.building.policies import deploy
from troupe.cli.main import main
from troupe.environments.specs.conversion import to_gymnasium
from troupe.environments.specs.spaces import Space, by_path, flatten
from troupe.experiments import export_policy, load_policy, save_run
from troupe.experiments.results.onnx_format import rules
from troupe.experiments.results.onnx_format.model import onnxruntime, to_onnx

STORED = ROOT / "tests" / "data" / "format-1"
STEPS, ENVIRONMENTS = 3, 5
WITHOUT_JAX = """
import sys
sys.modules.update(dict.fromkeys(["jax", "jaxlib", "troupe", "onnx"]))  # importing these now fails
import numpy as np, onnxruntime
session, given, found = onnxruntime.InferenceSession("policy.onnx"), np.load("observations.npz"), {}
names = [each.name for each in session.get_outputs()]
for rows in (1, 5):
    state = {each.name: np.zeros((rows, each.shape[1]), "f") for each in session.get_inputs() if each.name == "state"}
    for step in range(3):
        outputs = dict(zip(names, session.run(None, {name: given[name][:rows, step] for name in given} | state)))
        state = {"state": outputs.pop("next_state")} if state else {}
        found |= {f"{rows} {step} {name}": values for name, values in outputs.items()}
np.savez("actions.npz", **found)
"""


def spaces(observation, action):
    return {"env": "toys:Spaces", "env_args": {"observation": observation, "action": action}}


CASES = {
    "dqn": spaces("masked", "discrete") | {"q_loss": "categorical", "dueling": True},
    "r2d2": spaces("masked", "discrete") | {"core": "lstm"},
    "ddpg": spaces("frames", "box"),
    "td3": spaces("all", "scalar") | {"activation": "silu"},
    "sac": spaces("all", "bounded") | {"normalization": "layer", "activation": "elu"},
    "d4pg": {"normalization": "batch"},
    "ppo": spaces("all", "all") | {"core": "lstm", "core_size": 4, "normalize_observations": True},
    "impala": {"env": "toys:PixelCue", "image_torso": "resnet", "core": "gru", "core_size": 4},
    "vmpo": spaces("masked", "discrete") | {"core": "gru", "core_size": 4},
    "pqn": spaces("masked", "discrete"),
    "bc": spaces("all", "all"),
    "crr": spaces("all", "box"),
    "iql": spaces("masked", "discrete"),
    "mpo": spaces("masked", "discrete"),
    "cql": spaces("masked", "discrete"),
    "td3bc": spaces("all", "box"),
    "crossq": {},
    "xqc": {},
    "simba": spaces("all", "box") | {"core": "transformer", "core_size": 4},
}


def untrained(agent):
    """Random parameters, whose actions vary with the observation. Variances and counts among them must be positive."""
    plan, random = plan_of(agent, **CASES[agent]), np.random.default_rng(0)
    vectors = {}
    for name, layout in plan.layouts.items():
        places = plan.unflatten({key: np.arange(each.size, dtype="f") for key, each in plan.layouts.items()})
        vectors[name] = vector = np.zeros(layout.size, np.float32)
        for path, place in jax.tree.leaves_with_path(places[name]):
            values = random.normal(size=place.shape) * (2 / np.prod(place.shape[:-1])) ** 0.5
            values = values / 10 if place.ndim < 2 else values
            vector[np.asarray(place, int)] = (
                1 + abs(values) if re.search("var|weight$", jax.tree_util.keystr(path)) else values
            )
    return deploy(plan.agent, plan.spec, vectors)


def assert_the_file_acts_as(policy):
    spec, space = policy.spec, to_gymnasium(policy.spec.observation)
    space.seed(0)
    seen = [[space.sample() for _ in range(STEPS)] for _ in range(ENVIRONMENTS)]
    arrays = {
        name: np.array([[flatten(spec.observation, each)[index] for each in row] for row in seen], part.dtype)
        for index, (name, part) in enumerate(by_path(spec.observation, "observation").items())
    }
    np.savez("observations.npz", **arrays)
    subprocess.run([sys.executable, "-c", WITHOUT_JAX], check=True, timeout=300)
    found = np.load("actions.npz")
    for row, episode in enumerate(seen):
        policy.reset()
        for step, observation in enumerate(episode):
            actions = flatten(spec.action, policy(observation))
            for (name, part), action in zip(by_path(spec.action, "action").items(), actions, strict=True):
                for rows in (1, ENVIRONMENTS) if row == 0 else (ENVIRONMENTS,):
                    got = found[f"{rows} {step} {name}"]
                    assert got.dtype == part.dtype
                    assert to_gymnasium(part).contains(got[row, ...])
                    np.testing.assert_allclose(got[row], action, atol=1e-3 if part.dtype == np.float16 else 1e-4)
    return found


def untrained_run(agent, env, **settings):
    parts = build(agent, env, hidden_sizes=[8], **settings)
    return save_run(parts, parts.learner(parts.table()), "run")


# These have every kind of space, torso, core and normalisation between them.
QUICK = ("dqn", "ddpg", "sac", "d4pg", "ppo", "impala", "simba")


@pytest.mark.parametrize("agent", some_of(MODEL_FREE, lambda agent: agent in QUICK))
def test_onnxruntime_gives_each_agents_actions_for_any_batch(agent):
    policy = untrained(agent)
    export_policy(policy, "policy.onnx")
    onnx.checker.check_model("policy.onnx", full_check=True)
    found = assert_the_file_acts_as(policy)
    actions = {found[name][row].tobytes() for name in found if name[0] == "5" for row in range(ENVIRONMENTS)}
    assert len(actions) > len(found) // (2 * STEPS), "the policy always acts the same, which shows little"


def test_a_mask_from_info_is_an_input_and_is_obeyed():
    taxi = next(name for name in gymnasium.registry if name.startswith("Taxi-"))
    session = onnxruntime.InferenceSession(export_policy(untrained_run("ppo", taxi), "p.onnx"))
    kinds = {each.name: np.dtype(each.type[len("tensor(") : -1]) for each in session.get_inputs()}
    given = {"observation/observation": np.full(6, 499), "observation/action_mask": np.eye(6)}
    assert session.run(None, {name: given[name].astype(kinds[name]) for name in kinds})[0].tolist() == [*range(6)]


def test_the_command_writes_onnx_with_its_version_and_leaves_jax_as_it_was():
    before = [dict(vars(module)) for module in (jnp, jax.lax, jax.nn)], dict(jax.config.values)
    assert main(["export", str(STORED / "r2d2"), "--out", "policy.onnx"]) == 0
    assert ([vars(module) for module in (jnp, jax.lax, jax.nn)], jax.config.values) == before
    assert_the_file_acts_as(policy := load_policy(STORED / "r2d2"))
    notes = {each.key: each.value for each in onnx.load("policy.onnx").metadata_props}
    assert (notes["format_version"], json.loads(notes["spec"])) == ("1", policy.spec.to_json())


@pytest.mark.filterwarnings("error::UserWarning")
def test_cartpole_is_exported_without_a_warning():
    run = untrained_run("ppo", "CartPole-v1")
    assert export_policy(run, "policy.onnx").is_file() and export_policy(run, "policy.jax").is_file()


def test_a_policy_from_ones_own_loop_is_exported():
    parts = build("ppo", toys.Cue(continuous=True), hidden_sizes=[8], core="lstm", core_size=4)
    export_policy(policy := parts.policy(parts.learner(parts.table())), "policy.onnx")
    assert_the_file_acts_as(policy)


def test_a_policy_with_bfloat16_products_is_exported_in_float32():
    policy = load_policy(untrained_run("ppo", "toys:Cue", products="bfloat16"))
    export_policy(policy, "policy.onnx")
    assert_the_file_acts_as(policy)


def test_without_the_extra_it_is_named_and_nothing_is_written(monkeypatch, refused):
    for name in [name for name in sys.modules if ".onnx_format." in name]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "onnx", None)
    with refused("'onnx' extra"):
        export_policy(STORED / "td3", "policy.ONNX")
    with refused("as .pt", ".jax or .onnx"):
        export_policy(STORED / "td3", "policy.pt")
    assert not list(Path().iterdir())


def places(x):
    return (x[:, 0] * 9).astype(int)  # some are negative, and some out of range


@jax.jit
@jax.checkpoint
def scans(x):
    """JAX has kept a trace of this by the time that it is converted."""
    doubled = jax.lax.fori_loop(0, 2, lambda _, x: 2 * x, x)
    return jax.lax.scan(lambda total, row: (total + row, total), doubled[0], doubled)[1]


LAYERS = {
    "convolution": lambda x: hk.Conv2D(4, (3, 2), (2, 1), feature_group_count=2)(x.reshape(1, 3, 4, 2)),
    "dilated": lambda x: hk.Conv1D(2, 2, rate=2, data_format="NCW")(x),
    "pooling": lambda x: hk.avg_pool(hk.max_pool(x, (2, 1), (1, 1), "SAME"), (3, 2), (2, 2), "SAME"),
    "attention": lambda x: hk.MultiHeadAttention(2, 3, w_init=hk.initializers.VarianceScaling())(x, x, x),
    "embedding": lambda x: hk.Embed(19, 3)(places(x) + 9),
    "indexing": lambda x: jnp.take(x, places(x), axis=0, fill_value=7) + x[places(x)] + x[places(x)[0], ::-1],
    "picking": lambda x: jnp.take_along_axis(x, x.argmin(axis=1)[:, None], axis=1) + x[1:6:2, 2:].sum(),
    "slices": lambda x: jax.lax.dynamic_slice(x, (5, 1), (2, 3)) + jnp.stack(jnp.unstack(jnp.split(x, 3)[1]))[:, 1:],
    "segments": lambda x: jax.ops.segment_sum(x, places(x), 4),
    "recurrent": lambda x: hk.dynamic_unroll(hk.GRU(3), x, jnp.zeros(3), reverse=True)[0],
    "scans": lambda x: scans(x),
    "activations": lambda x: jax.nn.softplus(x) + jax.nn.gelu(x, False) + jax.nn.silu(x) + jax.nn.log_softmax(x),
    "arithmetic": lambda x: jnp.round(3 * x) + x % 0.3 + x**3 + x.cumsum(1) + places(x)[:, None] // 2 + jnp.sin(x),
    "logic": lambda x: jax.lax.cond((x[0] > 0).any() & (x[1] != 0).all(), jnp.abs, jnp.square, jnp.tile(x, (1, 2))),
}


def convert(layer):
    network, space = hk.without_apply_rng(hk.transform(layer)), Space.of("Box", (6, 4), np.float32, -1, 1)
    params = network.init(jax.random.key(0), np.zeros(space.shape, "f"))
    shape = jax.eval_shape(network.apply, params, np.zeros(space.shape, "f")).shape
    model = to_onnx(lambda x: [network.apply(params, x)], {"x": space}, {"y": Space.of("Box", shape, np.float32)}, {})
    return onnxruntime.InferenceSession(model), jax.jit(lambda x: network.apply(params, x))


@pytest.mark.parametrize("name", LAYERS)
def test_the_layers_of_users_networks_are_translated(name):
    session, function = convert(LAYERS[name])
    batch = np.random.default_rng(1).uniform(-1, 1, (3, 6, 4)).astype(np.float32)
    np.testing.assert_allclose(session.run(None, {"x": batch})[0], [function(x) for x in batch], atol=1e-5)


def test_a_parameter_that_jax_no_longer_gives_is_refused_by_name(monkeypatch, refused):
    monkeypatch.setitem(rules.RULES, "sin", lambda graph, _, x, *, removed: graph.op("Sin", x))
    with refused("`sin`", f"JAX {jax.__version__}", ".jax instead"):
        convert(lambda x: jnp.sin(x))


def test_what_cannot_be_translated_or_comes_out_differently_is_refused(monkeypatch, refused):
    with refused("`sort`", ".jax instead"):
        convert(lambda x: jnp.sort(x))
    monkeypatch.setitem(rules.RULES, "sin", rules.RULES["cos"])
    with refused("would give another y"):
        convert(lambda x: jnp.sin(x))

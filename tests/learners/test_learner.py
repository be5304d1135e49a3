"""The shared step, on linear regression, where every update can be worked out by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from kit import RAW, assert_trees_close, plan_of

from troupe.agents import Parts
from troupe.configs import AgentConfig
from troupe.environments import EnvironmentSpec, Space
from troupe.learners import (
    Group,
    Loss,
    Objective,
    Prepared,
    Ratio,
    Schedule,
    key_per_device,
    update_part,
    value_and_grad,
)
from troupe.learners.compiled_step import CompiledStep
from troupe.learners.feed import Feed
from troupe.learners.layout import Layout, flatten_leaves
from troupe.learners.learner import Learner, LearnerSettings
from troupe.learners.metrics import MetricTotals
from troupe.learners.objectives import average_over_devices
from troupe.learners.recipe import Recipe
from troupe.networks import Network, torso
from troupe.replay import Queue, TableSpec, Transition, Transitions
from troupe.replay.items import select
from troupe.replay.memory import MemoryQueue
from troupe.replay.packing import Packer
from troupe.runtime.clocks import Stopwatch
from troupe.runtime.xla.compiling import compile_for_cpu

random = np.random.default_rng(0)
X, Y, START = (
    random.normal(size=(8, 2)).astype(np.float32),
    random.normal(size=8).astype(np.float32),
    np.array([1.0, -2.0]),
)
ITEMS = Transition(X, Y, Y, Y, X, (), np.arange(8, dtype=np.int32))
SPEC = EnvironmentSpec(Space.of("Box", (2,), np.float32), None)


def regression(step, config, networks):
    batch = step.batch
    error = batch.observation @ step.params["w"] - batch.reward
    share = Ratio((batch.version == 0).sum(), (batch.version < 5).sum())
    return Loss((step.weights * error**2).mean() / 2, {"share": share}, priorities=error)


def gradient(w, weights=1.0):
    return X.T @ (weights * (X @ w - Y)) / 8


def learner_of(
    loss=regression,
    every=1,
    schedule=None,
    devices=1,
    weighted=False,
    groups=None,
    networks=None,
    limits=None,
    **settings,
):
    config = AgentConfig(**{"optimizer": "sgd", "momentum": 0.0, "learning_rate": 0.1} | settings)
    groups = {"w": Group(lambda _: jnp.array(START), target=True)} | (groups or {})
    recipe = Recipe(
        config=config,
        networks=networks,
        groups=groups,
        objectives={"fit": Objective(loss, ["w"], every, limits or {})},
        schedule=schedule or Schedule(8),
    )
    blank = jax.tree.map(np.asarray, select(ITEMS, 0))
    step = CompiledStep(recipe, blank, devices, weighted)
    step.trace()
    table = MemoryQueue(TableSpec(Transitions(), Queue()), Packer(blank, SPEC))
    return Learner(
        step, Feed(table, 1, 8, {}, None), LearnerSettings([0], 3, False, ["w"], "params", publishes=False), Stopwatch()
    )


def first_call(step, weights=None):
    start = step.devices.replicate(step.initial_state([0]))
    return step.compile()(start, step.batches(select(ITEMS, None), weights, 0.0, [0]))


def w_after(learner, steps=1, items=ITEMS, thirds_done=0, kind="params"):
    if thirds_done:
        learner.load_state(learner.state() | {"scheduled_steps": thirds_done})
    for _ in range(steps):
        learner.feed.table.insert_trusted(items, 0)
        learner.update(env_steps=0)
    return learner.params(kind)["w"]


@pytest.mark.parametrize(("devices", "accumulate"), [(1, 1), (2, 1), (1, 4), (2, 2)])
def test_devices_and_accumulation_give_the_update_of_one_whole_batch(devices, accumulate):
    learner = learner_of(devices=devices, accumulate=accumulate, schedule=Schedule(8 // accumulate), weighted=True)
    weights = np.linspace(0.1, 1, 8, dtype=np.float32)
    state, metrics, priorities = first_call(learner.compiled, weights[None])
    assert_trees_close(np.ravel(priorities), np.abs(X @ START - Y))
    step = 0.1 * gradient(START, weights)
    assert_trees_close(np.asarray(state.params["w"].weights)[0], START - step)
    expected = {
        "loss": (weights * (X @ START - Y) ** 2).mean() / 2,
        "gradient_norm": np.linalg.norm(step) / 0.1,
        "update_norm": np.linalg.norm(step),
        "parameter_norm": np.linalg.norm(START - step),
        "share": 1 / 5,
        "learning_rate": 0.1,
    }
    (totals := MetricTotals()).add(metrics)
    assert totals.take() == pytest.approx(expected, rel=1e-5)


def test_a_real_agent_makes_the_same_update_on_one_device_and_on_two():
    results = []
    for devices in (1, 2):
        parts, draw = Parts(plan_of("dqn", devices=devices, optimizer="sgd")), np.random.default_rng(0)
        learner = parts.learner(table := parts.table())
        start = learner.vectors(["q"])
        table.insert_trusted(
            jax.tree.map(
                lambda leaf, draw=draw: draw.uniform(0, 2, (128, *leaf.shape)).astype(leaf.dtype), table.packer.blank
            ),
            0,
        )
        learner.update()
        results.append(learner.vectors(["q"]))
    assert_trees_close(*results)
    assert np.abs(results[1]["q"] - start["q"]).max() > 0.01


G = gradient(START)


@pytest.mark.parametrize(
    ("settings", "step"),
    [
        ({"momentum": 0.5}, 1.5 * G),
        ({"optimizer": "adam"}, np.sign(G)),
        ({"optimizer": "adamw", "weight_decay": 0.3}, np.sign(G) + 0.3 * START),
        ({"optimizer": "rmsprop"}, 10 * np.sign(G)),
        ({"optimizer": "optax:lion"}, np.sign(G) + 1e-3 * START),
        ({"l1_penalty": 0.2, "l2_penalty": 0.3}, G + 0.2 * np.sign(START) + 0.3 * START),
        ({"max_gradient_norm": 0.1}, 0.1 * G / np.linalg.norm(G)),
        ({"learning_rate_schedule": "linear", "warmup_updates": 4}, G * (2 / 3) / 4),
        ({"learning_rate_schedule": "cosine"}, G * 0.75),
        ({"skip_gradient_norm": 0.1}, 0 * G),
        ({"groups": {"w": Group(lambda _: jnp.array(START), project=lambda w: jnp.maximum(w, 0))}}, [G[0], -20]),
    ],
)
def test_the_first_step_of_each_optimiser_setting(settings, step):
    assert_trees_close(w_after(learner_of(**settings), thirds_done=1), START - 0.1 * np.array(step), atol=1e-5)


def test_the_clipped_share_is_logged():
    learner = learner_of(max_gradient_norm=float(0.999 * np.linalg.norm(G)))
    w_after(learner, 4)
    assert learner.take_metrics()["clipped_share"] == 0.25


def test_targets_move_after_their_period_and_not_at_the_start():
    learner = learner_of(schedule=Schedule(8, target_period=3, target_rate=0.25))
    assert_trees_close(w_after(learner, 2, kind="targets"), START)
    assert_trees_close(w_after(learner, 1, kind="targets"), 0.75 * START + 0.25 * w_after(learner, 0))


def test_the_average_starts_as_a_mean_and_then_decays():
    learner = learner_of(average_decay=0.6)
    one, two, three = (w_after(learner) for _ in range(3))
    assert_trees_close(w_after(learner, 0, kind="averages"), 0.6 * (one + two) / 2 + 0.4 * three)


def test_a_delayed_objective_skips_its_optimiser_too():
    assert_trees_close(w_after(learner_of(every=2, optimizer="adam"), 5), w_after(learner_of(optimizer="adam"), 2))


@pytest.mark.parametrize(("devices", "accumulate"), [(1, 1), (2, 2)])
def test_a_nan_batch_changes_nothing_and_a_streak_of_them_stops_the_run(devices, accumulate, refused):
    def count(step, config, networks):
        return Prepared(step.batch, {"seen": step.params["seen"] + 1})

    schedule, groups = (
        Schedule(8 // accumulate, prepare=count, target_rate=0.5),
        {"seen": Group(lambda _: jnp.zeros(()))},
    )
    learner = learner_of(
        optimizer="adam",
        average_decay=0.9,
        max_skipped_updates=3,
        devices=devices,
        accumulate=accumulate,
        schedule=schedule,
        groups=groups,
    )
    poisoned = ITEMS._replace(reward=np.where(np.arange(8) == 7, np.float32("nan"), Y))
    w_after(learner, 2, poisoned)
    assert np.isfinite(w_after(learner)).all()
    before = learner.state()
    w_after(learner, 2, poisoned)
    with refused("3 updates in a row", "not finite"):
        w_after(learner, 1, poisoned)
    jax.tree.map(np.testing.assert_array_equal, before | {"counts": 0}, learner.state() | {"counts": 0})
    assert (learner.steps, learner.skipped, before["params"]["seen"]) == (6, 5, 1)


def test_each_epoch_uses_every_example_once():
    def tally(step, config, networks):
        counts = step.params["counts"].at[step.batch.version].add(1)
        return regression(step, config, networks) + Loss(0.0, state={"counts": counts})

    learner = learner_of(
        tally, schedule=Schedule(8, epochs=3, minibatches=4), groups={"counts": Group(lambda _: jnp.zeros(8))}
    )
    w_after(learner)
    assert learner.params()["counts"].tolist() == [3] * 8
    assert learner.steps == 12


@pytest.mark.parametrize("devices", [1, 2])
def test_the_first_update_over_a_limit_changes_nothing_and_ends_the_epochs(devices, refused):
    def slide(step, config, networks):
        moved = START[0] - step.params["w"][0]  # 0.1 for each update; only the first device notices, twice as much
        share = devices * (jax.lax.axis_index(step.axis_name) == 0) if step.axis_name else 1
        return Loss(step.params["w"][0], {"moved": share * moved})

    learner = learner_of(slide, schedule=Schedule(8, epochs=3, minibatches=2), devices=devices, limits={"moved": 0.25})
    assert_trees_close(w_after(learner), START - [0.3, 0])
    assert (learner.steps, learner.skipped) == (4, 0)
    assert learner.take_metrics()["moved"] == pytest.approx(0.15, rel=1e-4)
    with refused("limit on 'kl'", "slide"):
        w_after(learner_of(slide, limits={"kl": 1}))


def test_replicas_get_the_mean_of_what_prepare_and_a_loss_set_on_each():
    def note_in_prepare(step, config, networks):
        return Prepared(step.batch, {"prepared": step.batch.version.mean()})

    def note_in_loss(step, config, networks):
        return regression(step, config, networks) + Loss(0.0, state={"lost": step.batch.version.mean()})

    groups = {name: Group(lambda _: jnp.zeros(())) for name in ("prepared", "lost")}
    step = learner_of(note_in_loss, schedule=Schedule(8, prepare=note_in_prepare), groups=groups, devices=2).compiled
    state, *_ = first_call(step)
    assert [np.ravel(state.params[name].state).tolist() for name in groups] == [[3.5, 3.5]] * 2


@pytest.mark.parametrize(("devices", "accumulate"), [(1, 1), (2, 2)])
def test_a_counter_stays_exact_above_2_to_the_24_also_in_a_save(devices, accumulate):
    def counting(step, config, networks):
        return regression(step, config, networks) + Loss(0.0, state={"count": step.params["count"] + 1})

    settings = {"groups": {"count": Group(lambda _: jnp.int32(2**30))}, "devices": devices, "accumulate": accumulate}
    learner, restored = (learner_of(counting, schedule=Schedule(8 // accumulate), **settings) for _ in range(2))
    w_after(learner)
    learner.save("saved")
    restored.restore("saved")
    assert restored.params()["count"] == 2**30 + 1


def test_batch_norm_state_follows_the_data_across_devices_and_is_used_outside_training():
    spec, config = (
        EnvironmentSpec(Space.of("Box", (2,), np.float32), None),
        AgentConfig(hidden_sizes=(3,), normalization="batch"),
    )
    network = Network(lambda observation: torso(observation, spec, config), X)
    learner = learner_of(
        lambda step, *_: network(step.params["w"], step.batch.observation).mean(),
        groups={"w": Group(network.init)},
        devices=2,
        learning_rate=1e-9,
    )
    params = w_after(learner, 3)
    assert_trees_close(
        params["~state"]["batch_norm/~/mean_ema"]["average"][0],
        (X @ params["linear"]["w"] + params["linear"]["b"]).mean(axis=0),
        1e-4,
    )
    assert_trees_close(network(params, X[:1]), network(params, X)[:1])


def fit(step):
    return step.batch.observation @ step.params["w"]


@pytest.mark.parametrize(
    ("returned", "words"),
    [
        (fit, ["shape (8,)", ".mean()"]),
        (lambda step: (fit(step).mean(), {}), ["tuple", "Loss("]),
        (lambda step: None, ["NoneType"]),
        (lambda step: fit(step).argmax(), ["int32", "float"]),
        (lambda step: Loss(fit(step).mean(), priorities=fit(step)[:, None]), ["priorities", "(8, 1)", "(8,)"]),
        (lambda step: Loss(fit(step).mean(), {"q": fit(step)}), ["metric 'q'", "scalar"]),
        (lambda step: Loss(fit(step).mean(), state={"w": step.params["w"]}), ["state for 'w'"]),
        (lambda step: step.targets["w"].sum(), ["no gradient", 'step.params["w"]']),
        (lambda step: jax.lax.stop_gradient(fit(step)).mean(), ["no gradient"]),
        (lambda step: 1.0, ["no gradient"]),
        (lambda step: np.asarray(fit(step)).mean(), ["test_learner.py:", "np.asarray", "jax.numpy"]),
    ],
)
def test_a_faulty_loss_is_named_before_training(returned, words, refused):
    def my_loss(step, config, networks):
        return returned(step)

    with refused("my_loss", *words):
        learner_of(my_loss)


def test_helpers_update_one_part_and_average_over_devices():
    def loss(params, x):
        return (params["a"] * params["b"] * x).sum(), x

    def on_device(x):
        params, optimizer = {"a": jnp.array(1.0), "b": jnp.array(3.0)}, optax.sgd(0.5)
        update = update_part(
            loss, params, ["a"], optimizer, optimizer.init({"a": params["a"]}), x, axis_name="i", has_aux=True
        )
        return (
            update,
            value_and_grad(lambda a: a * x, "i")(1.0),
            jax.random.uniform(key_per_device(jax.random.key(0), "i")),
        )

    update, averaged, draws = jax.device_get(jax.pmap(on_device, "i")(jnp.array([1.0, 3.0])))
    assert_trees_close(update.params, {"a": np.array([-2, -2]), "b": np.array([3, 3])})
    assert (update.aux.tolist(), update.loss.tolist(), np.ravel(averaged).tolist()) == ([1, 3], [6, 6], [2] * 4)
    assert draws[0] != draws[1]


def test_a_compiler_option_that_this_xla_lacks_is_left_out():
    lowered = jax.jit(jnp.square).lower(3.0)
    assert compile_for_cpu(lowered, {"xla_cpu_option_from_another_version": True})(3.0) == 9


def test_the_gradient_of_a_long_vector_is_that_of_its_arrays():
    draw = np.random.default_rng(1)
    layers = [draw.standard_normal((256, 256), np.float32) / 16 for _ in range(2)]
    layout, x = Layout(layers), draw.standard_normal((8, 256), np.float32)

    def loss(layers):
        return jnp.tanh(jnp.tanh(x @ layers[0]) @ layers[1]).sum()

    vector = flatten_leaves(layers)
    descend = jax.jit(lambda vector: vector - jax.grad(lambda v: loss(layout.unflatten(v)))(vector))
    np.testing.assert_allclose(descend(vector), vector - flatten_leaves(jax.grad(loss)(layers)), atol=1e-5)


@pytest.mark.parametrize(("agent", "exchanges"), [("dqn", 1), ("td3", 2), ("sac", 3)])
def test_devices_exchange_one_vector_for_each_objective(agent, exchanges):
    text = plan_of(agent, devices=2, **RAW).step.trace().as_text()
    assert text.count("stablehlo.all_gather") + text.count("stablehlo.all_reduce") == exchanges


@pytest.mark.parametrize("size", [3, 2**17])
def test_the_average_over_devices_keeps_types_and_whole_numbers_exact(size):
    """Three devices gather a small vector, and reduce a large one."""
    tree = {
        "count": np.array([2**31 - 1, 2**31 - 2, 2**31 - 3], np.int32),
        "mean": np.arange(3.0)[:, None] + np.zeros(size),
    }
    found = jax.vmap(lambda tree: average_over_devices(tree, "devices"), axis_name="devices")(tree)
    assert found["count"].tolist() == [2**31 - 2] * 3
    np.testing.assert_array_equal(found["mean"], np.ones((3, size), np.float32), strict=True)

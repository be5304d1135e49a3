"""Add-ons: their settings, what they can add, how they combine, and `rnd`."""

import dataclasses
import itertools
import subprocess
import sys
from pathlib import Path

import add_ons
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kit import RAW, assert_trees_close, flags, plan_of, rows_of, small, some_of, train_small

from troupe.actors.policy import as_decision
from troupe.agents import build
from troupe.agents.actor_critic import as_single_steps
from troupe.cli.main import main
from troupe.configs import AgentConfig
from troupe.configs.layers import Layer, file_layers, settle
from troupe.experiments import load_policy, record, resume, sweep
from troupe.learners import BatchSource, Group, Loss, LossInputs, Objective, Prepared, Schedule
from troupe.learners.recipe import Recipe, Term
from troupe.learners.sgd_step import Batches, SGDStep
from troupe.replay import Transition

RND = {"add": ["rnd"], "rnd_hidden_sizes": [8], "rnd_outputs": 4}


def test_an_add_ons_settings_are_fields_with_its_name_in_front():
    Path("mine.yaml").write_text("add: [rnd, 'add_ons:head']\nrnd_scale: 2\nhead_weight: 3\n")
    _, config = settle("ppo", [*file_layers("mine.yaml"), Layer({"head_weight": "4"})])
    assert (config.rnd_scale, config.head_weight, config.head_most, config.epochs) == (2.0, 4.0, 10.0, 8)
    assert config == settle("ppo", [Layer({"add": ["rnd", add_ons.head], "rnd_scale": 2, "head_weight": 4})])[1]


def test_help_lists_an_add_ons_flags_once_a_flag_or_a_file_names_it(capsys):
    Path("mine.yaml").write_text("add: rnd\n")
    for words, is_listed in (([], False), (["--add", "rnd"], True), (["--config=mine.yaml"], True)):
        assert main(["train", "ppo", *words, "--help"]) == 0
        assert ("--rnd-scale X" in capsys.readouterr().out) == is_listed


def test_settling_a_config_without_add_ons_does_not_import_jax():
    program = "import sys; from troupe.configs.layers import settle; settle('ppo', []); sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], timeout=60).returncode == 0


def two_parameters(agent, spec):
    return agent


def no_agent(agent, settings, spec):
    return None


def plain_class(agent, settings: dict, spec):
    return agent


@dataclasses.dataclass(frozen=True)
class RateSettings:
    rate: float = 1.0


def learning(agent, settings: RateSettings, spec):
    return agent


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"add": ["rdn"]}, ["no add-on 'rdn'", "rnd"]),
        ({"add": ["normalization"]}, ["no add-on 'normalization'", "Choose from gail, lagrangian, rnd"]),
        ({"add": ["rnd", "rnd"]}, ["two add-ons are named rnd"]),
        ({"rnd_scale": 1}, ["no setting 'rnd_scale'", "rnd", "add"]),
        ({"add": ["rnd"], "rnd_scale": -1}, ["rnd_scale must be at least 0"]),
        ({"add": [add_ons.head], "head_weight": 11}, ["head_weight is above head_most"]),
        ({"add": [two_parameters]}, ["two_parameters", "(agent, settings"]),
        ({"add": [no_agent]}, ["add-on", "no_agent returned NoneType"]),
        ({"add": [plain_class]}, ["plain_class", "@dataclass"]),
        ({"add": [learning]}, ["'learning_rate', which is taken"]),
        ({"add": [lambda agent, settings, spec: agent.add_term("qq", None)]}, ["no objective 'qq'"]),
    ],
)
def test_a_mistake_in_an_add_on_is_refused_by_name(settings, words, refused):
    with refused(*words):
        plan_of("dqn", **settings)


def adding(**parts):
    return lambda agent, settings, spec: agent.extend(**parts)


def with_reward(change):
    return adding(prepare=lambda step, *_: Prepared(step.batch._replace(reward=change(step.batch.reward))))


def one_parameter(step):
    return 0.0


def halved(agent, settings, spec):
    policy = dataclasses.replace(agent.policy, act=lambda *given: as_decision(agent.policy.act(*given)).action / 2)
    return dataclasses.replace(agent, policy=policy)


def swapped(agent, spec, settings: RateSettings):
    return agent


def unknown_settings(agent, settings: "Unknown", spec):  # noqa: F821
    return agent


TAKES = f"must be a function that takes (step, config, networks), but {__name__}:one_parameter takes (step)"
MISTAKES = [
    (adding(prepare=one_parameter), ["prepare", TAKES]),
    (adding(objectives={"m": Objective(one_parameter, ["q"])}), ["the loss of objective 'm'", TAKES]),
    (lambda agent, settings, spec: agent.add_term("q", one_parameter), ["a term of objective 'q'", TAKES]),
    (adding(groups={"m": Group(np.zeros(3))}), ["the init of group 'm'", "takes (key)", "shape (3,)"]),
    (adding(groups={"m": np.zeros(3)}), ["groups['m'] must be Group(init), not a value of shape (3,)"]),
    (with_reward(lambda reward: reward + reward[:, None]), ["with_reward", "whose reward has shape ("]),
    (with_reward(jnp.mean), ["with_reward", "whose reward has shape ()"]),
    (adding(prepare=lambda step, *_: Prepared(step.batch.reward)), ["<lambda>", "Return a whole batch"]),
    (halved, ["float32 for Discrete", "integers"]),
    (swapped, ["swapped", "(agent, settings"]),
    (unknown_settings, ["unknown_settings", "`settings` as Unknown"]),
]


@pytest.mark.parametrize(("add_on", "words"), MISTAKES)
def test_a_mistake_inside_an_add_on_is_refused_before_training(add_on, words, refused):
    with refused(*words):
        assert plan_of("dqn", add=[add_on]).step


@pytest.mark.parametrize("change", [as_single_steps, lambda batch: {"reward": batch.reward}])
def test_an_added_prepare_function_may_reshape_the_whole_batch_or_give_it_another_type(change):
    plan = plan_of("ppo", **RAW, add=[adding(prepare=lambda step, *_: Prepared(change(step.batch)))])
    batch = jax.tree.map(lambda leaf: np.stack([leaf] * 2), plan.tables.blank)
    step = LossInputs({}, {}, batch, None, None, None, None)
    assert_trees_close(plan.agent.schedule.prepare[0](step, None, None).batch, change(batch))


def typed(agent: "Unknown", settings: "RateSettings", spec: "Unknown") -> "Unknown":  # noqa: F821
    return agent


def test_only_the_annotation_of_the_settings_is_evaluated():
    assert settle("dqn", [Layer({"add": [typed], "typed_rate": 2})])[1].typed_rate == 2


@pytest.mark.parametrize(
    ("command", "hint"),
    [
        ("train dqn --resets-every 100", "Did you mean --reset-every?"),
        ("train dqn --rnd-scale 1", "--add rnd."),
        ("train dqn --value-cost 1", "It is for ppo, impala, vmpo and alphazero."),
        ("train ppo --random-shift 2", "It is for dqn, "),
        ("eval run --learning-rate 1", "See `troupe eval --help`."),
    ],
)
def test_an_unknown_flag_gets_a_hint_that_is_true(command, hint, capsys):
    assert main(command.split()) and hint in capsys.readouterr().err


def test_rnd_is_refused_by_an_agent_that_cannot_explore(refused):
    with refused("rnd", "does not learn from rewards online"):
        plan_of("bc", add=["rnd"])


ITEMS = Transition(*np.arange(8, dtype=np.float32).reshape(1, 1, 8).repeat(5, axis=0), (), np.zeros((1, 8)))


def learn(objectives, schedule=None, order=None, datasets=None, **settings):
    """Returns the scalar groups `a` and `b`, and the metrics, after one batch of gradient descent at a rate of 1."""
    config = AgentConfig(optimizer="sgd", momentum=0.0, learning_rate=1.0, **settings)
    groups = {name: Group(lambda _: jnp.zeros(())) for name in "ab"}
    parts = {"groups": groups, "objectives": objectives, "datasets": datasets or {}}
    step = SGDStep(Recipe(config=config, networks=None, schedule=schedule or Schedule(8), **parts), None)
    state = step.init(np.zeros(2, np.uint32))
    step.check_losses(state, jax.tree.map(lambda leaf: leaf[0], ITEMS))
    state, metrics, _ = step(state, Batches(ITEMS, None, order, np.float32(0)))
    means = {name: float(above / below) for name, (above, below) in zip(metrics.names, metrics.sums, strict=True)}
    return [float(state.params[name].weights or 0) for name in "ab"], means


@pytest.mark.parametrize("accumulate", [1, 2])
def test_steps_run_in_order_and_a_minibatch_has_the_raw_rows_of_its_own_items(accumulate):
    def changing(change):
        return lambda step, *_: Prepared(step.batch._replace(reward=change(step.batch.reward, step.raw_batch.reward)))

    def loss(step, *_):
        return Loss(step.params["a"], {"error": abs(step.batch.reward - 3 * step.raw_batch.reward).sum()})

    steps = [changing(lambda reward, raw: 2 * reward), changing(lambda reward, raw: reward + raw)]
    order = np.random.default_rng(0).permutation(8).reshape(1, 2, 4)
    _, metrics = learn(
        {"a": Objective(loss, ["a"])}, Schedule(8, minibatches=2, prepare=steps), order, accumulate=accumulate
    )
    assert metrics["error"] == 0


def test_a_loss_gets_the_whole_raw_batch_if_a_step_has_made_other_rows():
    def loss(step, *_):
        return Loss(step.params["a"], {"rows": step.batch.size, "raw_rows": step.raw_batch.size})

    schedule = Schedule(8, minibatches=2, prepare=lambda step, *_: Prepared(jax.tree.map(lambda x: x[:4], step.batch)))
    _, metrics = learn({"a": Objective(loss, ["a"])}, schedule, np.arange(4).reshape(1, 2, 2))
    assert (metrics["rows"], metrics["raw_rows"]) == (2, 8)


def giving(step, *_):
    return Loss(step.params["a"], results={"shifted": step.params["a"] + step.batch.reward})


def taking(step, *_):
    return step.params["b"] * (step.results["shifted"] * step.batch.reward).mean()


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_later_objective_reads_the_results_for_its_own_rows(accumulate):
    groups, _ = learn({"a": Objective(giving, ["a"]), "b": Objective(taking, ["b"])}, accumulate=accumulate)
    assert groups == [-1, -np.square(np.arange(8)).mean()]


def test_an_objective_that_skips_updates_cannot_give_results(refused):
    with refused("objective 'a'", "every update", "results"):
        learn({"a": Objective(giving, ["a"], every=2), "b": Objective(taking, ["b"])})


def test_a_term_shares_its_objectives_step_and_reads_its_results():
    groups, metrics = learn({"a": Objective(giving, ["a", "b"], terms=[Term(taking, ["b"])])})
    assert groups == [-1, -np.square(np.arange(8)).mean()] and "loss" in metrics


def test_a_term_stays_when_a_users_loss_replaces_its_objectives_own():
    step = plan_of("dqn", add=["add_ons:head", "rnd"], loss="plugins:scaled").step.sgd_step
    assert "head" in jax.eval_shape(step.init, np.zeros(2, np.uint32)).optimizers


@pytest.mark.parametrize("limits", [{}, {"rows": 100}])
def test_each_update_draws_its_own_rows_of_a_dataset(limits):
    def loss(step, *_):
        drawn = step.batches["expert"].reward
        slope = drawn.sum() * jnp.where(step.learner_steps == 0, 1, -1)
        return Loss(step.params["a"] * slope, {"rows": len(drawn), "least": drawn.min()})

    source = BatchSource(lambda: Transition(*1000 + np.arange(1000.0)[None].repeat(5, axis=0), (), np.zeros(1000)), 3)
    objective, order = Objective(loss, ["a"], limits=limits), np.arange(8).reshape(1, 2, 4)
    (difference, _), metrics = learn({"a": objective}, Schedule(8, minibatches=2), order, {"expert": source})
    assert difference != 0 and metrics["rows"] == 3 and metrics["least"] >= 1000


@pytest.mark.parametrize(("agent", "devices"), some_of([("ppo", 2), ("dqn", 1)], lambda agent, _: agent == "ppo"))
def test_a_dataset_is_normalised_by_the_statistics_of_the_main_batch(agent, devices):
    settings = {"env": "tasks:FarCue", "normalize_observations": True, "devices": devices, "eval_episodes": 0}
    row = rows_of(train_small(agent, add=["add_ons:expert"], steps=64, log_every=64, **settings))[-1]
    assert row["learner/expert/seen"] == -10  # the clip, since the dataset's 1 is far below the environment's 50
    assert row["learner/expert/rows"] == 6 / devices
    assert row["learner/observation_mean"] == pytest.approx(50, abs=0.1)


@pytest.mark.parametrize("torso", [{"share_torso": True}, {"core": "gru", "core_size": 4, "sequence_length": 4}])
def test_behind_a_shared_torso_a_term_sees_a_datasets_features(torso):
    shapes = []

    def watch(agent, settings, spec):
        def term(step, config, networks):
            shapes.append((step.batches["expert"].observation.shape, step.batch.observation.shape))
            return 0.0

        return agent.add_term("policy", term)

    assert plan_of("td3", add=["add_ons:expert", watch], **torso).step
    assert all(ours == (6, theirs[1]) and theirs[1] > 1 for ours, theirs in shapes) and shapes


WEIGHTLESS = RND | {"add": ["rnd", "add_ons:head"], "rnd_scale": 0, "head_weight": 0}
SLOW_SGD = {"optimizer": "sgd", "critic_learning_rate": 1e-3}
WEIGHTLESS_CASES = [
    ("ppo", {"normalize_observations": True}),
    ("dqn", {"noisy": True, "prioritized": True}),
    # A bias before batch norm has only rounding errors for a gradient, which Adam would blow up to full steps.
    # Rounding can also switch one of ReLU's units on or off.
    ("sac", {"share_torso": True, "normalization": "batch", "activation": "tanh"} | SLOW_SGD),
    ("r2d2", {"optimizer": "sgd"}),
    *((agent, {}) for agent in ("pqn", "impala", "vmpo", "simba")),
]


@pytest.mark.parametrize(("agent", "changes"), some_of(WEIGHTLESS_CASES, lambda agent, _: agent == "dqn"))
def test_add_ons_of_weight_0_leave_every_parameter_as_it_is_without_them(agent, changes):
    settings = changes | {"steps": 128 if agent == "r2d2" else 64, "eval_episodes": 0}
    plain, added = (load_policy(train_small(agent, **settings, **more)).params() for more in ({}, WEIGHTLESS))
    assert {"head", "rnd_predictor"} <= added.keys() - plain.keys()
    # XLA fuses the two programs differently, so their rounding may differ.
    assert_trees_close({name: added[name] for name in plain}, dict(plain), atol=1e-5)


ADD_ONS = {
    "rnd": RND,
    "head": {"add": ["add_ons:head"]},
    "expert": {"add": ["add_ons:expert"]},
    "normalize_observations": {"normalize_observations": True, "per_pixel_statistics": True},
    "normalize_rewards": {"normalize_rewards": True},
    "random_shift": {"random_shift": 1},
    "reset_every": {"reset_every": 8},
    "share_torso": {"share_torso": True},
    "core": {"core": "gru", "core_size": 4, "sequence_length": 4},
    "hindsight": {"hindsight": 1},
    "demonstrations": {"demonstrations": "shown.npz"},
}
NOT_FOR = {"ppo": {"random_shift", "reset_every", "hindsight", "demonstrations"}, "sac": set()}
PAIRS = [(agent, pair) for agent in NOT_FOR for pair in itertools.combinations(ADD_ONS, 2)]
ALL_AT_ONCE = [(agent, tuple(name for name in ADD_ONS if name not in {*NOT_FOR[agent], "core"})) for agent in NOT_FOR]


@pytest.mark.parametrize(
    ("agent", "names"),
    some_of(PAIRS + ALL_AT_ONCE, lambda _, names: len(names) > 2),
    ids=lambda value: value if isinstance(value, str) else "+".join(value),
)
def test_add_ons_take_an_update_together_or_are_refused_by_name(agent, names, trained, refused):
    common = {"env": "add_ons:Everything", "image_torso": "flatten", "steps": 64, "eval_episodes": 0}
    if "demonstrations" in names:
        record(trained("ppo", **common), "shown.npz", episodes=4)
    settings = common | ({"normalize_rewards": False} if agent == "ppo" else {})
    for name in names:
        settings |= ADD_ONS[name] | {"add": [*settings.get("add", ()), *ADD_ONS[name].get("add", ())]}
    at_fault = NOT_FOR[agent] & set(names) or ({"hindsight", "demonstrations"} & set(names) if "core" in names else ())
    if at_fault:
        with refused() as error:
            train_small(agent, **settings)
        assert any(name in str(error.value) for name in at_fault)
        return
    result = train_small(agent, **settings)
    losses = [value for key, value in rows_of(result)[-1].items() if key.endswith("/loss")]
    assert result.learner_steps > 0 and losses and np.isfinite(losses).all()  # A skipped update logs no loss.


def test_rnd_pays_more_for_an_observation_that_it_has_not_learned():
    agent = plan_of("dqn", add=["rnd"], rnd_scale=0.5, rnd_learning_rate=0.01).agent
    agent = dataclasses.replace(agent, objectives={"rnd": agent.objectives["rnd"]})
    step, zeros = jax.jit(SGDStep(agent, None)), np.zeros((1, 16), np.float32)

    def bonus_for(state, observations):
        seen = np.resize(np.float32(observations), (1, 16, 1))
        batches = Batches(Transition(seen, zeros, zeros, zeros, seen, (), zeros), None, None, np.float32(0))
        state, metrics, _ = step(state, batches)
        return state, float(metrics.sums[metrics.names.index("rnd/bonus"), 0])

    state, first = bonus_for(SGDStep(agent, None).init(np.zeros(2, np.uint32)), [-1, 1])
    for _ in range(200):
        state, familiar = bonus_for(state, [-1, 1])
    assert 0.5 / np.sqrt(2) <= first <= 0.5  # The mean of two errors is between these shares of their root mean square.
    assert familiar < first / 100 and bonus_for(state, [4])[1] > first


def mean_bonus(folder):
    return rows_of(folder)[-1]["learner/rnd/bonus"]


def test_rnd_runs_compiled_and_resumes_with_another_scale(capsys, refused):
    settings = small("ppo", env="pure_toys:Cue", steps=64, out="run", **RND)
    assert main(["train", "ppo", "--quiet", *flags(settings), "--rnd-scale", "2"]) == 0
    assert rows_of("run")[-1]["time/program"] and mean_bonus("run") > 0  # Only the compiled loop logs that time.
    errors = load_policy("run").params()["rnd_errors"]
    assert main(["resume", "run", "--quiet", "--steps=128", "--rnd-scale=0"]) == 0
    assert mean_bonus("run") == 0 and load_policy("run").params()["rnd_errors"].weight == 2 * errors.weight == 128
    for change in ({"rnd_outputs": 8}, {"add": []}):
        with refused(*change, "cannot change"):
            resume("run", **change)


@pytest.mark.slow
def test_a_vectorised_sweep_over_rnd_scale_gives_each_run_its_own_scale():
    settings = small("ppo", env="pure_toys:Cue", steps=16, eval_episodes=1, **RND)
    sweep("ppo", out="s", search={"rnd_scale": [0.5, 2.0]}, seeds=1, vectorize=True, quiet=True, **settings)
    low, high = sorted(mean_bonus(folder) for folder in Path("s").glob("trial-*/seed-0"))
    assert high == pytest.approx(4 * low) and low > 0


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["ppo", "dqn"])
def test_add_ons_work_with_reverbs_actors(agent):
    result = train_small(agent, actors=1, **RND | {"add": ["rnd", "add_ons:head"]})
    assert result.learner_steps > 0 and any(row.get("learner/rnd/bonus", 0) > 0 for row in rows_of(result))


@pytest.mark.slow
def test_each_team_of_a_game_gets_its_own_add_ons():
    teams = {"one": "a_0", "two": ["a_1", "a_2"]}
    row = rows_of(train_small("ppo", env="games:PureParallel", teams=teams, steps=32, eval_episodes=0, **RND))[-1]
    assert all(row[f"learner/{team}/rnd/{name}"] > 0 for team in teams for name in ("bonus", "loss"))


def test_build_takes_add_ons():
    parts = build("dqn", "toys:Cue", add=[add_ons.head], head_weight=2, hidden_sizes=[4])
    assert parts.config.head_weight == 2 and "head" in parts.plan.agent.groups

"""What the compiled loop does on an accelerator, checked on any machine."""

import dataclasses
import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from kit import (
    CONTINUOUS,
    MODEL_FREE,
    OFFLINE,
    ROOT,
    assert_trees_close,
    cue_dataset,
    rows_of,
    some_of,
    train_small,
)

from troupe.agents.building.plan import plan_run
from troupe.configs.layers import Layer, settle
from troupe.environments.pure.opening import open_pure
from troupe.experiments import load_policy
from troupe.experiments.loops.compiled import loop, run_batch
from troupe.experiments.loops.compiled.design import compiled_table, round_shape
from troupe.experiments.loops.compiled.program import Program
from troupe.experiments.loops.compiled.schedule import RoundShape, Scheduler
from troupe.replay.pacing import Pace


@pytest.fixture
def gpu(monkeypatch):
    """Programs are traced as for one."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")


def lowered_for_cuda(agent, size=1, numbers=(), **settings):
    run, config = settle(agent, [Layer(settings)])
    env = None if run.dataset else open_pure(run)
    plan = dataclasses.replace(plan_run(run, config, env and env.spec), traced_environment=env, is_compiled=True)
    numbers = {name: np.float32(0.5) for name in numbers}
    program = Program(plan, round_shape(plan), compiled_table(plan), numbers, size)
    inputs = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), program.input_shapes)
    return jax.jit(program.play).trace(*inputs).lower(lowering_platforms=("cuda",))


def depending_on_data(lowered):
    """Branches, and loops other than those whose counter starts at a constant, and rises by 1 up to another."""

    def made_by(value):
        return getattr(value.owner, "name", "an argument")

    def is_counted(loop):
        condition, body = (region.blocks[0] for region in loop.regions)
        test = list(condition)[-1].operands[0].owner
        if test.name != "stablehlo.compare" or made_by(test.operands[1]) != "stablehlo.constant":
            return False
        place = list(condition.arguments).index(test.operands[0]) if test.operands[0] in condition.arguments else None
        if place is None or made_by(loop.operands[place]) != "stablehlo.constant":
            return False
        following = list(body)[-1].operands[place]
        return made_by(following) == "stablehlo.add" and made_by(following.owner.operands[1]) == "stablehlo.constant"

    def search(operation):
        if operation.name in ("stablehlo.case", "stablehlo.if") or (
            operation.name == "stablehlo.while" and not is_counted(operation)
        ):
            yield operation.name
        for region in operation.regions:
            for block in region:
                for inner in block:
                    yield from search(inner.operation)

    return list(search(lowered.compiler_ir().operation))


@pytest.mark.parametrize("agent", some_of(MODEL_FREE, lambda agent: agent in ("r2d2", "sac", "ppo", "impala")))
def test_every_agents_round_has_no_loop_or_branch_that_depends_on_data(agent, gpu):
    cue_dataset(continuous=agent == "td3bc")
    task = {"env": "gymnax/Pendulum-v1" if agent in CONTINUOUS else "gymnax/CartPole-v1"}
    assert depending_on_data(lowered_for_cuda(agent, **{"dataset": "cue.npz"} if agent in OFFLINE else task)) == []


@pytest.mark.parametrize(
    ("agent", "settings"),
    [
        ("ppo", {"env": "gymnax/Breakout-MinAtar", "max_kl": 0.02, "normalize_rewards": True}),
        ("dqn", {"env": "bit_flipping_in_jax:BitFlipping", "hindsight": 4, "prioritized": True, "replay_size": 10**6}),
    ],
)
def test_nor_has_a_populations_and_it_never_copies_replay_to_mask_it(agent, settings, gpu, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    lowered = lowered_for_cuda(agent, size=3, numbers=["learning_rate", "discount"], **settings)
    assert depending_on_data(lowered) == []
    selected = re.findall(r"stablehlo.select .*tensor<3x(\d+)x", lowered.as_text())
    assert 0 < max(map(int, selected)) < 10**5 or agent == "ppo"


def test_the_search_finds_the_loops_that_a_cpu_keeps():
    assert len(depending_on_data(lowered_for_cuda("td3", env="pure_toys:Cue", env_args={"continuous": True}))) >= 5


@pytest.mark.parametrize(
    ("agent", "settings"),
    some_of(
        [
            ("td3", {"env_args": {"continuous": True}, "samples_per_insert": 11, "n_step": 2, "prioritized": True}),
            ("ppo", {"max_kl": 1e-3, "core": "gru", "core_size": 4}),
        ],
        lambda agent, _: agent == "td3",
    ),
)
def test_masked_turns_give_what_loops_that_end_early_do(agent, settings, request):
    settings = settings | {"env": "pure_toys:Cue", "steps": 410, "log_every": 150}
    on_cpu = train_small(agent, **settings)
    request.getfixturevalue("gpu")
    masked = train_small(agent, **settings)
    assert_trees_close(load_policy(masked).params(), load_policy(on_cpu).params(), atol=2e-4)
    for key in ("steps", "learner_steps", "episodes", "replay/size"):
        assert [row[key] for row in rows_of(masked)] == [row[key] for row in rows_of(on_cpu)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pace", "width", "period", "per_call", "steps"),
    [
        (Pace(0, 1, True), 64, 128, 64, 2**20),
        (Pace(1024, 16), 16, 1, 256, 262_144),
        (Pace(1000, 256), 1, 1, 256 * 8, 10**6),
        (Pace(1000, 64), 64, 1, 512, 10**7),
    ],
)
def test_an_accelerator_is_given_few_rounds_with_nothing_to_do(pace, width, period, per_call, steps, gpu):
    run, _ = settle("dqn", [Layer({"env": "CartPole-v1", "steps": steps})])
    shape = RoundShape.of(run, pace, width, period, per_call, updates=4)
    scheduler, schedules = Scheduler(run, shape, pace, period, per_call, 4, 0, 0, 0, period, 0), []
    while scheduler.has_work_left:
        schedules.append(scheduler.next_rounds(shape.rounds)[0])
    assert sum(schedule.steps.sum() for schedule in schedules) > 0.93 * len(schedules) * shape.rounds * shape.steps
    assert sum(schedule.calls.sum() for schedule in schedules) > 0.93 * len(schedules) * shape.rounds * shape.calls


def test_the_next_call_is_sent_before_the_last_is_read_except_at_an_evaluation(monkeypatch):
    behind, read = [], run_batch.RunBatch._read
    monkeypatch.setattr(run_batch.RunBatch, "_read", lambda self: behind.append(len(self._sent) - 1) or read(self))
    rows = rows_of(train_small("ppo", env="pure_toys:Cue", steps=640, log_every=16, eval_every=320))
    assert behind == ([1] * 19 + [0]) * 2
    assert [(row["steps"], row["learner_steps"]) for row in rows] == [(16 * n, 4 * n) for n in range(1, 41)]


def test_a_steady_call_sends_its_plan_and_fetches_its_counts_and_nothing_else_travels(monkeypatch):
    """The guard refuses every implicit transfer. The explicit ones are counted."""
    moved, one_round = {"device_put": [], "device_get": []}, loop.Compiled.round

    def counting(name, transfer, tree, *arguments):
        moved[name].append(sum(leaf.nbytes for leaf in jax.tree.leaves(tree)))
        return transfer(tree, *arguments)

    def guarded(self, env_steps):
        if env_steps < 256:
            return one_round(self, env_steps)
        with monkeypatch.context() as patch:
            for name in moved:
                patch.setattr(jax, name, functools.partial(counting, name, getattr(jax, name)))
            jax.config.update("jax_transfer_guard", "disallow")  # for every thread
            try:
                report = one_round(self, env_steps)
                for sent in self.member.batch._sent:
                    sent.result.result()
                return report
            finally:
                jax.config.update("jax_transfer_guard", "allow")

    monkeypatch.setattr(loop.Compiled, "round", guarded)
    train_small("ppo", env="pure_toys:Cue", devices=2, steps=512, hidden_sizes=[64, 64])
    assert len(moved["device_put"]) > 10 < len(moved["device_get"])
    assert set(moved["device_put"]) == {2 * (3 * 1024 + 2) * 4}
    assert max(moved["device_get"]) < 1000  # the parameters alone would be 70,000 bytes


@pytest.mark.slow
def test_deterministic_gives_xla_its_flags_and_leaves_the_callers_as_they_were():
    script = """if True:
        import os, kit
        before = os.environ["XLA_FLAGS"]
        kit.train_small("ppo", env="pure_toys:Cue", steps=16, eval_episodes=0, deterministic=True)
        assert os.environ["XLA_FLAGS"] == before
    """
    flags = f"{os.environ['XLA_FLAGS']} --xla_dump_to=dump --xla_dump_hlo_as_text"
    variables = {"XLA_FLAGS": flags, "JAX_ENABLE_COMPILATION_CACHE": "false"}
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300, env=os.environ | variables)
    programs = [path.read_text() for path in Path("dump").glob("*.debug_options")]
    assert len(programs) > 2
    assert all("xla_gpu_deterministic_ops: true" in each and "xla_gpu_autotune_level: 0" in each for each in programs)


def test_deterministic_is_refused_where_it_could_not_hold(refused, gpu):
    with refused("--deterministic", "Reverb"):
        train_small("dqn", deterministic=True, actors=1)
    with refused("before JAX first computes", "XLA_FLAGS"):
        train_small("dqn", deterministic=True)

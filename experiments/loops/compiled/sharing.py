"""Finds a compiled run's learning step and evaluator among those of earlier runs."""

import dataclasses
import functools

import jax
import numpy as np

from ....actors.evaluator import Evaluator
from ....agents import Parts
from ....agents.building.plan import Plan
from .program_cache import ProgramCache

_STEPS_KEPT = 32  # the members of a population train one after another, each with a config of its own


def with_shared_step(plan: Plan, programs: ProgramCache) -> Plan:
    key = repr((dataclasses.replace(plan.run, seed=0), plan.config, plan.spec.to_json()))
    return dataclasses.replace(plan, find_step=functools.partial(programs.get, "step", key, keep=_STEPS_KEPT))


def shared_evaluator(parts: Parts, programs: ProgramCache) -> Evaluator:
    """Runs share one if their evaluation policies lower to the same program, as when only a learning rate differs."""
    plan, text = parts.plan, None

    def make() -> Evaluator:
        return plan.evaluator(max(plan.run.eval_episodes, 1), stopwatch=parts.stopwatch)

    if plan.debug or not plan.traced_environment:
        return make()
    if programs.hyperparameters_of(plan.config):
        policy = plan.policy_for_evaluation(1)
        inputs = (plan.spec.blank_observation(1), policy.initial_state, np.zeros(2, np.uint32), np.zeros(2, np.float32))
        text = jax.jit(policy.decide).lower(plan.policy_shapes, *inputs).as_text()
    return programs.get("evaluator", (programs.key_of(plan.run, plan.config), plan.spec.to_json(), text), make)

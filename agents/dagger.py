"""DAgger: act with the student, and clone what a teacher would have done in the states that it reaches.

Replay keeps every step so far, which is the paper's growing dataset (Ross et al., 2011).
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..actors import Decision, Policy, PolicyInputs, mode_or_sample
from ..actors.function_policy import FunctionPolicy
from ..configs.built_in.offline import DAggerConfig
from ..configs.layers import load_config
from ..environments import EnvironmentSpec, Nest
from ..environments.specs.spaces import map_spaces
from ..learners import Group, Loss, LossInputs, Objective, Prepared, Schedule
from ..networks import stochastic_policy
from ..replay import TableSpec, Transition, Transitions, Uniform
from ..runtime import TroupeError
from .agent import Agent
from .bc import BCNetworks
from .factories import make_agent
from .teams.acting import decide

__all__ = ["DAggerConfig", "make_dagger", "policy_loss"]

LABEL, TEACHER = "teacher_action", "teacher/"


def policy_loss(step: LossInputs[Transition], config: DAggerConfig, networks: BCNetworks) -> Loss:
    """The negative log-likelihood of the teacher's actions."""
    policy = networks.policy(step.params["policy"], step.batch.observation)
    return Loss(-policy.log_prob(step.batch.extras[LABEL]).mean(), {"entropy": policy.entropy().mean()})


def act(step: PolicyInputs, config: DAggerConfig, networks: BCNetworks) -> Nest | Decision:
    return mode_or_sample(networks.policy(step.params["policy"], step.observation), step)


def make_dagger(config: DAggerConfig, spec: EnvironmentSpec) -> Agent:
    """Builds DAgger for these settings and spaces."""
    networks = BCNetworks(stochastic_policy(spec, config))
    student = Agent(
        config=config,
        networks=networks,
        groups={"policy": Group(networks.policy.init)},
        policy=Policy(act, groups=["policy"]),
        objectives={"policy": Objective(policy_loss, groups=["policy"])},
        schedule=Schedule(config.batch_size, config.updates_per_call),
        table=TableSpec(Transitions(), Uniform(config.replay_size, config.min_replay_size, config.samples_per_insert)),
    )
    if isinstance(config.teacher, dict):
        return _taught_by_run(student, config.teacher, spec)
    if config.teacher and ":" in config.teacher:
        return _taught_by_function(student, config.teacher, spec)
    raise TroupeError("DAgger needs --teacher, with MODULE:FUNCTION, or in `train` and `sweep` with a run's folder.")


def _taught_by_function(student: Agent, reference: str, spec: EnvironmentSpec) -> Agent:
    """The actor asks the function once for each step, since it may be slow, and stores the answer with the step."""
    teacher = functools.cache(lambda: FunctionPolicy(reference, spec))  # A loaded student does without it.

    def label(observation: Nest) -> dict[str, Nest]:
        if teacher().has_memory:
            raise TroupeError(f"{reference} has a memory to reset, and a teacher must go by the observation alone.")
        return {LABEL: _within_bounds(spec, teacher()(observation)[0], np)}

    def act_with_room_for_a_label(step: PolicyInputs, config: DAggerConfig, networks: BCNetworks) -> Nest | Decision:
        action = act(step, config, networks)
        return action if step.explaining else Decision(action, {LABEL: spec.blank_action(len(step.rank))})

    return dataclasses.replace(student, policy=Policy(act_with_room_for_a_label, ["policy"], annotate=label))


def _taught_by_run(student: Agent, source: dict[str, Any], spec: EnvironmentSpec) -> Agent:
    """The learner holds a copy of the run's policy, and labels each batch that it draws."""
    run, config = load_config(source["config"], source["run"])
    teacher = make_agent(run.agent, config, spec, f"the teacher {source['run']}")
    if jax.tree.leaves(teacher.policy.initial_state):
        raise TroupeError(f"{source['run']} has a recurrent core, and a teacher must go by the observation alone.")

    def label(step: LossInputs[Transition], config: DAggerConfig, networks: BCNetworks) -> Prepared:
        params, one = {name: step.params[TEACHER + name] for name in teacher.policy.groups}, jnp.ones(())
        seen, start = step.raw_batch.observation, teacher.policy.initial_state
        action = decide(teacher, PolicyInputs(params, seen, start, step.key, one, one, step.weights, True)).action
        extras = {**(step.batch.extras or {}), LABEL: _within_bounds(spec, action, jnp)}
        return Prepared(step.batch._replace(extras=extras))

    groups = {TEACHER + name: Group(teacher.groups[name].init) for name in teacher.policy.groups}
    return student.extend(groups=groups, prepare=label)


def _within_bounds(spec: EnvironmentSpec, action: Nest, xp: Any) -> Nest:
    return map_spaces(lambda space, part: space.from_raw_action(space.to_raw_action(part, xp), xp), spec.action, action)

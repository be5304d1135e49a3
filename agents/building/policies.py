"""Turns an agent's policy function into the objects that act: in training, in evaluation, and after training."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...actors.compiled_policy import CompiledPolicy, Mode
from ...actors.game_policy import GamePolicy
from ...actors.policy import PolicyInputs
from ...actors.trained_policy import TrainedPolicy
from ...environments.games.joint import spec_of_agent
from ...environments.specs.spaces import Space, map_spaces
from ...environments.specs.spec import EnvironmentSpec
from ...learners.layout import Trees, Vectors, layouts_of, unflatten_all
from ...networks.precision import call_with_bfloat16_products
from ...networks.views import policy_view
from ...runtime.clocks import Stopwatch
from ..agent import Agent
from ..teams.fixed import alone

_PAST_ANY_WARM_UP = 1e12  # steps


def compile_policy(
    agent: Agent,
    spec: EnvironmentSpec,
    mode: Mode,
    rank: np.ndarray,
    seed: Sequence[int],
    stopwatch: Stopwatch | None = None,
    hidden: Mapping[str, Space] | None = None,
    debug: bool = False,
) -> CompiledPolicy:
    """Returns the agent's policy for a batch of `len(rank)` environments.

    `hidden` has the parts of the observation that the caller will not pass, because only a critic reads them. They are
    filled with zeros, since a policy function takes whole observations and may compute a value beside its action.
    """

    def act(step: PolicyInputs) -> Any:
        if hidden:
            zeros = map_spaces(lambda space: np.zeros((len(rank), *space.shape), space.observed_dtype), hidden)
            step = dataclasses.replace(step, observation=step.observation | zeros)
        if mode == "sampling":  # as the actor that explores least would at the end of training
            clock = {"env_steps": jnp.float32(_PAST_ANY_WARM_UP), "progress": jnp.float32(1)}
            step = dataclasses.replace(step, evaluating=False, rank=jnp.ones_like(step.rank), **clock)
        elif mode == "explaining":
            step = dataclasses.replace(step, evaluating=True, explaining=True)
        decide = functools.partial(agent.policy.act, step, agent.config, agent.networks)
        # A CPU would spend more on rounding the weights for each call than a few rows could save.
        if agent.config.products == "bfloat16" and jax.default_backend() != "cpu" and not debug:
            return call_with_bfloat16_products(decide, on_cpu=False)
        return decide()

    evaluating = mode in ("greedy", "sampling")  # which drops the extras
    annotate, stopwatch = agent.policy.annotate if mode == "exploring" else None, stopwatch or Stopwatch()
    return CompiledPolicy(act, agent.policy.initial_state, spec, rank, seed, evaluating, stopwatch, annotate, debug)


def deploy(agent: Agent, spec: EnvironmentSpec, vectors: Vectors, seed: int = 0) -> Any:
    """Returns the policy that users call: a `TrainedPolicy`, or for a game a `GamePolicy`.

    `vectors` must hold the groups that the policy needs. Any other group in it is kept too, if it has the right size.
    """
    layouts = layouts_of({name: group for name, group in agent.groups.items() if name in vectors})
    layouts = {name: each for name, each in layouts.items() if each.size == len(vectors[name])}
    params = unflatten_all(layouts, Vectors({name: vectors[name] for name in layouts}))
    if not spec.game:
        return _deploy_one(agent, spec, agent.config, params, seed)
    members: dict[str, TrainedPolicy] = {}
    fixed = {}
    for team in agent.networks.teams.values():
        own = Trees({name: params[team.prefix + name] for name in team.agent.groups if team.prefix + name in params})
        for name in team.team.agents:  # the game's config, since a team's own has its agents' ids among its keys
            members[name] = _deploy_one(team.member(name), team.team.own_spec, agent.config, own, seed)
    for names, player in agent.networks.fixed.values():
        for name in names:
            lone, own_spec = dataclasses.replace(agent, policy=alone(player, name, spec)), spec_of_agent(spec, name)
            fixed[name] = TrainedPolicy(own_spec, functools.partial(compile_policy, lone, own_spec), params, seed)
    first, *others = agent.networks.teams.values()
    return GamePolicy(spec.game, members, fixed, not (others or first.team.has_ids), first.searcher(params, seed))


def _deploy_one(agent: Agent, spec: EnvironmentSpec, config: Any, params: Trees, seed: int) -> TrainedPolicy:
    """The policy asks only for the parts of the observation that it reads. Its `value` still needs them all."""
    whole = TrainedPolicy(spec, functools.partial(compile_policy, agent, spec), params, seed)
    if (view := policy_view(spec, config)) is spec:
        return whole
    hidden = {key: part for key, part in spec.observation.items() if key not in view.observation}
    for_values = whole if hasattr(config, "value_keys") else None
    return TrainedPolicy(view, functools.partial(compile_policy, agent, view, hidden=hidden), params, seed, for_values)

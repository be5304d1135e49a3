"""Compares a policy's evaluation with random play, so that a run which has learned nothing can say so."""

import dataclasses
import math
from typing import Any

import numpy as np

from ...actors import Policy, PolicyInputs
from ...actors.evaluator import Evaluation, Evaluator
from ...actors.exploration import random_action
from ...agents.building.plan import Plan
from ...agents.teams.fixed import scripted_player
from ...environments.specs.spec import EnvironmentSpec


def can_be_compared(spec: EnvironmentSpec) -> bool:
    """Where agents may play against each other, their mean return says nothing of their skill."""
    game = spec.game
    return game is None or len(game.agents) == 1 or (len(game.teams) == 1 and not game.takes_turns)


def imitates(plan: Plan) -> bool:
    return bool(plan.run.expert) or not hasattr(plan.config, "discount")


def at_random(plan: Plan) -> Evaluator:
    """Returns an evaluator that takes uniformly random actions, among those that a mask allows. It needs no vectors."""
    spec = plan.spec

    def act(step: PolicyInputs, config: Any, networks: Any) -> Any:
        if spec.game:
            return scripted_player("random", spec.game.agents, spec).act(step)[0]
        return random_action(spec, step.observation, step.key)

    random = plan.with_agent(dataclasses.replace(plan.agent, policy=Policy(act, groups=[])), spec)
    return random.evaluator(max(plan.run.eval_episodes, 1))


def is_better(mean: float, std: float, episodes: int, other: Evaluation) -> bool:
    """Whether a mean return lies more than two standard errors above the other evaluation's."""
    variance = std**2 / max(episodes - 1, 1) + np.var(other.returns) / max(other.episodes - 1, 1)
    return bool(mean - other.mean_return > 2 * math.sqrt(variance))

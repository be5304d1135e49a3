"""Copies the parameters of each run that plays a fixed team, so that the new run never needs that run again."""

from ...agents.building.plan import Plan
from ...environments.games.joint import check_same_game
from ...learners import Learner
from ..results.loading import load


def take_fixed_teams(learner: Learner, plan: Plan) -> None:
    for team, given in plan.run.fixed_teams.items():
        if isinstance(given, dict):
            source, vectors = load(given["run"], "last")
            check_same_game(source.spec, plan.spec, given["run"])
            learner.set_params({f"{team}/fixed/{name}": tree for name, tree in source.unflatten(vectors).items()})

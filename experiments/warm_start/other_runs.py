"""Copies the parameters of each run that plays a fixed team or teaches, so that the new run never needs it again."""

from ...agents.building.plan import Plan
from ...agents.dagger import TEACHER
from ...configs.built_in.offline import DAggerConfig
from ...environments.games.joint import check_same_game
from ...learners import Learner
from ...runtime.errors import TroupeError
from ..results.loading import load


def take_fixed_teams(learner: Learner, plan: Plan) -> None:
    for team, given in plan.run.fixed_teams.items():
        if isinstance(given, dict):
            source, vectors = load(given["run"], "last")
            check_same_game(source.spec, plan.spec, given["run"])
            learner.set_params({f"{team}/fixed/{name}": tree for name, tree in source.unflatten(vectors).items()})


def take_teacher(learner: Learner, plan: Plan) -> None:
    if isinstance(plan.config, DAggerConfig) and isinstance(given := plan.config.teacher, dict):
        source, vectors = load(given["run"], "last")
        if difference := source.spec.difference(plan.spec, "the teacher's run", "this run"):
            raise TroupeError(
                f"{given['run']} cannot teach here: {difference}. Both need the same spaces. To hide a part of the "
                "observation from the student, name the others in --policy-keys."
            )
        learner.set_params({TEACHER + name: tree for name, tree in source.unflatten(vectors).items()})

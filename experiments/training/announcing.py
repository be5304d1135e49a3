"""Tells the user where and how a run is about to train."""

from collections.abc import Iterator

from ...agents.building.plan import Plan
from ...configs.layers import preset_for
from ...environments.games.teams import describe_teams
from ...replay import Table
from ...replay.device.table import DeviceTable
from ...runtime.errors import warn
from ..storage.run_folder import RunFolder


def announcement(
    plan: Plan, folder: RunFolder, table: Table, resumed_at: int | None, warm_start: str | None, starts_actors: bool
) -> Iterator[str]:
    run = plan.run
    verb = "Training" if resumed_at is None else f"Resuming at step {resumed_at:,}:"
    yield f"{verb} {run.agent} on {run.dataset or run.env}, in {folder.path}"
    yield f"The learner runs on {plan.step.devices.describe()}"
    if resumed_at is None and (preset := preset_for(run.agent, run.env, run.preset).file):
        yield f"Defaults are from {preset}" + (", which is not measured" if run.preset != "cpu" else "")
    if (game := plan.spec.game) and len(game.agents) > 1:
        yield f"Teams: {describe_teams(game.teams)}"
    if plan.traced_environment and plan.is_compiled:
        yield "Compiling the environment, replay and the learner into one program"
    elif plan.traced_environment:
        warn(f"{run.env} is written in JAX, but {plan.why_not_compiled} needs the host loop, which is slower.")
    if warm_start:
        yield warm_start
    if run.actor_threads or (isinstance(table, DeviceTable) and not plan.is_compiled):
        place = "on the learner's device" if isinstance(table, DeviceTable) else "in the host's memory"
        yield f"Replay is {place}" + (f". Actor threads: {run.actors}" if run.actors else "")
    elif run.actors:
        yield "Starting the actors" if starts_actors else f"Waiting for `troupe actor --replay {run.replay}`"

"""The loops of an actor and of the evaluator, each of which rebuilds the run's plan from the learner's description."""

import contextlib
import dataclasses
import math
import secrets
import time
from typing import Any

from ..actors import Actor, VariableClient
from ..actors.rollouts import Environments, open_for_rollouts
from ..actors.variables import RemoteVariables
from ..agents import Parts
from ..agents.building.plan import Plan
from ..configs.layers import load_config
from ..configs.settings import values_of
from ..configs.yaml_text import plain
from ..environments.games.rules import BrokenRuleError
from ..environments.host.calls import Call
from ..environments.specs.spec import EnvironmentSpec
from ..learners.peers import ALONE, Peers
from ..replay import Table, Transitions
from ..replay.reverb import messages
from ..replay.reverb.client import ServerUnreachableError
from ..runtime.errors import TroupeError
from ..runtime.seeds import Stream
from ..runtime.typed_json import decode
from ..runtime.xla.process import prepare_jax
from .run_connection import RunConnection

_TRANSITIONS_PER_WRITE = 32
_LONGEST_WAIT_FOR_A_REQUEST = 2.5


def describe_run(plan: Plan) -> dict[str, Any]:
    """Returns what another process needs to rebuild the plan, and to check that its own code gives the same shapes."""
    config = plain(values_of(plan.run, plan.config))
    return {"version": messages.version(), "config": config, "spec": plan.spec.to_json(), "shapes": _shapes(plan)}


def plan_from(description: dict[str, Any], peers: Peers = ALONE) -> Plan:
    run, config = load_config(description["config"], "the run's config")
    return Plan.of(run, config, EnvironmentSpec.from_json(description["spec"]), peers=peers)


def work(connection: RunConnection, slot: str) -> None:
    prepare_jax()
    plan = plan_from(connection.description)
    connection.allow_time_to_compile()
    try:
        _evaluate(connection, plan) if slot == messages.EVALUATOR else _act(connection, plan, int(slot))
    except BrokenRuleError as error:
        connection.tell(refusal=str(error))
        raise


def _act(connection: RunConnection, plan: Plan, index: int) -> None:
    run, seed = plan.run, secrets.randbits(32)  # fresh, so that a restarted actor does not repeat itself
    calls = _calls_after(connection, 0)
    connection.servers.check_labels()
    seeds = (run.seed, seed, Stream.ENVIRONMENT)
    environment = open_for_rollouts(run, plan.config.num_envs, seeds, plan.spec, calls=calls)
    with contextlib.closing(environment):
        _check_fit(connection.description["shapes"], _shapes(plan))
        with plan.tables.through(connection.servers, rate_limited=True) as table:
            source = RemoteVariables(connection.client, messages.PARAMETERS)
            variables = VariableClient(source, plan.layouts, run.seconds_between_fetches)
            actor = Parts(plan, connection.stopwatch).actor(
                variables, table, num_envs=environment.count, index=index, seed=seed, automatic=False
            )
            while not connection.is_over():
                try:
                    for call in _calls_after(connection, len(calls)):
                        environment.call(call)
                        calls.append(call)
                    _act_once(connection, actor, environment, table)
                except ServerUnreachableError:
                    with connection.waiting():  # it reconnects, or ends the run when its time is up
                        time.sleep(2 * messages.TICK_SECONDS)
                connection.is_rolling_out = False


def _calls_after(connection: RunConnection, made: int) -> list[Call]:
    """Returns the calls of the environments' methods that callbacks have asked for, after the first `made`."""
    latest = messages.receive(connection.client, messages.CALLS) if connection.status["calls"] > made else []
    return [Call(*decode(call)) for message in latest for call in message["calls"][made:]]


def _act_once(connection: RunConnection, actor: Actor, environment: Environments, table: Table) -> None:
    with connection.waiting():
        if not _may_act(connection, actor.variables, table.spec.on_policy):
            return

    def should_stop() -> bool:
        connection.env_steps = actor.env_steps
        return connection.is_over()

    items = math.ceil(_TRANSITIONS_PER_WRITE / environment.count) if isinstance(table.spec.items, Transitions) else 1
    if not actor.env_steps:
        connection.allow_time_to_compile()
    actor.roll_out(environment, max(actor.steps_until(items), 1), connection.status["env_steps"], should_stop)
    if finished := environment.take_finished():
        connection.tell(episodes=[(each.score, each.length, each.info) for each in finished])
    actor.flush()
    while not connection.is_over():
        with connection.waiting():
            if table.confirm(wait=2 * messages.TICK_SECONDS):
                break


def _may_act(connection: RunConnection, variables: VariableClient, on_policy: bool) -> bool:
    """Fetches the parameters. An on-policy actor acts only on the learner's request, with the version that it names."""
    if not on_policy:
        variables.update_if_due()
        return variables.version >= 0
    patience = min(2 * connection.status["tick"], _LONGEST_WAIT_FOR_A_REQUEST)
    if not (requests := messages.receive(connection.client, messages.ROLLOUT_REQUESTS, wait=patience)):
        return False
    connection.is_rolling_out = True
    variables.update()
    return requests[0]["version"] == variables.version


def _evaluate(connection: RunConnection, plan: Plan) -> None:
    evaluator, evaluated = plan.evaluator(plan.run.eval_episodes, stopwatch=connection.stopwatch), -1
    requests = VariableClient(RemoteVariables(connection.client, messages.EVALUATING), plan.layouts)

    def give_way(*_: Any) -> None:
        if connection.is_over():
            raise InterruptedError

    while not connection.is_over():
        with connection.waiting(), contextlib.suppress(ServerUnreachableError):
            time.sleep(2 * messages.TICK_SECONDS)
            requests.update()
        if requests.version != evaluated:
            connection.allow_time_to_compile()
            with contextlib.suppress(InterruptedError), connection.stopwatch.timing("evaluation"):
                evaluated, seed = requests.version, (plan.run.seed, Stream.EVALUATION, requests.version)
                result = evaluator(requests.held().vectors, seed, give_way)
                connection.env_steps += sum(result.lengths)
                connection.tell(evaluated=evaluated, evaluation=dataclasses.asdict(result))


def _shapes(plan: Plan) -> dict[str, Any]:
    parts = {f"policy's {group}": arrays for group, arrays in plan.describe_policy().items()}
    parts["item's"] = plan.tables.packer().describe()
    return {f"{part} {name}": shape for part, arrays in parts.items() for name, shape in arrays}


def _check_fit(theirs: dict[str, Any], ours: dict[str, Any]) -> None:
    for name in theirs | ours:
        if (one := theirs.get(name, "missing")) != (two := ours.get(name, "missing")):
            raise TroupeError(f"this actor does not fit the run: the {name} is {one} in the run, but {two} here.")

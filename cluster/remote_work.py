"""What an actor and an evaluator do in their own processes."""

import contextlib
import dataclasses
import math
import secrets
import time
from collections.abc import Iterator
from typing import Any

from ..actors import Actor, VariableClient
from ..actors.rollouts import Environments, open_for_rollouts
from ..actors.variables import RemoteVariables
from ..agents import Parts
from ..agents.blueprint import Blueprint
from ..configs.layers import load_config
from ..environments.calls import Call
from ..environments.spec import EnvironmentSpec
from ..replay import Table, Transitions
from ..replay.reverb import messages
from ..replay.reverb.client import ServerUnreachableError
from ..runtime.errors import TroupeError
from ..runtime.seeds import Stream
from ..runtime.typed_json import decode
from ..runtime.xla import prepare_jax
from . import control
from .link import Link
from .reaching import reach_servers

_TRANSITIONS_PER_WRITE = 32
_LONGEST_SECONDS_FOR_A_TICKET = 2.5  # that an actor waits in one call


def work(link: Link, slot: str) -> None:
    prepare_jax()
    run, config = load_config(link.description["config"], "the run's config")
    blueprint = Blueprint(run, config, EnvironmentSpec.from_json(link.description["spec"]))
    link.stopwatch = blueprint.stopwatch
    link.allow_time(compiling=True)
    _evaluate(link, blueprint) if slot == control.EVALUATOR else _act(link, blueprint, int(slot))


def _act(link: Link, blueprint: Blueprint, index: int) -> None:
    run, seed = blueprint.run, secrets.randbits(32)  # fresh, so that a restarted actor does not repeat itself
    calls = _calls_after(link, 0)
    link.servers = reach_servers(link.addresses, link.description["shards"], run.timeout, link.client.key)
    environment = open_for_rollouts(
        run, blueprint.config.num_envs, (run.seed, seed, Stream.ENVIRONMENT), blueprint.spec, calls=calls
    )
    with contextlib.closing(environment):
        _check_fit(link, blueprint)
        with blueprint.tables.through(link.servers, rate_limited=True) as table:
            source = RemoteVariables(link.client, messages.PARAMETERS)
            variables = VariableClient(source, blueprint.layouts, run.seconds_between_fetches)
            actor = Parts(blueprint).actor(
                variables, table, num_envs=environment.count, index=index, seed=seed, automatic=False
            )
            while not link.is_over():
                try:
                    for call in _calls_after(link, len(calls)):
                        environment.call(call)
                        calls.append(call)
                    _act_once(link, actor, environment, table)
                except ServerUnreachableError:
                    with _waiting(link):  # the link reconnects, or ends the run when its time is up
                        time.sleep(2 * control.TICK_SECONDS)
                link.is_rolling_out = False


def _calls_after(link: Link, made: int) -> list[Call]:
    """The calls of the environments' methods that callbacks have asked for, but for the first `made`."""
    latest = messages.receive(link.client, control.CALLS) if link.status["calls"] > made else []
    return [Call(*decode(call)) for message in latest for call in message["calls"][made:]]


def _act_once(link: Link, actor: Actor, environment: Environments, table: Table) -> None:
    with _waiting(link):
        patience = min(2 * link.status["tick"], _LONGEST_SECONDS_FOR_A_TICKET)
        tickets = messages.receive(link.client, control.TICKETS, wait=patience) if table.spec.on_policy else []
        if table.spec.on_policy and not tickets:
            return
        link.is_rolling_out = table.spec.on_policy
        actor.variables.update() if tickets else actor.variables.update_if_due()
    if actor.variables.version < 0 or any(ticket["version"] != actor.variables.version for ticket in tickets):
        return

    def should_stop() -> bool:
        link.env_steps = actor.env_steps
        return link.is_over()

    items = math.ceil(_TRANSITIONS_PER_WRITE / environment.count) if isinstance(table.spec.items, Transitions) else 1
    if not actor.env_steps:
        link.allow_time(compiling=True)
    actor.roll_out(environment, max(actor.steps_until(items), 1), link.status["env_steps"], should_stop)
    if finished := environment.take_finished():
        link.tell(episodes=[(each.score, each.length, each.info) for each in finished])
    actor.flush()
    while not link.is_over():
        with _waiting(link):
            if table.confirm(wait=2 * control.TICK_SECONDS):
                break


def _evaluate(link: Link, blueprint: Blueprint) -> None:
    evaluator, evaluated = blueprint.evaluator(blueprint.run.eval_episodes), -1
    requests = VariableClient(RemoteVariables(link.client, control.EVALUATING), blueprint.layouts)

    def give_way(*_: Any) -> None:
        if link.is_over():
            raise InterruptedError

    while not link.is_over():
        with _waiting(link), contextlib.suppress(ServerUnreachableError):
            time.sleep(2 * control.TICK_SECONDS)
            requests.update()
        if requests.version != evaluated:
            link.allow_time(compiling=True)
            with contextlib.suppress(InterruptedError), link.stopwatch.timing("evaluation"):
                evaluated, seed = requests.version, (blueprint.run.seed, Stream.EVALUATION, requests.version)
                result = evaluator(requests.held().vectors, seed, give_way)
                link.env_steps += sum(result.lengths)
                link.tell(evaluated=evaluated, evaluation=dataclasses.asdict(result))


@contextlib.contextmanager
def _waiting(link: Link) -> Iterator[None]:
    """Time spent on the server or the learner, which is never a hang of the environment."""
    began = time.monotonic()
    link.allow_time()
    try:
        yield
    finally:
        link.waited += time.monotonic() - began
        link.is_over()


def _check_fit(link: Link, blueprint: Blueprint) -> None:
    for name, ours in (("policy", blueprint.describe_policy()), ("item", {"": blueprint.tables.packer().describe()})):
        theirs = link.description[name]
        for group in theirs | ours:
            one, two = dict(theirs.get(group, [])), dict(ours.get(group, []))
            for key in one | two:
                if one.get(key) != two.get(key):
                    raise TroupeError(
                        f"this actor does not fit the run: the {name}'s {key} is {one.get(key, 'missing')} in the "
                        f"run, but {two.get(key, 'missing')} here."
                    )

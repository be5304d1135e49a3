"""What an actor and an evaluator do in their own processes."""

import contextlib
import math
import secrets
import time
from collections.abc import Iterator
from typing import Any

from ..actors.actor import Actor
from ..agents.parts import Blueprint
from ..configs.layers import load_config
from ..environments.spaces import EnvironmentSpec
from ..experiments.evaluation import Evaluator
from ..learners.devices import configure_jax
from ..replay.packing import Packer
from ..replay.reverb.client import ServerUnreachableError
from ..replay.reverb.writer import Writer
from ..replay.tables import Transitions
from ..runtime.errors import TroupeError
from ..runtime.seeds import Stream
from . import control
from .link import Link

_TRANSITIONS_PER_WRITE = 32


def act(link: Link, index: int) -> None:
    blueprint = _blueprint(link)
    # Fresh, so that a restarted or resumed actor does not repeat itself.
    seed = (blueprint.run.seed, secrets.randbits(32))
    environment = blueprint.acting_environment((*seed, Stream.ENVIRONMENT))
    with contextlib.closing(environment):
        packer = blueprint.packer()
        _check_fit(link, blueprint, environment.spec, packer)
        source = control.RemoteVariables(link.client, control.ACTING, _sizes(blueprint))
        actor = blueprint.actor(environment, source, (*seed, Stream.POLICY), index)
        while not link.is_over():
            try:
                with contextlib.closing(Writer(link.client, packer)) as writer:
                    while not link.is_over():
                        _act_once(link, blueprint, actor, writer)
            except ServerUnreachableError:
                link.is_rolling_out = False
                with _waiting(link):  # the link reconnects, or ends the run when its time is up
                    time.sleep(2 * control.TICK_SECONDS)


def _act_once(link: Link, blueprint: Blueprint, actor: Actor, writer: Writer) -> None:
    table, width = blueprint.agent.table, actor.environment.count
    with _waiting(link):
        tickets = control.receive(link.client, control.TICKETS) if table.on_policy else []
        if table.on_policy and not tickets:
            return
        link.is_rolling_out = table.on_policy
        actor.variables.update()
    if actor.variables.version < 0 or any(ticket["version"] != actor.variables.version for ticket in tickets):
        link.is_rolling_out = False
        return

    def should_stop() -> bool:
        link.env_steps = actor.env_steps
        return link.is_over()

    items_each = math.ceil(_TRANSITIONS_PER_WRITE / width) if isinstance(table.items, Transitions) else 1
    if not actor.env_steps:
        link.allow_time(compiling=True)
    items = actor.run(actor.adder.steps_until(items_each), link.status["env_steps"], blueprint.run.steps, should_stop)
    if finished := actor.environment.take_finished():
        link.tell(episodes=[episode[1:] for episode in finished])
    if items is not None:
        writer.write(items, link.status["max_priority"])
    while not link.is_over():
        with _waiting(link):
            if writer.flush(timeout=2 * control.TICK_SECONDS):
                break
    link.is_rolling_out = False


def evaluate(link: Link) -> None:
    blueprint = _blueprint(link)
    evaluator, version = Evaluator(blueprint, blueprint.run.eval_episodes), -1
    source = control.RemoteVariables(link.client, control.EVALUATING, _sizes(blueprint))

    def give_way(*_: Any) -> None:
        if link.is_over():
            raise InterruptedError

    while not link.is_over():
        snapshot = None
        with _waiting(link), contextlib.suppress(ServerUnreachableError):
            time.sleep(2 * control.TICK_SECONDS)
            snapshot = source.newer_than(version)
        if snapshot:
            link.allow_time(compiling=True)
            with contextlib.suppress(InterruptedError):
                version = snapshot.version
                result = evaluator(snapshot.vectors, (blueprint.run.seed, Stream.EVALUATION, version), give_way)
                link.env_steps += sum(result.lengths)
                link.tell(evaluated=version, returns=result.returns, lengths=result.lengths)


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


def _blueprint(link: Link) -> Blueprint:
    configure_jax(cpu_only=True)
    run, config = load_config(link.description["config"], "the run's config")
    blueprint = Blueprint(run, config, EnvironmentSpec.from_json(link.description["spec"]))
    link.allow_time(compiling=True)
    return blueprint


def _sizes(blueprint: Blueprint) -> dict[str, int]:
    return {name: layout.size for name, layout in blueprint.layouts.items()}


def _check_fit(link: Link, blueprint: Blueprint, spec: EnvironmentSpec, packer: Packer) -> None:
    if difference := blueprint.spec.difference(spec, "the run", "this actor"):
        raise TroupeError(f"this actor does not fit the run: {difference}.")
    for name, ours in (("policy", blueprint.describe_policy()), ("item", {"": packer.describe()})):
        theirs = link.description[name]
        for group in theirs | ours:
            one, two = dict(theirs.get(group, [])), dict(ours.get(group, []))
            for key in one | two:
                if one.get(key) != two.get(key):
                    raise TroupeError(
                        f"this actor does not fit the run: the {name}'s {key} is {one.get(key, 'missing')} in the "
                        f"run, but {two.get(key, 'missing')} here."
                    )

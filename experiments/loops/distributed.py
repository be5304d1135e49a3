"""The learner's loop in a distributed run. It learns from what the actors send, and publishes its parameters."""

import collections
import contextlib
import functools
import math
import time
from collections.abc import Sequence
from typing import Any

from ...actors.evaluator import Evaluation
from ...agents import Parts
from ...cluster.coordinator import Coordinator
from ...cluster.followers import Followers
from ...cluster.remote_work import describe_run
from ...cluster.supervisor import Supervisor
from ...environments.host.batched import BatchedEnvironment
from ...environments.host.calls import Call
from ...environments.opening import open_environment
from ...learners import Learner
from ...learners.feed import Feed
from ...learners.snapshots import Snapshot
from ...replay.reverb import messages
from ...replay.reverb.client import ServerUnreachableError
from ...replay.table_specs import MAIN
from ...runtime.errors import TroupeError
from ...runtime.interrupts import Interrupts
from ...runtime.typed_json import encode
from ..distributed.services import ServerRestarter, Services
from .loop import Loop, Report
from .waits import Waits

_SECONDS_FOR_LAST_REPORTS = 1.5
_SECONDS_WITHOUT_ACTORS = 600.0


class Distributed(Loop):
    """Entering it starts the actors and the evaluator, and leaving it ends them."""

    def __init__(
        self,
        parts: Parts,
        learner: Learner,
        restarter: ServerRestarter,
        services: Services,
        interrupts: Interrupts,
        env_steps: int,
        calls: Sequence[Call],
    ) -> None:
        assert isinstance(learner.feed, Feed)
        self._plan, self._run, self._services, self._interrupts = parts.plan, parts.plan.run, services, interrupts
        self._learner, self._feed, self._table = learner, learner.feed, learner.feed.table
        self._restarter, self._servers, self._client = restarter, restarter.servers, restarter.servers.control
        self._calls, self._steps_before, self._stopwatch = list(calls), env_steps, parts.stopwatch
        self._rehearsal: BatchedEnvironment | None = None
        self._evaluating: Snapshot | None = None
        self._waited, self._totals, self._waits = 0.0, dict[str, float](), Waits()
        self._began, self._had_actors_at, self._watched_at = time.monotonic(), 0.0, 0.0
        self._description = describe_run(parts.plan) | {"shards": [each.address for each in self._servers.shards]}

    def __enter__(self) -> "Distributed":
        run, self._is_described = self._run, False
        self._ratio_from = self._counts_at_start()
        self._followers = Followers(self._services.learner_group, self._learner, self._description)
        with contextlib.ExitStack() as closing:
            coordinator = Coordinator(self._servers, run.actors, {"env_steps": self._steps_before, "calls": 0})
            self._coordinator = closing.enter_context(contextlib.closing(coordinator))
            self._describe()
            slots = [str(index) for index in range(run.actors)] if self._services.starts_actors else []
            slots += [messages.EVALUATOR] if run.eval_period else []
            start = functools.partial(self._services.start_role, self._client.address)
            self._supervisor = closing.enter_context(contextlib.closing(Supervisor(start, slots, run, coordinator)))
            self._learner.warm_up()  # while the others start
            self._closing = closing.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        is_fault = isinstance(error, Exception)
        self._coordinator.announce("failed" if is_fault else "stopped", str(error) if is_fault else "")
        self._closing.close()

    @property
    def saves_replay(self) -> bool:
        """A queue is not saved, since its items would be too old by the time the actors are up again."""
        return not self._table.pace.consumes

    def round(self, env_steps: int) -> Report:
        learner, began, wait = self._learner, time.monotonic(), 2 * messages.TICK_SECONDS
        self._watch()
        try:
            self._describe()
            if self._table.spec.on_policy:
                learner.publish()
                if (missing := self._followers.inserts_missing(wait)) is not None:
                    rollouts = math.ceil((learner.inserts_missing() + missing) / self._plan.config.num_envs)
                    self._coordinator.request_rollouts(learner.steps, rollouts)
            is_ready = learner.can_step(wait) and self._followers.are_ready(wait)
            self._waited += time.monotonic() - began
            if is_ready:
                with self._interrupts.patient():
                    self._followers.update(env_steps)
        except ServerUnreachableError:  # `_watch` restarts the server, or ends the run when its time is up
            time.sleep(messages.TICK_SECONDS)
        return self._report()

    def evaluate_elsewhere(self, snapshot: Snapshot) -> bool:
        """The evaluation is skipped while the evaluator is still busy with the last one."""
        if self._evaluating is None:
            with contextlib.suppress(ServerUnreachableError):
                request = Snapshot(snapshot.version, self._plan.for_policy(snapshot.vectors))
                self._client.put(messages.EVALUATING, request.to_bytes())
                self._evaluating = snapshot
        return True

    def call_environments(self, call: Call) -> None:
        """Tries the call here first. One that fails would otherwise be saved, and fail every actor of every resume."""
        if self._rehearsal is None:
            self._rehearsal = open_environment(self._run, 1, [0], self._plan.spec, calls=self._calls)
            self._closing.callback(self._rehearsal.close)
        self._rehearsal.call(call)
        self._calls.append(call)

    def metrics(self) -> dict[str, float]:
        coordinator, feed, shards = self._coordinator, self._feed, self._coordinator.shards
        totals = {"seconds": time.monotonic() - self._began, "waited": self._waited}
        totals |= {"drawn": feed.drawn, "lag": feed.total_lag}
        for role in ("actors", "evaluator"):
            for name in ("env_steps", "seconds", "waited"):
                totals[f"{role}/{name}"] = sum(getattr(each, name) for each in coordinator.members(role == "evaluator"))
        change, self._totals = {name: total - self._totals.get(name, 0) for name, total in totals.items()}, totals
        acting = sum(
            (collections.Counter(each.spent) for each in coordinator.members(False)), collections.Counter[str]()
        )
        inserts_before, drawn_before = self._ratio_from
        inserted = sum(shard.limiter.inserts.completed for shard in shards) - inserts_before
        ratios = {
            "learner/waiting_share": (change["waited"], change["seconds"]),
            "actors/steps_per_second": (change["actors/env_steps"], change["seconds"]),
            "actors/waiting_share": (change["actors/waited"], change["actors/seconds"]),
            "evaluator/steps_per_second": (change["evaluator/env_steps"], change["seconds"]),
            "evaluator/waiting_share": (change["evaluator/waited"], change["evaluator/seconds"]),
            "replay/policy_lag": (change["lag"], change["drawn"]),
            "replay/samples_per_insert": ((feed.drawn - drawn_before) * self._run.learners, inserted),
        }
        means = {name: above / below for name, (above, below) in ratios.items() if below > 0}
        # A wait is reported when it ends, so it may have begun before this row's seconds did.
        means |= {name: min(each, 1.0) for name, each in means.items() if name.endswith("waiting_share")}
        return means | {
            "replay/size": sum(shard.size for shard in shards),
            "replay/restarts": self._restarter.restarts,
            "replay/dropped_items": self._learner.dropped_items + self._followers.dropped_items,
            "actors/connected": len(coordinator.present(self._client.timeout, evaluator=False)),
            "actors/restarts": self._supervisor.restarts,
            **self._waits.shares(acting, self._stopwatch.read(), totals["actors/waited"]),
        }

    def seconds_elsewhere(self) -> list[dict[str, float]]:
        return [member.spent for member in self._coordinator.members()]

    def stop(self) -> Report:
        """Lets the actors go, and counts their last steps. A server run by hand stays until the last checkpoint."""
        self._coordinator.announce("stopped" if self._interrupts.received else "finished")
        patience = _SECONDS_FOR_LAST_REPORTS + self._coordinator.tick
        deadline = time.monotonic() + patience
        while self._coordinator.present(patience) and time.monotonic() < deadline:
            time.sleep(messages.TICK_SECONDS / 2)
        return self._report()

    def _describe(self) -> None:
        """Puts on the server whatever the other roles need and it lacks."""
        if not self._is_described:
            messages.send(self._client, messages.RUN, self._description)
            self._learner.publish()
            self._is_described = True
        if self._coordinator.status["calls"] < len(self._calls):
            messages.send(self._client, messages.CALLS, {"calls": [encode(tuple(call)) for call in self._calls]})
            self._coordinator.status["calls"] = len(self._calls)

    def _watch(self) -> None:
        """Checks on every other process, at most once a tick."""
        coordinator = self._coordinator
        if (now := coordinator.clock.now()) - self._watched_at < messages.TICK_SECONDS:
            return
        self._watched_at = now
        self._followers.check()
        self._restart_servers() if coordinator.silent_shards else self._supervisor.check()
        coordinator.check()
        if coordinator.present(self._client.timeout, evaluator=False):
            self._had_actors_at = now
        elif now - self._had_actors_at > _SECONDS_WITHOUT_ACTORS:
            raise TroupeError(f"no actor has been in touch for {_SECONDS_WITHOUT_ACTORS:g} s. Start some, and resume.")

    def _restart_servers(self) -> None:
        with contextlib.suppress(ServerUnreachableError):  # it has gone again, which the next check finds
            if self._restarter.restart_lost(held=sum(shard.size for shard in self._coordinator.shards)):
                self._is_described, self._coordinator.status["calls"], self._evaluating = False, 0, None
                self._ratio_from = self._counts_at_start()
                self._coordinator.expect_servers_again()
                self._supervisor.excuse_all()

    def _counts_at_start(self) -> tuple[int, int]:
        """Returns the inserts and draws from which samples per insert are counted. A restored server has its own."""
        shards = self._servers.each(lambda client: client.table(MAIN))
        still_to_fill = max(self._table.pace.min_size - sum(shard.size for shard in shards), 0)
        return sum(shard.limiter.inserts.completed for shard in shards) + still_to_fill, self._feed.drawn

    def _report(self) -> Report:
        events, status = self._coordinator.events, self._coordinator.status
        before, status["env_steps"] = status["env_steps"], self._steps_before + self._coordinator.actors_steps
        episodes, evaluations = list[Any](), []
        while not events.empty():
            slot, event = events.get()
            episodes += event.get("episodes", ())
            if "refusal" in event:
                raise TroupeError(event["refusal"])
            if "error" in event:
                self._supervisor.note_error(slot, event["error"])
            if self._evaluating and event.get("evaluated") == self._evaluating.version:
                evaluation = Evaluation(**event["evaluation"] | {"checkpoint_steps": self._evaluating.version})
                evaluations.append((evaluation, self._evaluating.vectors))
                self._evaluating = None
        return Report(status["env_steps"] - before, episodes, evaluations)

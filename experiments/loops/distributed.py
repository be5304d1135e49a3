"""The learner of a distributed run: it learns from what actors send, and publishes what it learns."""

import contextlib
import time
from collections.abc import Sequence
from typing import Any

from ...actors.evaluator import Evaluation
from ...agents import Parts
from ...cluster import control
from ...cluster.coordinator import Coordinator
from ...cluster.launchers import Launcher, LocalLauncher
from ...cluster.ray_launcher import RayLauncher
from ...cluster.supervisor import Supervisor
from ...cluster.tickets import Tickets
from ...configs.settings import values_of
from ...configs.yaml_text import plain
from ...environments.batched import BatchedEnvironment
from ...environments.calls import Call
from ...environments.opening import open_environment
from ...learners import Learner
from ...learners.snapshots import Snapshot
from ...replay import Table
from ...replay.reverb import messages
from ...replay.reverb.client import ServerUnreachableError
from ...replay.reverb.hosts import Host
from ...replay.table_specs import MAIN
from ...runtime.errors import TroupeError
from ...runtime.interrupts import Interrupts
from .loop import Loop, Report

_SECONDS_FOR_LAST_REPORTS = 1.5
_SECONDS_WITHOUT_ACTORS = 600.0


class Distributed(Loop):
    def __init__(
        self,
        parts: Parts,
        learner: Learner,
        table: Table,
        host: Host,
        interrupts: Interrupts,
        env_steps: int,
        starts_actors: bool,
        calls: Sequence[Call],
    ) -> None:
        self._calls, self._calls_sent = list(calls), 0
        self._rehearsal: BatchedEnvironment | None = None
        self._blueprint, self._run = parts.blueprint, parts.blueprint.run
        self._learner, self._table, self._host, self._interrupts = learner, table, host, interrupts
        self._client, self._starts_actors = host.client, starts_actors
        self.saves_replay = not table.pace.consumes  # a queue's items would be too old by the time actors are up
        self._steps_before = self._env_steps = env_steps
        self._evaluating: Snapshot | None = None
        self._waited, self._totals = 0.0, dict[str, float]()
        self._began, self._had_actors_at = time.monotonic(), 0.0
        self._closing = contextlib.ExitStack()

    def __enter__(self) -> "Distributed":
        run, blueprint = self._run, self._blueprint
        description = {
            "version": messages.version(),
            "config": plain(values_of(run) | values_of(blueprint.config)),
            "spec": blueprint.spec.to_json(),
            "policy": blueprint.describe_policy(),
            "item": {"": self._table.packer.describe()},
        }
        messages.send(self._client, control.RUN, description)
        self._learner.publish()
        self._send_calls()
        with contextlib.ExitStack() as closing:
            self._coordinator = Coordinator(
                self._client, lambda: {"env_steps": self._env_steps, "calls": self._calls_sent}
            )
            closing.callback(self._coordinator.close)
            self._tickets = Tickets(self._client, self._coordinator, blueprint.config.num_envs)
            slots = [str(index) for index in range(run.actors)] if self._starts_actors else []
            slots += [control.EVALUATOR] if run.eval_period else []
            launcher = self._launch(slots)
            closing.callback(launcher.close)
            self._supervisor = Supervisor(launcher, slots, run, self._coordinator)
            self._closing = closing.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        is_fault = isinstance(error, Exception)
        self._coordinator.announce("failed" if is_fault else "stopped", str(error) if is_fault else "")
        self._closing.close()

    def round(self, env_steps: int) -> Report:
        learner, began = self._learner, time.monotonic()
        self._watch()
        try:
            self._send_calls()
            if self._table.spec.on_policy:
                learner.publish()
                self._tickets.issue(learner.steps, learner.inserts_missing())
            is_ready = learner.can_step(wait=2 * control.TICK_SECONDS)
            self._waited += time.monotonic() - began
            if is_ready:
                with self._interrupts.patient():
                    learner.update(env_steps)
        except ServerUnreachableError:  # the coordinator reconnects, or ends the run when its time is up
            time.sleep(control.TICK_SECONDS)
        return self._report()

    def evaluate_elsewhere(self, snapshot: Snapshot) -> bool:
        """Skipped while the evaluator is still busy with the last request."""
        if self._evaluating is None:
            with contextlib.suppress(ServerUnreachableError):
                request = Snapshot(snapshot.version, self._blueprint.for_policy(snapshot.vectors))
                self._client.put(control.EVALUATING, request.to_bytes())
                self._evaluating = snapshot
        return True

    def call_environments(self, call: Call) -> None:
        """Tried here first. A call that fails would otherwise be saved, and fail every actor of every resume."""
        if self._rehearsal is None:
            self._rehearsal = open_environment(self._run, 1, [0], self._blueprint.spec, calls=self._calls)
            self._closing.callback(self._rehearsal.close)
        self._rehearsal.call(call)
        self._calls.append(call)

    def metrics(self) -> dict[str, float]:
        coordinator, feed, items = self._coordinator, self._learner.feed, self._coordinator.tables[MAIN]
        totals = {
            "seconds": time.monotonic() - self._began,
            "waited": self._waited,
            "drawn": feed.drawn,
            "lag": feed.total_lag,
        }
        for role in ("actors", "evaluator"):
            for name in ("env_steps", "seconds", "waited"):
                totals[f"{role}/{name}"] = sum(getattr(each, name) for each in coordinator.members(role == "evaluator"))
        change = {name: total - self._totals.get(name, 0) for name, total in totals.items()}
        self._totals = totals
        inserted = items.limiter.inserts.completed - self._table.pace.min_size
        ratios = {
            "learner/waiting_share": (change["waited"], change["seconds"]),
            "actors/steps_per_second": (change["actors/env_steps"], change["seconds"]),
            "actors/waiting_share": (change["actors/waited"], change["actors/seconds"]),
            "evaluator/steps_per_second": (change["evaluator/env_steps"], change["seconds"]),
            "evaluator/waiting_share": (change["evaluator/waited"], change["evaluator/seconds"]),
            "replay/policy_lag": (change["lag"], change["drawn"]),
            "replay/samples_per_insert": (items.limiter.samples.completed, inserted),
        }
        return {name: above / below for name, (above, below) in ratios.items() if below > 0} | {
            "replay/size": items.size,
            "replay/dropped_items": self._learner.dropped_items,
            "actors/connected": len(coordinator.present(self._client.timeout, evaluator=False)),
            "actors/restarts": self._supervisor.restarts,
        }

    def stop(self) -> Report:
        """Let the actors go, and count their last steps. A server run by hand stays until the last checkpoint."""
        self._coordinator.announce("stopped" if self._interrupts.received else "finished")
        deadline = time.monotonic() + _SECONDS_FOR_LAST_REPORTS
        while self._coordinator.present(_SECONDS_FOR_LAST_REPORTS) and time.monotonic() < deadline:
            time.sleep(control.TICK_SECONDS / 2)
        return self._report()

    def _send_calls(self) -> None:
        if self._calls_sent < len(self._calls):
            messages.send(self._client, control.CALLS, {"calls": self._calls})
            self._calls_sent = len(self._calls)

    def _launch(self, slots: list[str]) -> Launcher:
        address = self._client.address
        if self._run.launcher == "ray" and self._starts_actors:
            return RayLauncher(address, slots, self._run, lambda slot: len(self._coordinator.in_slot(slot)))
        return LocalLauncher(address, slots, self._run.env_timeout)

    def _watch(self) -> None:
        self._host.check()
        if self._coordinator.failure:
            raise self._coordinator.failure
        self._supervisor.check()
        now = self._coordinator.clock.now()
        if self._coordinator.present(self._client.timeout, evaluator=False):
            self._had_actors_at = now
        elif now - self._had_actors_at > _SECONDS_WITHOUT_ACTORS:
            raise TroupeError(f"no actor has been in touch for {_SECONDS_WITHOUT_ACTORS:g} s. Start some, and resume.")

    def _report(self) -> Report:
        events, before = self._coordinator.events, self._env_steps
        self._env_steps = self._steps_before + sum(
            each.env_steps for each in self._coordinator.members(evaluator=False)
        )
        episodes: list[Any] = []
        evaluations = []
        while not events.empty():
            slot, event = events.get()
            episodes += event.get("episodes", ())
            if "error" in event:
                self._supervisor.note_error(slot, event["error"])
            if self._evaluating and event.get("evaluated") == self._evaluating.version:
                evaluations.append(
                    (Evaluation(event["returns"], event["lengths"], event.get("info", ())), self._evaluating.vectors)
                )
                self._evaluating = None
        return Report(self._env_steps - before, episodes, evaluations)

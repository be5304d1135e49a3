"""The learner of a distributed run: it learns from what actors send, and publishes what it learns."""

import contextlib
import time
from pathlib import Path
from typing import Any

from ...actors.evaluator import Evaluation
from ...actors.variables import Snapshot
from ...cluster import control
from ...cluster.coordinator import Coordinator
from ...cluster.launchers import Launcher, LocalLauncher
from ...cluster.ray_launcher import RayLauncher
from ...cluster.roles import EVALUATOR
from ...cluster.supervisor import Supervisor
from ...cluster.tickets import Feed
from ...configs.settings import values_of
from ...configs.yaml_text import plain
from ...replay.packing import Packer
from ...replay.reverb.client import ServerUnreachableError
from ...replay.reverb.server import ITEMS, Server
from ...replay.reverb.table import ReverbTable
from ...replay.tables import Queue
from ...runtime.errors import TroupeError
from ..training import Training

_SECONDS_FOR_LAST_REPORTS = 1.5
_SECONDS_WITHOUT_ACTORS = 600.0


class Distributed:
    def __init__(self, training: Training, packer: Packer, server: Server | None, starts_actors: bool) -> None:
        assert isinstance(training.table, ReverbTable)
        self._training, self._table, self._client = training, training.table, training.table.client
        self._packer, self._server, self._starts_actors = packer, server, starts_actors
        self._steps_before = training.counters.env_steps
        self._published = -1
        self._evaluating: Snapshot | None = None
        self._waited, self._totals = 0.0, dict[str, float]()
        self._began = self._had_actors_at = time.monotonic()
        self._closing = contextlib.ExitStack()

    def __enter__(self) -> "Distributed":
        training, run, blueprint = self._training, self._training.run, self._training.blueprint
        description = {
            "version": control.version(),
            "config": plain(values_of(run) | values_of(blueprint.config)),
            "spec": blueprint.spec.to_json(),
            "policy": blueprint.describe_policy(),
            "item": {"": self._packer.describe()},
        }
        control.send(self._client, control.RUN, description)
        self._publish()
        with contextlib.ExitStack() as closing:
            self._coordinator = Coordinator(self._client, self._status)
            closing.callback(self._coordinator.close)
            self._feed = Feed(training, self._client, self._table.reader, self._packer, self._coordinator)
            closing.callback(self._feed.close)
            slots = [str(index) for index in range(run.actors)] if self._starts_actors else []
            slots += [EVALUATOR] if run.eval_every != 0 else []
            launcher: Launcher
            if run.launcher == "ray" and self._starts_actors:
                launcher = RayLauncher(
                    self._client.address, slots, run, lambda slot: len(self._coordinator.in_slot(slot))
                )
            else:
                launcher = LocalLauncher(self._client.address, slots, run.max_restarts)
            closing.callback(launcher.close)
            self._supervisor = Supervisor(launcher, slots, run, self._coordinator)
            self._closing = closing.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        is_fault = isinstance(error, Exception)
        self._coordinator.announce("failed" if is_fault else "stopped", str(error) if is_fault else "")
        self._closing.close()

    def is_finished(self) -> bool:
        return self._training.steps >= self._training.run.steps

    def round(self) -> None:
        training, began = self._training, time.monotonic()
        self._watch()
        try:
            self._publish()
            sample = self._feed.next()
            self._waited += time.monotonic() - began
            if sample:
                training.learn(sample, training.progress)
        except ServerUnreachableError:  # the coordinator reconnects, or ends the run when its time is up
            self._feed.close()
            time.sleep(control.TICK_SECONDS)
        self._take_reports()

    def evaluate(self) -> None:
        """Skipped while the evaluator is still busy with the last request."""
        if self._evaluating is None:
            snapshot = Snapshot(self._training.steps, self._training.evaluation_params())
            with contextlib.suppress(ServerUnreachableError):
                self._client.put(control.EVALUATING, snapshot.to_bytes())
                self._evaluating = snapshot

    def metrics(self) -> dict[str, float]:
        coordinator, feed, items = self._coordinator, self._feed, self._coordinator.tables[ITEMS]
        totals = {
            "seconds": time.monotonic() - self._began,
            "waited": self._waited,
            "sampled": feed.sampled,
            "lag": feed.total_lag,
        }
        for role in ("actors", "evaluator"):
            for name in ("env_steps", "seconds", "waited"):
                totals[f"{role}/{name}"] = sum(getattr(each, name) for each in coordinator.members(role == "evaluator"))
        change = {name: total - self._totals.get(name, 0) for name, total in totals.items()}
        self._totals = totals
        inserted = items.limiter.inserts.completed - getattr(
            self._training.blueprint.agent.table.sampling, "min_size", 0
        )
        ratios = {
            "learner/waiting_share": (change["waited"], change["seconds"]),
            "actors/steps_per_second": (change["actors/env_steps"], change["seconds"]),
            "actors/waiting_share": (change["actors/waited"], change["actors/seconds"]),
            "evaluator/steps_per_second": (change["evaluator/env_steps"], change["seconds"]),
            "evaluator/waiting_share": (change["evaluator/waited"], change["evaluator/seconds"]),
            "replay/policy_lag": (change["lag"], change["sampled"]),
            "replay/samples_per_insert": (items.limiter.samples.completed, inserted),
        }
        return {name: above / below for name, (above, below) in ratios.items() if below > 0} | {
            "replay/size": items.size,
            "replay/dropped_items": feed.dropped,
            "actors/connected": len(coordinator.present(self._client.timeout, evaluator=False)),
            "actors/restarts": self._supervisor.restarts,
        }

    def stop(self) -> None:
        """Let the actors go, and count their last steps. A server run by hand stays until the last checkpoint."""
        self._coordinator.announce("stopped" if self._training.interrupts.received else "finished")
        deadline = time.monotonic() + _SECONDS_FOR_LAST_REPORTS
        while self._coordinator.present(_SECONDS_FOR_LAST_REPORTS) and time.monotonic() < deadline:
            time.sleep(control.TICK_SECONDS / 2)
        self._take_reports()

    def state(self, folder: Path) -> dict[str, Any]:
        is_queue = isinstance(self._training.blueprint.agent.table.sampling, Queue)
        return {"replay": None if is_queue else self._table.save(folder)}

    def _status(self) -> dict[str, Any]:
        counters = self._training.counters
        return {"env_steps": counters.env_steps, "max_priority": counters.max_priority}

    def _publish(self) -> None:
        if self._published != self._training.learner.steps:
            self._client.put(control.ACTING, self._training.acting_snapshot().to_bytes())
            self._published = self._training.learner.steps

    def _watch(self) -> None:
        if self._server:
            self._server.check()
        if self._coordinator.failure:
            raise self._coordinator.failure
        self._supervisor.check()
        if self._coordinator.present(self._client.timeout, evaluator=False):
            self._had_actors_at = time.monotonic()
        elif time.monotonic() - self._had_actors_at > _SECONDS_WITHOUT_ACTORS:
            raise TroupeError(f"no actor has been in touch for {_SECONDS_WITHOUT_ACTORS:g} s. Start some, and resume.")

    def _take_reports(self) -> None:
        training, events = self._training, self._coordinator.events
        actors = self._coordinator.members(evaluator=False)
        training.counters.env_steps = self._steps_before + sum(actor.env_steps for actor in actors)
        while not events.empty():
            slot, event = events.get()
            training.record_episodes(event.get("episodes", ()))
            if "error" in event:
                self._supervisor.note_error(slot, event["error"])
            if self._evaluating and event.get("evaluated") == self._evaluating.version:
                training.record_evaluation(Evaluation(event["returns"], event["lengths"]), self._evaluating.vectors)
                self._evaluating = None

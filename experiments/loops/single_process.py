"""One process alternates acting and learning by its own counters, so it has nothing to block on.

With overlap, a round's updates run on a second thread while the actor goes on with the parameters from
before them. The two meet only between rounds, so the result does not depend on which is faster.
"""

import contextlib
import math
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from ...actors.variables import Snapshot
from ...replay.reverb.table import ReverbTable
from ...replay.tables import Uniform
from ...runtime.seeds import Stream
from ..training import Training

_MOST_CALLS_IN_A_ROUND = 8
_MOST_STEPS_IN_A_ROUND = 256


class SingleProcess:
    def __init__(self, training: Training, saved: Any, closing: contextlib.ExitStack) -> None:
        self._training, self._table, self._learner = training, training.table, training.learner
        blueprint, run = training.blueprint, training.run
        self._sampling = blueprint.agent.table.sampling
        self._overlaps = run.overlap and not blueprint.agent.table.on_policy
        self._snapshot = training.acting_snapshot()
        self._is_mid_round = False
        self._owed_steps = 0  # of a round that a signal cut short
        self._inserted, self._sampled = self._table.size(), 0
        if isinstance(self._sampling, Uniform):
            self._sampled = int(max(self._inserted - self._sampling.min_size, 0) * self._sampling.samples_per_insert)
        # After a fault or a distributed stretch there is no actor to restore, and its numbers must not repeat.
        self._seed = seed = (run.seed, saved.get("seeded_at", training.steps) if saved else 0)
        environment = closing.enter_context(
            contextlib.closing(blueprint.acting_environment((*seed, Stream.ENVIRONMENT)))
        )
        self._actor = blueprint.actor(environment, self, (*seed, Stream.POLICY))
        if saved and "actor" in saved:
            self._restore(saved)
        elif saved:
            training.warn("this checkpoint holds no unfinished episodes, so new episodes begin.")
        self._thread = ThreadPoolExecutor(1, "learner")
        closing.callback(self._thread.shutdown, wait=False, cancel_futures=True)
        self._thread.submit(self._learner.compile)  # while the actor gathers the first batch

    def newer_than(self, version: int) -> Snapshot | None:
        return None if self._snapshot.version == version else self._snapshot

    def is_finished(self) -> bool:
        return self._training.steps >= self._training.run.steps and not self._calls_due()

    def round(self) -> None:
        training, actor, counters = self._training, self._actor, self._training.counters
        due = 0 if self._owed_steps else self._calls_due()
        calls = min(due, _MOST_CALLS_IN_A_ROUND)
        self._sampled += calls * self._learner.items_per_call
        steps = self._owed_steps or (self._steps_to_take() if not due or (self._overlaps and calls == due) else 0)

        learning = self._thread.submit(self._learn, calls, training.progress) if calls else None
        before, self._is_mid_round = actor.env_steps, True
        try:
            items = None
            if steps:
                actor.variables.update()
                items = actor.run(
                    steps, counters.env_steps, training.run.steps, lambda: bool(training.interrupts.received)
                )
        except Exception:
            wait([learning] if learning else [])  # the checkpoint that follows needs the learner at rest
            raise
        snapshot = learning.result() if learning else None
        counters.env_steps += actor.env_steps - before
        training.record_episodes(episode[1:] for episode in actor.environment.take_finished())
        if items is not None:
            self._table.insert(items, counters.max_priority)
            self._inserted += items.size
        self._is_mid_round = False
        self._owed_steps = steps - (actor.env_steps - before) // actor.environment.count
        if not self._owed_steps and self._snapshot.version != self._learner.steps:
            self._snapshot = snapshot or training.acting_snapshot()

    def evaluate(self) -> None:
        self._training.evaluate()

    def metrics(self) -> dict[str, float]:
        return {"replay/size": self._table.size()}

    def stop(self) -> None:
        self._thread.shutdown(wait=False)

    def state(self, folder: Path) -> dict[str, Any]:
        if self._is_mid_round:  # after a fault, the actor cannot be trusted
            return {"replay": self._table.save(folder)}
        return {
            "replay": self._table.save(folder),
            "actor": self._actor.state(),
            "seeded_at": self._seed[1],
            "snapshot": self._snapshot._asdict(),
            "pace": [self._inserted, self._sampled, self._owed_steps],
        }

    def _restore(self, saved: dict[str, Any]) -> None:
        self._snapshot = Snapshot(**saved["snapshot"])
        if self._table.size() or not isinstance(self._sampling, Uniform):
            self._inserted, self._sampled, self._owed_steps = saved["pace"]
        if not isinstance(self._sampling, Uniform):
            self._inserted = self._sampled + self._table.size()
        if not self._actor.restore(saved["actor"], self._training.blueprint.blank_step):
            self._training.warn(
                f"{self._actor.environment.name} could not be rebuilt from its seeds and actions, so new episodes "
                "begin. This run will differ from an unbroken one."
            )

    def _learn(self, calls: int, progress: float) -> Snapshot:
        for _ in range(calls):
            sample = self._table.sample(self._learner.items_per_call)
            if isinstance(self._table, ReverbTable) and isinstance(self._sampling, Uniform):
                self._table.reader.request(self._learner.items_per_call)  # arrives while the device computes
            self._training.learn(sample, progress)
        return self._training.acting_snapshot()

    def _inserts_needed(self, samples: int) -> int:
        if not isinstance(self._sampling, Uniform):
            return samples
        return self._sampling.min_size + math.ceil(samples / self._sampling.samples_per_insert - 1e-9)

    def _calls_due(self) -> int:
        """Counted up to one more than a round can make."""
        size, calls = self._learner.items_per_call, 0
        while (
            calls <= _MOST_CALLS_IN_A_ROUND
            and self._inserts_needed(self._sampled + (calls + 1) * size) <= self._inserted
        ):
            calls += 1
        return calls

    def _steps_to_take(self) -> int:
        """Until the next call is due, or the run is over."""
        width = self._actor.environment.count
        missing = self._inserts_needed(self._sampled + self._learner.items_per_call) - self._inserted
        left = math.ceil(max(self._training.run.steps - self._training.steps, 0) / width)
        return min(self._actor.adder.steps_until(math.ceil(missing / width)), left, _MOST_STEPS_IN_A_ROUND)

"""One process alternates acting and learning at the table's pace, so it has nothing to block on.

With overlap, a round's updates run on a second thread while the actor goes on with the parameters from
before them. The two meet only between rounds, so the result does not depend on which is faster.

A round pauses where a row or an evaluation is due, and at a signal. The actor keeps its parameters and the learner
waits until the round is over, so a pause changes no result either.
"""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from ...agents import Parts
from ...environments.host.batched import BatchedEnvironment
from ...environments.host.calls import Call
from ...learners import Learner
from ...replay import Table
from ...replay.reverb.client import ServerUnreachableError
from ...runtime.errors import warn
from ...runtime.interrupts import Interrupts
from ...runtime.lending import is_lent
from ..distributed.server_restarter import ServerRestarter
from .loop import Loop, Report

_MOST_CALLS_IN_A_ROUND = 8
_MOST_STEPS_IN_A_ROUND = 256


class SingleProcess(Loop):
    def __init__(
        self,
        parts: Parts,
        learner: Learner,
        table: Table,
        open_environment: Callable[[int], BatchedEnvironment],
        interrupts: Interrupts,
        closing: contextlib.ExitStack,
        env_steps: int = 0,
        saved: dict[str, Any] | None = None,
        restarter: ServerRestarter | None = None,
    ) -> None:
        self._restarter = restarter
        self._thread = ThreadPoolExecutor(1, "learner")
        closing.callback(self._thread.shutdown, wait=False, cancel_futures=True)
        self._compiling = self._thread.submit(learner.warm_up)  # while the actor starts, and gathers the first batch
        run = parts.blueprint.run
        self._learner, self._table, self._interrupts, self._run = learner, table, interrupts, run
        self._overlaps = run.overlap and not table.spec.on_policy
        self._is_mid_round = False
        self._owed_steps = 0  # of a round that has paused
        # After a fault or a distributed stretch there is no actor to restore, and its numbers must not repeat.
        self._seeded_at = seed = saved["seeded_at"] if saved else env_steps
        self._environment = open_environment(seed)
        self._may_replay = not is_lent(run.env)  # a robot must not be driven through its last episode again
        self._actor = parts.actor(learner, table, num_envs=self._environment.count, seed=seed, automatic=False)
        self._actor.variables.update()
        if saved:
            self._restore(saved)
        elif env_steps:
            warn("this checkpoint holds no unfinished episodes, so new episodes begin.")

    def round(self, env_steps: int) -> Report:
        calls, steps = self._plan(env_steps)
        before_a_pause = self._steps_before_a_pause(steps, env_steps)
        self._is_mid_round = True
        learning = self._thread.submit(self._learn, calls, env_steps) if calls else None
        try:
            taken = self._actor.roll_out(self._environment, before_a_pause, env_steps, self._should_pause)
        finally:
            self._await(learning)  # also after a fault: the checkpoint that follows needs the table at rest
        with self._restarting_servers():
            if learning:
                learning.result()
        with self._interrupts.patient(), self._restarting_servers():
            self._actor.flush()
        self._owed_steps = steps - taken
        if not self._owed_steps:
            self._actor.variables.update()
        self._is_mid_round = False
        episodes = [(each.score, each.length, each.info) for each in self._environment.take_finished()]
        return Report(taken * self._environment.count, episodes)

    def has_work_left(self) -> bool:
        return not self._learner.inserts_missing()

    def call_environments(self, call: Call) -> None:
        self._environment.call(call)

    def metrics(self) -> dict[str, float]:
        dropped = {"replay/dropped_items": self._learner.dropped_items} if self._learner.dropped_items else {}
        size = {}
        with self._restarting_servers():
            size = {"replay/size": self._table.size()}
        restarts = {"replay/restarts": self._restarter.restarts} if self._restarter else {}
        return {**size, **dropped, **restarts}

    def state(self) -> dict[str, Any] | None:
        if self._is_mid_round:  # after a fault, the actor cannot be trusted
            return None
        return {
            "environment": self._environment.state(),
            "actor": self._actor.state(),
            "seeded_at": self._seeded_at,
            "owed_steps": self._owed_steps,
        }

    @contextlib.contextmanager
    def _restarting_servers(self) -> Iterator[None]:
        """What was left to do with a server that has died is given up."""
        try:
            yield
        except ServerUnreachableError as error:
            if self._restarter is None:
                raise
            self._restarter.recover_from(error)

    def _restore(self, saved: dict[str, Any]) -> None:
        self._actor.load_state(saved["actor"])
        self._owed_steps = saved["owed_steps"]
        if not self._may_replay:
            self._actor.end_episodes()
        elif not self._environment.restore(saved["environment"]):
            self._actor.end_episodes()
            warn(
                f"{self._environment.name} could not be rebuilt from its seeds and actions, so new episodes "
                "begin. This run will differ from an unbroken one."
            )

    def _steps_before_a_pause(self, steps: int, env_steps: int) -> int:
        """Once replay has filled, a period that the user has not set waits for a round's end, for a fuller row."""
        run = self._run
        is_filling = not (self._learner.steps or self._table.pace.consumes)
        log_period, eval_period = run.log_period, run.eval_period
        periods = [log_period, eval_period] if is_filling else [run.log_every, run.eval_every and eval_period]
        left = (math.ceil((period - env_steps % period) / self._environment.count) for period in periods if period)
        return min([steps, *left])

    def _should_pause(self) -> bool:
        return bool(self._interrupts.received) or time.monotonic() > self.report_by

    def _plan(self, env_steps: int) -> tuple[int, int]:
        """The learner's calls that are due, and the steps that bring the next one due or end the run."""
        if self._owed_steps:
            return 0, self._owed_steps
        calls = 0
        while not (missing := self._learner.inserts_missing(calls + 1)) and calls < _MOST_CALLS_IN_A_ROUND:
            calls += 1
        if not missing or (calls and not self._overlaps):
            return calls, 0
        width = self._environment.count
        needed = max(self._actor.steps_until(math.ceil(missing / width)), 1)
        left = math.ceil(max(self._run.steps - env_steps, 0) / width)
        return calls, min(needed, left, _MOST_STEPS_IN_A_ROUND)

    def _learn(self, calls: int, env_steps: int) -> None:
        for _ in range(calls):
            if self._learner.can_step():  # an on-policy learner may find that its items have gone stale
                self._learner.update(env_steps)
        self._learner.snapshot()  # copied here, while the actor is still busy

    def _await(self, learning: Future[None] | None) -> None:
        if learning:
            wait([self._compiling])
            with self._interrupts.patient():
                wait([learning])

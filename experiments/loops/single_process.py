"""One process alternates acting and learning at the table's pace, so it has nothing to block on.

With overlap, a round's updates run on a second thread while the actors go on with the parameters from before them.
Actors and learner meet only between rounds, and steps are stored in the actors' order. So the result does not depend
on who is faster.

A round pauses where a row or an evaluation is due, and at a signal. The actors keep their parameters and the learner
waits until the round is over, so a pause changes no result either.
"""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import numpy as np

from ...actors.device_writer import DeviceWriter
from ...actors.threads import ActorThreads, Finish, Result
from ...actors.writer import Rollout
from ...agents import Parts
from ...environments.host.calls import Call
from ...learners import Learner
from ...learners.device_feed import DeviceFeed
from ...replay import Table
from ...replay.reverb.client import ServerUnreachableError
from ...runtime.clocks import Stopwatch
from ...runtime.errors import warn
from ...runtime.interrupts import Interrupts
from ...runtime.user_instances import is_instance_name
from ..distributed.services import ServerRestarter
from .environments import TrainingEnvironments
from .host_rounds import MOST_STEPS, HostRounds
from .loop import Loop, Report
from .waits import Waits

_EPISODES_BETWEEN_EVALUATIONS = 10


class SingleProcess(Loop):
    def __init__(
        self,
        parts: Parts,
        learner: Learner,
        table: Table,
        environments: TrainingEnvironments,
        interrupts: Interrupts,
        closing: contextlib.ExitStack,
        env_steps: int,
        saved: dict[str, Any] | None,
        restarter: ServerRestarter | None,
    ) -> None:
        plan = parts.plan
        self._learner, self._table, self._interrupts, self._run = learner, table, interrupts, plan.run
        self._restarter, self._rounds, self._width = restarter, HostRounds.of(plan), plan.width
        self._stopwatch, self._own_time, self._waits = parts.stopwatch, Stopwatch(), Waits()
        self._thread = ThreadPoolExecutor(1, "learner")
        closing.callback(self._thread.shutdown, wait=False, cancel_futures=True)
        self._compiling = self._thread.submit(learner.warm_up)  # while the actors start, and gather the first batch
        self._is_mid_round = False
        self._owed_steps = 0  # of a round that has paused
        self._writer = (
            DeviceWriter(learner.feed, plan.blank_step, self._rounds.steps, self._thread, self._stopwatch)
            if isinstance(learner.feed, DeviceFeed)
            else parts.writer(table)
        )
        self._variables = parts.variables(learner)
        self._variables.update()
        saved = self._usable(saved)
        # After a fault or a distributed stretch there is no actor to restore, and its numbers must not repeat.
        self._seeded_at = saved["seeded_at"] if saved else env_steps
        self._threads: ActorThreads | None = None
        self._start_actors(parts, environments, closing)
        if saved:
            self._restore(saved, env_steps)
        elif env_steps:
            warn("this checkpoint holds no unfinished episodes of actors like these, so new episodes begin.")
            self._end_episodes()
        if self._writer.is_on_device:
            table.env_steps = env_steps
        self._starting_time = self._stopwatch.read()

    def round(self, env_steps: int) -> Report:
        calls, steps = self._due_work(env_steps)
        finish = Finish(self._steps_before_a_pause(steps, env_steps), self._should_pause)
        self._is_mid_round = True
        learning = self._thread.submit(self._learn, calls, env_steps) if calls else None
        try:
            taken = self._act(finish, env_steps) if steps else 0
        finally:
            finish.give_up()  # after one actor's fault, the others stop too
            self._await(learning)  # also after a fault: the checkpoint that follows needs the table at rest
        with self._restarting_servers():
            if learning:
                learning.result()
        with self._interrupts.patient(), self._restarting_servers(), self._storing():
            self._writer.flush()
        self._owed_steps = steps - taken
        if not self._owed_steps:
            self._variables.update()
        self._is_mid_round = False
        finished = (episode for each in self._environments for episode in each.take_finished())
        return Report(taken * self._width, [(each.score, each.length, each.info) for each in finished])

    def settle(self) -> Iterator[Report]:
        with self._interrupts.patient():
            self._writer.settle()
        yield from ()

    def has_work_left(self) -> bool:
        return not self._learner.inserts_missing()

    def would_lose_by_evaluation(self) -> bool:
        """Evaluation ends a simulator's episodes. If it came often, training would see only short ones."""
        environment = self._environments[0]
        return environment.is_simulator and environment.episodes_since_restart < _EPISODES_BETWEEN_EVALUATIONS

    def after_evaluation(self) -> None:
        if (environment := self._environments[0]).is_simulator:  # evaluation has played in it
            environment.restart()
            self._end_episodes()

    def call_environments(self, call: Call) -> None:
        self._on_each_actor(lambda index: self._environments[index].call(call))

    def metrics(self) -> dict[str, float]:
        dropped = {"replay/dropped_items": self._learner.dropped_items} if self._learner.dropped_items else {}
        size = {}
        self._writer.settle()
        with self._restarting_servers():
            size = {"replay/size": self._table.size()}
        restarts = {"replay/restarts": self._restarter.restarts} if self._restarter else {}
        return {**size, **dropped, **restarts, **self._waiting_shares()}

    def state(self) -> dict[str, Any] | None:
        if self._is_mid_round:  # after a fault, the actors cannot be trusted
            return None
        first, *others = (actor.state() for actor in self._actors)
        return {
            "environments": [each.state() for each in self._environments],
            "actors": [first, *(each | {"snapshot": None} for each in others)],  # which they share
            "writer": self._writer.state(),
            "is_on_device": self._writer.is_on_device,
            "seeded_at": self._seeded_at,
            "owed_steps": self._owed_steps,
        }

    def _start_actors(self, parts: Parts, environments: TrainingEnvironments, closing: contextlib.ExitStack) -> None:
        run, seed = self._run, self._seeded_at
        make = functools.partial(parts.actor, self._variables, num_envs=parts.config.num_envs, automatic=False)
        indices = range(max(run.actor_threads, 1))
        self._actors = [make(index=index, seed=[seed, index] if index else [seed]) for index in indices]
        open_for = functools.partial(environments.open, parts.spec, seed)
        if run.actor_threads:
            threads = ActorThreads(run.actor_threads, open_for, run.env_timeout, has_workers=run.env_workers > 0)
            self._threads = closing.enter_context(contextlib.closing(threads))
        self._environments = self._threads.environments if self._threads else [open_for(0)]

    def _on_each_actor(self, work: Callable[[int], Result]) -> list[Result]:
        """Calls `work(index)` on every actor's thread. A lone actor uses this one, where signals can interrupt it."""
        return self._threads.each(work) if self._threads else [work(0)]

    def _usable(self, saved: dict[str, Any] | None) -> dict[str, Any] | None:
        """Returns the saved episodes if they are of this loop, with as many actors and the same kind of table."""
        if saved and "actor" in saved:  # In formats 1 and 2, the one actor holds the writer.
            empty = {"adders": {}, "items": [], "unreported": 0}
            actors = {"actors": [saved["actor"] | {"writer": empty}], "environments": [saved["environment"]]}
            saved = saved | actors | {"writer": saved["actor"]["writer"], "is_on_device": False}
        if not saved or len(saved.get("actors", ())) != max(self._run.actor_threads, 1):
            return None
        return saved if saved["is_on_device"] == self._writer.is_on_device else None

    def _restore(self, saved: dict[str, Any], env_steps: int) -> None:
        for actor, state in zip(self._actors, saved["actors"], strict=True):
            actor.load_state(state)
        self._writer.restore(saved["writer"])
        self._owed_steps = saved["owed_steps"]
        if is_instance_name(self._run.env):  # a robot must not be driven through its last episode again
            return self._end_episodes()
        if not all(self._on_each_actor(lambda index: self._environments[index].restore(saved["environments"][index]))):
            self._end_episodes()
            warn(
                f"{self._environments[0].name} could not be rebuilt from its seeds and actions, so new episodes "
                "begin. This run will differ from an unbroken one."
            )
        elif self._writer.is_on_device and self._table.env_steps != env_steps:  # an earlier checkpoint's ring
            self._owed_steps = 0
            self._end_episodes()

    def _end_episodes(self) -> None:
        for actor in self._actors:
            actor.end_episodes()
        self._writer.end_episodes(np.ones(self._width, bool))

    def _act(self, finish: Finish, env_steps: int) -> int:
        """Collects and stores a rollout, and returns the steps that each environment took."""

        def collect(index: int) -> Rollout:
            actor, environment = self._actors[index], self._environments[index]
            return actor.collect(environment, finish.is_reached, env_steps, self._width, self._writer.is_on_device)

        rollouts = self._on_each_actor(collect)
        with self._storing():
            self._writer.take(rollouts, self._environments[0])
        return len(rollouts[0].steps.last)

    def _learn(self, calls: int, env_steps: int) -> None:
        for _ in range(calls):
            if self._learner.can_step():  # an on-policy learner may find that its items have gone stale
                self._learner.update(env_steps)
        self._learner.snapshot()  # copied here, while the actors are still busy

    def _await(self, learning: Future[None] | None) -> None:
        if learning:
            wait([self._compiling])
            with self._interrupts.patient(), self._own_time.timing("updates"):
                wait([learning])

    def _due_work(self, env_steps: int) -> tuple[int, int]:
        """Returns how many calls of the learner are due, and how many steps make the next one due or end the run."""
        if self._owed_steps:
            return 0, self._owed_steps
        calls, rounds = 0, self._rounds
        while not (missing := self._learner.inserts_missing(calls + 1)) and calls < rounds.most_calls:
            calls += 1
        if not missing or (calls and not rounds.overlap):
            return calls, 0
        needed = max(self._writer.steps_until(math.ceil(missing / self._width)), rounds.fewest_steps)
        left = math.ceil(max(self._run.steps - env_steps, 0) / self._width)
        return calls, min(needed, left, MOST_STEPS)

    def _steps_before_a_pause(self, steps: int, env_steps: int) -> int:
        """A round pauses at the exact steps that the user has set. Once replay has filled, default periods wait."""
        run = self._run
        is_filling = not (self._learner.steps or self._table.pace.consumes)
        log_period, eval_period = run.log_period, run.eval_period
        periods = [log_period, eval_period] if is_filling else [run.log_every, run.eval_every and eval_period]
        left = (math.ceil((period - env_steps % period) / self._width) for period in periods if period)
        return min([steps, *left])

    def _should_pause(self) -> bool:
        return bool(self._interrupts.received) or time.monotonic() > self.report_by

    def _waiting_shares(self) -> dict[str, float]:
        everyones, own, count = self._stopwatch.read(), self._own_time.read(), len(self._actors)
        since_start = {work: seconds - self._starting_time.get(work, 0.0) for work, seconds in everyones.items()}
        acting = {work: since_start.get(work, 0.0) / count for work in ("environment", "acting")}
        storing = own.get("replay", 0.0)
        learning = since_start | {"replay": since_start.get("replay", 0.0) - storing}
        return self._waits.shares(acting | {"replay": storing}, learning, own.get("updates", 0.0))

    @contextlib.contextmanager
    def _storing(self) -> Iterator[None]:
        with self._stopwatch.timing("replay"), self._own_time.timing("replay"):
            yield

    @contextlib.contextmanager
    def _restarting_servers(self) -> Iterator[None]:
        """Restarts a server that has died, and gives up what the block had left to do with it."""
        try:
            yield
        except ServerUnreachableError as error:
            if self._restarter is None:
                raise
            self._restarter.recover_from(error)

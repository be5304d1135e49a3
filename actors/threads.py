"""Runs the actors of one process, each on a thread that makes, steps and closes its own environments."""

import contextlib
import ctypes
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from typing import Any, TypeVar

from ..environments.host.batched import BatchedEnvironment
from ..runtime.clocks import AwakeClock, wait_awake
from ..runtime.errors import TroupeError, warn
from ..runtime.interrupts import releasing

Result = TypeVar("Result")
_TICK_SECONDS = 0.1
_LEAST_SECONDS_TO_START = 120.0
_SECONDS_TO_END_A_STEP = 2.0


class Finish:
    """Tells the actors of a round when to stop. All take the same number of steps, also if the round pauses early."""

    def __init__(self, steps: int, should_pause: Callable[[], bool]) -> None:
        self.steps, self._should_pause = steps, should_pause
        self._begun, self._lock = 1, threading.Lock()  # the most steps that any actor has begun

    def is_reached(self, taken: int) -> bool:
        """Whether an actor may stop after `taken` steps. If not, it must take another."""
        with self._lock:
            if self._should_pause():
                self.steps = min(self.steps, self._begun)
            if taken < self.steps:
                self._begun = max(self._begun, taken + 1)
            return taken >= self.steps

    def give_up(self) -> None:
        with self._lock:
            self.steps = 0


class ActorThreads:
    """Opens environments with `make(index)` on each of `count` threads, and refuses one that takes `timeout` seconds.

    With `has_workers`, the environments are in other processes, whose pools enforce that limit themselves.
    """

    def __init__(
        self, count: int, make: Callable[[int], BatchedEnvironment], timeout: float, has_workers: bool
    ) -> None:
        self._timeout, self._has_workers = timeout, has_workers
        self._threads: list[_ActorThread] = []
        try:  # One starts after another, since few libraries can be set up from several threads at once.
            self.environments = [self._start(index, make) for index in range(count)]
        except BaseException:
            self.close()
            raise

    def each(self, work: Callable[[int], Result]) -> list[Result]:
        """Runs `work(index)` on all threads at once. The first failure is raised while the others are still at work."""
        jobs = [thread.submit(work, index) for index, thread in enumerate(self._threads)]
        clock, first_seen = AwakeClock(10 * _TICK_SECONDS), dict[tuple[int, int], float]()
        while wait(jobs, _TICK_SECONDS, FIRST_EXCEPTION).not_done:
            for index, job in enumerate(jobs):
                environment, now = self.environments[index], clock.now()
                call = None if self._has_workers else environment.call_under_way
                if job.done():
                    job.result()
                elif call is not None and now - first_seen.setdefault((index, call), now) > self._timeout:
                    raise TroupeError(
                        f"actor {index}: {environment.name} did not answer for {self._timeout:g} s. "
                        "If it is slow, raise env_timeout."
                    )
        return [job.result() for job in jobs]

    def close(self) -> None:
        """Closes the environments. A step that does not end soon is interrupted, as a signal would interrupt it."""
        with releasing():
            for thread in (busy := _still_at_work(self._threads)):
                thread.interrupt()
            stuck = _still_at_work(busy)
            closings = [thread.finish() for thread in self._threads]
            for thread in self._threads:
                thread.join(0 if thread in stuck else self._timeout + _SECONDS_TO_END_A_STEP)
                if thread in stuck:
                    warn(
                        f"{thread.name} is stuck in a call that Python cannot interrupt. Its thread ends when that "
                        "does, or with this process. With --env-workers, a hung environment is killed."
                    )
                elif thread.is_alive():
                    warn(f"{thread.name} did not close its environments within {self._timeout:g} s.")
            for job in filter(Future.done, closings):
                job.result()

    def _start(self, index: int, make: Callable[[int], BatchedEnvironment]) -> BatchedEnvironment:
        def open_on_thread() -> BatchedEnvironment:
            return thread.closing.enter_context(contextlib.closing(make(index)))

        self._threads.append(thread := _ActorThread(f"actor {index}"))
        making, limit = thread.submit(open_on_thread), max(self._timeout, _LEAST_SECONDS_TO_START)
        if not wait_awake(lambda seconds: bool(wait([making], seconds).done), limit):
            raise TroupeError(f"actor {index} did not make its environments in {limit:g} s. Raise env_timeout.")
        return making.result()


class _Interrupted(BaseException):
    """The run has stopped waiting for what this thread does."""


class _ActorThread(threading.Thread):
    """Runs jobs in order. It is a daemon, because Python would wait at its exit for an executor's hung thread."""

    def __init__(self, name: str) -> None:
        super().__init__(name=name, daemon=True)
        self.closing, self.latest = contextlib.ExitStack(), Future[Any]()
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.start()

    def submit(self, work: Callable[..., Result], *arguments: Any) -> Future[Result]:
        self.latest = Future()
        self._jobs.put((self.latest, work, arguments))
        return self.latest

    def finish(self) -> Future[None]:
        closing = self.submit(self.closing.close)
        self._jobs.put(None)
        return closing

    def interrupt(self) -> None:
        """Raises an exception on the thread, as soon as that runs Python again."""
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self.ident or 0), ctypes.py_object(_Interrupted))

    def run(self) -> None:
        while True:
            with contextlib.suppress(_Interrupted):  # It came just after its job had ended.
                if (job := self._jobs.get()) is None:
                    return
                self._run_job(*job)

    def _run_job(self, future: Future[Any], work: Callable[..., Any], arguments: Sequence[Any]) -> None:
        try:
            result = work(*arguments)
        except TroupeError as error:
            error.args = (f"{self.name}: {error}",)
            future.set_exception(error)
        except BaseException as error:
            error.add_note(f"This was raised by {self.name}.")
            future.set_exception(error)
        else:
            future.set_result(result)


def _still_at_work(threads: Sequence[_ActorThread]) -> list[_ActorThread]:
    waiting = wait([thread.latest for thread in threads], _SECONDS_TO_END_A_STEP).not_done
    return [thread for thread in threads if thread.latest in waiting]

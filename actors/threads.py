"""Actors on threads of this process. Each makes, steps and closes its environments on its own thread."""

import contextlib
import ctypes
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from typing import Any, TypeVar

from ..runtime.clocks import AwakeClock, wait_awake
from ..runtime.closing import releasing
from ..runtime.errors import TroupeError, warn
from .collector import Collector

Result = TypeVar("Result")
_TICK_SECONDS = 0.1
_SHORTEST_START = 120.0
_SECONDS_TO_END_A_STEP = 2.0


class OneActor:
    """On the calling thread, which signals can interrupt."""

    def __init__(self, collector: Collector) -> None:
        self.collectors = [collector]

    def each(self, work: Callable[[Collector], Result]) -> list[Result]:
        return [work(self.collectors[0])]


class ActorThreads:
    """`make(index)` is called on each thread in turn. An environment's call that takes `timeout` seconds is hung.

    With `has_workers`, the environments are in other processes, whose pools keep that time themselves.
    """

    def __init__(self, count: int, make: Callable[[int], Collector], timeout: float, has_workers: bool) -> None:
        self._timeout, self._has_workers = timeout, has_workers
        self._threads: list[_ActorThread] = []
        self.collectors: list[Collector] = []
        try:
            for index in range(count):  # few libraries are safe to set up from several threads at once
                self._threads.append(thread := _ActorThread(index))
                making, limit = thread.submit(thread.open, make), max(timeout, _SHORTEST_START)
                if not wait_awake(lambda seconds, making=making: bool(wait([making], seconds).done), limit):  # type: ignore[misc]
                    raise TroupeError(f"actor {index} did not make its environments in {limit:g} s. Raise env_timeout.")
                self.collectors.append(_result_of(making, index))
        except BaseException:
            self.close()
            raise

    def each(self, work: Callable[[Collector], Result]) -> list[Result]:
        """All at once. The first fault is raised while the others are still at work."""
        jobs = [thread.submit(work, each) for thread, each in zip(self._threads, self.collectors, strict=True)]
        clock, seen = AwakeClock(10 * _TICK_SECONDS), dict[int, tuple[int, float]]()
        while wait(jobs, _TICK_SECONDS, FIRST_EXCEPTION).not_done:
            for index, job in enumerate(jobs):
                if job.done():
                    _result_of(job, index)
                elif not self._has_workers:
                    self._refuse_if_hung(index, seen, clock.now())
        return [_result_of(job, index) for index, job in enumerate(jobs)]

    def close(self) -> None:
        """A step that does not end soon is interrupted, as a signal would interrupt it on the main thread."""
        with releasing():
            busy = _still_at_work(self._threads)
            for thread in busy:
                thread.interrupt()
            stuck = _still_at_work(busy)
            closing = {thread: thread.submit(thread.closing.close) for thread in self._threads}
            for thread in self._threads:
                thread.finish()
            for thread in stuck:
                warn(
                    f"actor {thread.index} is stuck in a call that Python cannot interrupt. Its thread ends when that "
                    "does, or with this process. With --env-workers, a hung environment is killed."
                )
            for thread in [each for each in self._threads if each not in stuck]:
                thread.join(self._timeout + _SECONDS_TO_END_A_STEP)
                if thread.is_alive():
                    warn(f"actor {thread.index} did not close its environments within {self._timeout:g} s.")
            for thread, job in closing.items():
                if job.done():
                    _result_of(job, thread.index)

    def _refuse_if_hung(self, index: int, seen: dict[int, tuple[int, float]], now: float) -> None:
        environment = self.collectors[index].environment
        if (call := environment.call_under_way) is None:
            return
        if seen.get(index, (None,))[0] != call:
            seen[index] = call, now
        if now - seen[index][1] > self._timeout:
            raise TroupeError(
                f"actor {index}: {environment.name} did not answer for {self._timeout:g} s. "
                "If it is slow, raise env_timeout."
            )


class _Abandoned(BaseException):
    """The run has stopped waiting for what this thread does."""


class _ActorThread(threading.Thread):
    """A daemon, unlike an executor's, which Python would wait for as it exits."""

    def __init__(self, index: int) -> None:
        super().__init__(name=f"actor {index}", daemon=True)
        self.index, self.closing = index, contextlib.ExitStack()
        self.latest: Future[Any] = Future()
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.start()

    def open(self, make: Callable[[int], Collector]) -> Collector:
        collector = make(self.index)
        self.closing.callback(collector.environment.close)
        return collector

    def submit(self, work: Callable[..., Result], *arguments: Any) -> Future[Result]:
        self.latest = Future()
        self._jobs.put((self.latest, work, arguments))
        return self.latest

    def finish(self) -> None:
        self._jobs.put(None)

    def interrupt(self) -> None:
        """It takes effect once the thread runs Python again."""
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self.ident or 0), ctypes.py_object(_Abandoned))

    def run(self) -> None:
        while True:
            with contextlib.suppress(_Abandoned):  # it came just after its job had ended
                if (job := self._jobs.get()) is None:
                    return
                _carry_out(*job)


def _carry_out(future: Future[Any], work: Callable[..., Any], arguments: Sequence[Any]) -> None:
    try:
        result = work(*arguments)
    except BaseException as error:
        future.set_exception(error)
    else:
        future.set_result(result)


def _still_at_work(threads: Sequence[_ActorThread]) -> list[_ActorThread]:
    waiting = wait([thread.latest for thread in threads], _SECONDS_TO_END_A_STEP).not_done
    return [thread for thread in threads if thread.latest in waiting]


def _result_of(job: Future[Result], index: int) -> Result:
    try:
        return job.result()
    except TroupeError as error:
        error.args = (f"actor {index}: {error}",)
        raise
    except Exception as error:
        error.add_note(f"This was raised by actor {index}.")
        raise

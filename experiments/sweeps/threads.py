"""The seeds of a trial as one vectorised program. Each is an ordinary run, on a thread of its own."""

import signal
import threading
from concurrent.futures import Future, wait

from ...runtime import xla
from ..invocation import Invocation
from ..lockstep import Lockstep
from ..sharing import Sharing
from ..storage.run_folder import RunFolder
from .jobs import Job, Outcome


class Together:
    room, shows_progress = 1, False

    def __init__(self, most: int) -> None:
        self._most = most
        self._sharing = Sharing()

    def advance(self, waiting: list[Job]) -> list[tuple[Job, Outcome]]:
        if not waiting:
            return []
        if RunFolder(waiting[0].folder).summary_file.exists():  # it needs no place in the program
            return [(job := waiting.pop(0), job.carry_out(Invocation(quiet=True)))]
        jobs = [job for job in waiting if job.trial == waiting[0].trial][: self._most]
        del waiting[: len(jobs)]
        lockstep = Lockstep(len(jobs))
        invocation = Invocation(quiet=True, sharing=self._sharing, lockstep=lockstep)
        with xla.caching_compilations():  # here, or the threads would each change and restore its settings
            threads, outcomes = zip(*(_on_a_thread(job, invocation, lockstep) for job in jobs), strict=True)
            try:
                wait(outcomes)
            except KeyboardInterrupt as interrupt:
                lockstep.interrupt(getattr(interrupt, "number", signal.SIGINT))
                wait(outcomes)
                for outcome in outcomes:
                    if not outcome.exception() and isinstance(error := outcome.result(), Exception):
                        raise error from None
                raise
        for thread in threads:  # or one might still be freeing its run as Python exits, which aborts
            thread.join()
        return [(job, outcome.result()) for job, outcome in zip(jobs, outcomes, strict=True)]

    def close(self) -> None:
        """Nothing outlasts a call."""


def _on_a_thread(job: Job, invocation: Invocation, lockstep: Lockstep) -> tuple[threading.Thread, Future[Outcome]]:
    outcome: Future[Outcome] = Future()

    def carry_out() -> None:
        try:
            outcome.set_result(job.carry_out(invocation))
        except BaseException as error:
            outcome.set_exception(error)
        finally:
            lockstep.leave()

    thread = threading.Thread(target=carry_out, name=job.folder.name, daemon=True)
    thread.start()
    return thread, outcome

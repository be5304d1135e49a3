"""Trains compiled runs in one program on the device. Each is an ordinary run, and the host serves them in turn."""

import contextlib
from collections.abc import Collection

from ...runtime.interrupts import Interrupted, Interrupts
from ...runtime.xla.compilation_cache import caching_compilations
from ...runtime.xla.process import collecting_rarely
from ..loops.compiled.program_cache import ProgramCache
from ..training.invocation import Invocation
from .jobs import Job, OpenJob, Outcome


class Together:
    """Runs up to `most` jobs at once. They are of one trial, unless the trials differ only in hyperparameters."""

    shows_progress, manner = False, "side by side"

    def __init__(self, most: int, searched: Collection[str], across_trials: bool) -> None:
        self._most, self._across_trials, self._programs = most, across_trials, ProgramCache(searched)
        self.room = most if across_trials else 1

    def advance(self, waiting: list[Job]) -> list[tuple[Job, Outcome]]:
        jobs = [job for job in waiting if self._across_trials or job.trial == waiting[0].trial][: self._most]
        del waiting[: len(jobs)]
        passed_on = Interrupts()
        invocation = Invocation(quiet=True, programs=self._programs, runs_at_once=len(jobs), interrupts=passed_on)
        opened = [OpenJob(job, invocation) for job in jobs]
        with caching_compilations(), collecting_rarely(), Interrupts() as own, own.deferred(), own.patient():
            _advance_in_step(opened, own, passed_on)
        if own.received:
            raise next((each.outcome for each in opened if each.outcome), Interrupted(own.received))
        return [(job, each.outcome) for job, each in zip(jobs, opened, strict=True)]

    def close(self) -> None:
        """Nothing outlasts a call of `advance`."""


def _advance_in_step(jobs: list[OpenJob], own: Interrupts, passed_on: Interrupts) -> None:
    """Gives each run one round in turn. At a signal, or at an error that stops the sweep, every run saves."""
    from ..loops.compiled.loop import share_device_calls  # this loads JAX

    running = list(jobs)
    with contextlib.ExitStack() as closing:
        for job in jobs:
            closing.push(job.close)
        while running:
            share_device_calls([job.launch.run.loop for job in running if job.launch and job.launch.run])
            for job in list(running):
                passed_on.received = own.received
                try:
                    is_done = job.advance(one_round=True)
                except Interrupted as interrupt:
                    if interrupt.is_urgent:
                        raise
                    is_done = True
                if is_done:
                    running.remove(job)

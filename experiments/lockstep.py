"""Runs on threads of one process that make their device calls together."""

import dataclasses
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from ..runtime.interrupts import Interrupts

# From the requests of runs that are at one place: an answer for each, or None for one that must ask again.
Serve = Callable[[Sequence[Any]], Sequence[Any]]


@dataclasses.dataclass(eq=False)
class _Waiting:
    place: tuple[int, ...]
    request: Any
    answer: Future[Any] = dataclasses.field(default_factory=Future)


class Lockstep:
    """Each of `size` runs calls `meet` as often as it needs, and `leave` once, however it ends."""

    def __init__(self, size: int) -> None:
        self.size = self._present = size
        self._waiting: list[_Waiting] = []
        self._changed = threading.Condition()
        self._interrupts: list[Interrupts] = []
        self._signal: int | None = None

    def meet(self, place: tuple[int, ...], request: Any, serve: Serve) -> Any:
        """Once all are here, those at the earliest place are served, so a run that was behind catches up."""
        own = _Waiting(place, request)
        with self._changed:
            self._waiting.append(own)
            self._changed.notify_all()
            while not own.answer.done():
                if len(self._waiting) == self._present and place == min(each.place for each in self._waiting):
                    self._serve([each for each in self._waiting if each.place == place], serve)
                else:
                    self._changed.wait()
        return own.answer.result()

    def leave(self) -> None:
        with self._changed:
            self._present -= 1
            self._changed.notify_all()

    def pass_signals_to(self, interrupts: Interrupts) -> None:
        """Only the main thread gets them."""
        self._interrupts.append(interrupts)
        interrupts.received = interrupts.received or self._signal

    def interrupt(self, number: int) -> None:
        self._signal = number
        for interrupts in self._interrupts:
            interrupts.received = number

    def _serve(self, chosen: list[_Waiting], serve: Serve) -> None:
        try:
            for each, answer in zip(chosen, serve([each.request for each in chosen]), strict=True):
                if answer is not None:
                    each.answer.set_result(answer)
        except Exception as error:
            for each in chosen:
                each.answer.set_exception(error)
        self._waiting = [each for each in self._waiting if not each.answer.done()]
        self._changed.notify_all()

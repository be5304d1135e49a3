"""Learns from a dataset that is not on the device, because it is on Reverb or too large."""

from ...learners import Learner
from ...replay.items import Item
from ...runtime.interrupts import Interrupts
from .loop import Loop, Report


class Offline(Loop):
    def __init__(self, learner: Learner, validation: Item | None, interrupts: Interrupts) -> None:
        self._learner, self._validation, self._interrupts = learner, validation, interrupts

    def round(self, env_steps: int) -> Report:
        with self._interrupts.patient():
            self._learner.update()
        return Report()

    def metrics(self) -> dict[str, float]:
        return validation_metrics(self._learner, self._validation)


def validation_metrics(learner: Learner, held_out: Item | None) -> dict[str, float]:
    measured = {} if held_out is None else learner.measure(held_out)
    return {f"validation/{name}": value for name, value in measured.items()}

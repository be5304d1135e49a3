"""Learn from a dataset, through a table like any other."""

from ...learners import Learner
from ...replay import Transition
from ...runtime.interrupts import Interrupts
from .loop import Loop, Report


class Offline(Loop):
    def __init__(self, learner: Learner, validation: Transition | None, interrupts: Interrupts) -> None:
        self._learner, self._validation, self._interrupts = learner, validation, interrupts

    def round(self, env_steps: int) -> Report:
        with self._interrupts.patient():
            self._learner.update()
        return Report()

    def metrics(self) -> dict[str, float]:
        measured = {} if self._validation is None else self._learner.measure(self._validation)
        return {f"validation/{name}": value for name, value in measured.items()}

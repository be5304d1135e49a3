"""Users' code that watches a run, and steers it."""

import inspect
import json
import numbers
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..actors.evaluator import Evaluation
from ..actors.trained_policy import TrainedPolicy
from ..agents import Parts
from ..configs.yaml_text import plain
from ..environments.calls import Call
from ..learners import Learner
from ..learners.layout import Trees
from ..runtime.errors import TroupeError
from ..runtime.references import resolve


class LiveRun:
    """What `callback(run, row)` gets as `run`.

    `folder` is the run folder, `evaluation` the one that this row reports or None, and `memory` a dict that is
    saved with every checkpoint, for whatever a callback must know after a resume.
    """

    def __init__(self, folder: Path, parts: Parts, learner: Learner, call: Callable[[Call], None]) -> None:
        self.folder, self._parts, self._learner, self._call = folder, parts, learner, call
        self.evaluation: Evaluation | None = None
        self.memory: dict[str, Any] = {}
        self.calls: list[Call] = []
        self.is_stopping = False

    def params(self) -> Trees:
        """A copy of every group's parameters."""
        return self._learner.params()

    def policy(self) -> TrainedPolicy:
        """The policy as it is now, like the one that `load_policy` gives."""
        return self._parts.policy(self._learner)

    def call_environments(self, method: str, *args: Any, **kwargs: Any) -> None:
        """Call a method on every training environment. Those that start later, as on a resume, get every call too."""
        call = Call(method, *_as_json([args, kwargs], f"the arguments of {method}"))
        self._call(call)
        self.calls.append(call)

    def stop(self) -> None:
        """End the run after this row. It evaluates and saves, and `train` returns its `Result`."""
        self.is_stopping = True


class Callbacks:
    def __init__(self, references: Sequence[str]) -> None:
        self._callbacks = [(reference, _make(reference)) for reference in references]
        self._memory: dict[str, Any] = {}
        self._calls: list[Call] = []
        self._run: LiveRun | None = None

    @property
    def has_stopped_the_run(self) -> bool:
        return self._run is not None and self._run.is_stopping

    @property
    def calls(self) -> list[Call]:
        return self._calls

    def attach(self, run: LiveRun) -> None:
        self._run, run.memory, run.calls = run, _as_json(self._memory, ""), self._calls

    def see(self, row: dict[str, float], evaluation: Evaluation | None) -> None:
        """Add the callbacks' metrics to `row`."""
        assert self._run
        self._run.evaluation = evaluation
        for reference, callback in self._callbacks:
            seen = dict(row)
            try:
                returned = callback(self._run, seen)
            except Exception as error:
                frame = traceback.extract_tb(error.__traceback__)[-1]
                cause = (
                    str(error) if isinstance(error, TroupeError) else f"{error!r}, at {frame.filename}:{frame.lineno}"
                )
                raise TroupeError(f"callback {reference} failed at step {row['steps']:,}: {cause}") from error
            row |= _metrics(seen, returned, row, reference)
            self._memory = _as_json(self._run.memory, f"what callback {reference} keeps in run.memory")

    def state(self) -> dict[str, Any]:
        return {"memory": self._memory, "calls": self._calls}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._memory, self._calls = state["memory"], [Call(*call) for call in state["calls"]]


def _make(reference: str) -> Callable[[LiveRun, dict[str, float]], Any]:
    callback: Any = resolve(reference)
    try:
        if inspect.isclass(callback):
            inspect.signature(callback).bind()
    except TypeError:
        raise TroupeError(
            f"callback {reference} is a class, so it must take no arguments. Or pass an instance."
        ) from None
    if isinstance(callback, type):
        callback = callback()
    try:
        inspect.signature(callback).bind("run", "row")
    except TypeError:
        raise TroupeError(f"callback {reference} must be callable as callback(run, row).") from None
    return callback


def _metrics(seen: dict[str, Any], returned: Any, row: Mapping[str, float], reference: str) -> dict[str, float]:
    """Those that it returned, or added to its copy of the row."""
    if returned is not None and not isinstance(returned, Mapping):
        raise TroupeError(
            f"callback {reference} returned {returned!r:.60}. Return a dict of metrics, or None. "
            "To end the run, call run.stop()."
        )
    added = {name: plain(value) for name, value in {**seen, **(returned or {})}.items() if value is not row.get(name)}
    for name, value in added.items():
        if name in row:
            raise TroupeError(f"callback {reference} changed the metric '{name}'. Give yours another name.")
        if not isinstance(name, str) or not isinstance(value, numbers.Real):
            raise TroupeError(f"callback {reference} gave the metric {name!r} as {value!r:.60}, not one number.")
    return {name: float(value) for name, value in added.items()}


def _as_json(value: Any, what: str) -> Any:
    """A copy, as it will come back from a checkpoint or reach an actor."""
    try:
        return json.loads(json.dumps(plain(value)))
    except (TypeError, ValueError) as error:
        raise TroupeError(
            f"{what} must be numbers, text, lists and dicts, since it is saved with the run: {error}."
        ) from None

"""Calls users' callbacks at each row of metrics, and keeps what they have asked of the run."""

import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...actors.evaluator import Evaluation
from ...actors.trained_policy import TrainedPolicy
from ...agents import Parts
from ...configs.hyperparameters import Hyperparameters, hyperparameters_in, read_hyperparameters
from ...configs.layers import Layer
from ...configs.yaml_text import plain
from ...environments.host.calls import SET_PARAMS, Call
from ...learners import Learner
from ...learners.layout import Trees
from ...runtime.errors import TroupeError
from ...runtime.references import resolve
from ...runtime.typed_json import decode, encode
from ...runtime.users_code import users_line
from ..storage.run_folder import RunFolder
from .changing import check_change

_FORMAT_VERSION = 2  # Format 1 had no number, and was plain JSON.
ASKED = "asked"


class LiveRun:
    """`callback(run, row)` gets this as `run`.

    `evaluation` is the one that this row reports or None, and `memory` a dict that is saved with every checkpoint,
    for whatever a callback must know after a resume.
    """

    def __init__(
        self, folder: RunFolder, parts: Parts, learner: Learner, call: Callable[[Call], None], can_restart: bool
    ) -> None:
        self._folder, self._parts, self._learner, self._call = folder, parts, learner, call
        self._can_restart = can_restart
        self.evaluation: Evaluation | None = None
        self.memory: dict[Any, Any] = {}
        self.calls: list[Call] = []
        self.asked: Hyperparameters = {}
        self.is_stopping = False

    @property
    def folder(self) -> Path:
        """The run folder, wherever it now is."""
        return self._folder.path

    @property
    def config(self) -> Any:
        """The agent's settings, as they are now."""
        return self._parts.config

    def change(self, **settings: Any) -> None:
        """Go on after this row with other numbers, as `resume` would: `run.change(learning_rate=1e-4)`."""
        plan = self._parts.plan
        if not self._can_restart:
            raise TroupeError(
                "run.change cannot start again learners in other processes, or roles that were started by hand. "
                "Call run.stop(), and give the numbers to `troupe resume`."
            )
        numbers = read_hyperparameters(Layer(settings), type(self.config), plan.run.agent, "during a run")
        now = hyperparameters_in(self.config)
        if asked := {name: value for name, value in (self.asked | numbers).items() if value != now.get(name)}:
            check_change(plan, asked)
        self.asked = asked

    def params(self) -> Trees:
        """Return a copy of every group's parameters."""
        return self._learner.params()

    def policy(self) -> TrainedPolicy:
        """Return the policy as it is now, like the one that `load_policy` gives."""
        return self._parts.policy(self._learner)

    def call_environments(self, method: str, *args: Any, **kwargs: Any) -> None:
        """Call a method on every training environment. Those that start later, as on a resume, get every call too."""
        encoded = _encode((method, list(args), kwargs), f"the arguments of {method}")
        self._call(Call(*decode(encoded)))
        self.calls.append(Call(*decode(encoded)))  # a copy of its own, which no environment can have changed

    def set_env_params(self, **params: Any) -> None:
        """Change these parameters of an environment in JAX, from each training environment's next episode on."""
        self.call_environments(SET_PARAMS, **params)

    def stop(self) -> None:
        """End the run after this row. It evaluates and saves, and `train` returns its `Result`."""
        self.is_stopping = True


class Callbacks:
    def __init__(self, references: Sequence[str]) -> None:
        self._callbacks = [(reference, _make(reference)) for reference in references]
        self._memory = encode({})  # as the last callback that succeeded left it
        self.calls: list[Call] = []
        self._run: LiveRun | None = None

    @property
    def asked(self) -> Hyperparameters:
        """The changes of hyperparameters that take effect when the run has restarted from its next checkpoint."""
        return self._run.asked if self._run else {}

    @property
    def has_stopped_the_run(self) -> bool:
        return self._run is not None and self._run.is_stopping

    def attach(self, run: LiveRun) -> None:
        self._run, run.memory, run.calls = run, decode(self._memory), self.calls

    def see(self, row: dict[str, float], evaluation: Evaluation | None) -> None:
        """Calls every callback, and adds their metrics to `row`."""
        assert self._run
        self._run.evaluation = evaluation
        for reference, callback in self._callbacks:
            seen = dict(row)
            try:
                returned = callback(self._run, seen)
            except Exception as error:
                cause = str(error) if isinstance(error, TroupeError) else f"{error!r}, at {users_line(error)}"
                raise TroupeError(f"callback {reference} failed at step {row['steps']:,}: {cause}") from error
            row |= _metrics(seen, returned, row, reference)
            self._memory = _encode(self._run.memory, f"what callback {reference} keeps in run.memory")

    def state(self) -> dict[str, Any]:
        calls = [encode(tuple(call)) for call in self.calls]
        return {"format": _FORMAT_VERSION, "memory": self._memory, "calls": calls, ASKED: self.asked}

    def restore(self, state: Mapping[str, Any]) -> None:
        if "format" not in state:
            state = {"memory": encode(state["memory"]), "calls": [encode(call) for call in state["calls"]]}
        self._memory, self.calls = state["memory"], [Call(*decode(call)) for call in state["calls"]]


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
    """Returns the metrics that a callback has returned, or has added to its copy of the row."""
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


def _encode(value: Any, what: str) -> Any:
    try:
        return encode(value)
    except (TypeError, RecursionError) as error:
        raise TroupeError(
            f"{what} must be numbers, text and arrays, in plain lists, tuples, sets and dicts, since it is saved with "
            f"the run: {error}."
        ) from None

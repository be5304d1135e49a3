"""What an agent declares about learning. The learner does the rest."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np
import optax

from ..runtime.errors import TroupeError, suggestion
from .debugging.watching import check_finite
from .gradients import sum_over_devices

Batch = TypeVar("Batch")
Params = Any
Scalar = jax.Array | np.ndarray | float
_ONE_FOR_EACH_STEP = ("reward", "discount", "first", "last")  # the fields of a batch that have no further axes


class Ratio(NamedTuple):
    """A metric logged as the sum of its numerators over the sum of its denominators, across updates and devices."""

    numerator: Scalar
    denominator: Scalar


@dataclass(frozen=True)
class LossInputs(Generic[Batch]):
    """What a loss or a `prepare` step sees. With several devices, each batch is this device's share."""

    params: Mapping[str, Params]
    targets: Mapping[str, Params]
    batch: Batch
    weights: jax.Array  # [B] importance weights; ones unless replay is prioritised
    key: jax.Array
    learner_steps: jax.Array
    progress: jax.Array  # from 0 to 1 over the run
    axis_name: str | None = None
    raw_batch: Any = None  # the same rows as replay gave them, before any `prepare` step
    batches: Mapping[str, Any] = field(default_factory=dict)  # one from each of the agent's `datasets`
    results: Mapping[str, Any] = field(default_factory=dict)  # from the earlier objectives of this update

    def mean(self, values: jax.Array) -> jax.Array:
        """Returns the mean of `values` over the whole batch, across devices."""
        if self.axis_name is None:
            return values.mean()
        return sum_over_devices(values.mean(), self.axis_name) / jax.lax.axis_size(self.axis_name)


@dataclass(frozen=True)
class Loss:
    """What a loss returns, when a bare scalar is not enough. Adding to it keeps metrics and priorities."""

    value: Scalar
    metrics: Mapping[str, Scalar | Ratio] = field(default_factory=dict)
    priorities: jax.Array | None = None  # [B]
    state: Mapping[str, Params] = field(default_factory=dict)  # new values for groups that no optimiser trains
    results: Mapping[str, Any] = field(default_factory=dict)  # later objectives read these, without their gradients

    def __add__(self, other: "Loss | Scalar") -> "Loss":
        other = other if isinstance(other, Loss) else Loss(other)
        priorities = self.priorities if other.priorities is None else other.priorities
        metrics, state = merge_metrics(self.metrics, other.metrics), {**self.state, **other.state}
        return Loss(self.value + other.value, metrics, priorities, state, {**self.results, **other.results})

    __radd__ = __add__

    def __mul__(self, factor: Scalar) -> "Loss":
        return dataclasses.replace(self, value=self.value * factor)

    __rmul__ = __mul__

    def __sub__(self, other: "Loss | Scalar") -> "Loss":
        return self + -1.0 * other


@dataclass(frozen=True)
class Prepared:
    """What a `prepare` step returns: the batch for the later steps and the losses, and new values for any groups.

    With several devices, a group gets the mean of their values.
    """

    batch: Any
    params: Mapping[str, Params] = field(default_factory=dict)
    metrics: Mapping[str, Scalar | Ratio] = field(default_factory=dict)
    raw_batch: Any = None  # A step that rearranges the batch's rows does the same to `step.raw_batch`.
    batches: Mapping[str, Any] = field(default_factory=dict)  # those of `step.batches` that it has changed


@dataclass(frozen=True)
class AddedPrepare:
    """A `prepare` function from `Agent.extend`. Its batch is checked, since the agent's own code reads that next."""

    func: Callable[..., Prepared]

    def __call__(self, step: LossInputs[Any], config: Any, networks: Any) -> Prepared:
        prepared = self.func(step, config, networks)
        if isinstance(prepared, Prepared):
            _check_batch(step.batch, prepared.batch, name_of(self))
        return prepared


def _check_batch(given: Any, batch: Any, source: str) -> None:
    """Refuses a batch whose fields no longer fit each other. They may all change shape together, or change type."""
    if jax.tree_util.treedef_is_leaf(jax.tree.structure(batch)) and type(batch) is not type(given):
        raise TroupeError(
            f"{source} returned a value of {describe_value(batch)} as its batch. Return a whole batch, as in "
            "Prepared(step.batch._replace(reward=...))."
        )
    if type(batch) is not type(given) or not hasattr(given, "reward") or not hasattr(given, "discount"):
        return
    old = np.shape(given.reward)
    new = old if old in (np.shape(batch.reward), np.shape(batch.discount)) else np.shape(batch.discount)

    def misfits(items: Any, name: str, shape: tuple[int, ...]) -> list[tuple[int, ...]]:
        shapes = [np.shape(leaf) for leaf in jax.tree.leaves(getattr(items, name, ()))]
        return [each for each in shapes if (each != shape if name in _ONE_FOR_EACH_STEP else each[:1] != shape[:1])]

    for name in (*_ONE_FOR_EACH_STEP, "observation", "action", "next_observation"):
        if (found := misfits(batch, name, new)) and not misfits(given, name, old):
            raise TroupeError(
                f"{source} returned a batch whose {name} has shape {found[0]}, which does not fit the batch's shape, "
                f"{new}. Look for an axis that was broadcast or reduced by mistake."
            )


class PrepareSteps(tuple[Callable[..., Prepared], ...]):
    """A sequence of `prepare` steps. Calling it runs them in order, each on the batch and groups of the one before."""

    def __call__(self, step: LossInputs[Any], config: Any, networks: Any) -> Prepared:
        params, metrics = dict[str, Params](), dict[str, Any]()
        for prepare in self:
            prepared = prepare(step, config, networks)
            if not isinstance(prepared, Prepared):
                raise TroupeError(f"{name_of(prepare)} returned {type(prepared).__name__}. Return Prepared(batch).")
            if unknown := sorted(prepared.params.keys() - step.params.keys()):
                hint = suggestion(unknown[0], step.params)
                raise TroupeError(f"{name_of(prepare)} changes '{unknown[0]}', which is no group.{hint}")
            check_metrics(prepared.metrics, name_of(prepare))
            check_finite(f"what the prepare step {name_of(prepare)} returned", vars(prepared) | {"metrics": None})
            params, metrics = {**params, **prepared.params}, merge_metrics(metrics, prepared.metrics)
            step = dataclasses.replace(
                step,
                params={**step.params, **params},
                batch=prepared.batch,
                raw_batch=step.raw_batch if prepared.raw_batch is None else prepared.raw_batch,
                batches={**step.batches, **prepared.batches},
            )
        return Prepared(step.batch, params, metrics, step.raw_batch, step.batches)


@dataclass(frozen=True)
class Group:
    """Named parameters. Those that an objective trains get the optimiser, clipping and penalties of the config."""

    init: Callable[[jax.Array], Params]
    target: bool = False  # keep a target copy
    learning_rate: float | None = None  # in place of the config's
    optimizer: optax.GradientTransformation | None = None  # in place of all of the config's, as for duals
    project: Callable[[Params], Params] | None = None  # applied after each update
    rate_factors: Callable[[Params, jax.Array], Params] | None = None  # (params, progress) -> a factor for each array
    optional: bool = False  # a save that lacks it still opens, and it starts from `init`
    inference_only: bool = False  # its network runs in losses as it does when acting, so dropout is off
    needs_gradient: bool = True  # an objective that names it, and gives it no gradient, is refused
    is_added: bool = False  # set by `Agent.extend`, so that the other groups keep their random keys


LossFunction = Callable[[LossInputs[Any], Any, Any], Loss | Scalar]  # of (step, config, networks)
CallLoss = Callable[[LossInputs[Any], Any], Loss]


class Term(NamedTuple):
    """A loss that `Agent.add_term` has added to an objective, and the groups that came with it."""

    loss: LossFunction
    groups: Sequence[str]


def _as_it_is(call: CallLoss, step: LossInputs[Any], networks: Any) -> Loss:
    return call(step, networks)


@dataclass(frozen=True)
class Objective:
    """`loss(step, config, networks)`, plus any `terms`, is minimised over `groups` on every `every`-th update.

    A group takes one optimiser step in an update, with the first objective that names it. A later objective that also
    names it is differentiated just before that step, and adds its gradient to it.

    An update that finds one of the loss's metrics above its entry in `limits` changes nothing, and ends the batch.
    With `target_kl`, the groups' learning rates follow the loss's metric `kl`, as PPO's setting of that name says.
    Where `when(batch)` is false, the objective is left out.

    `around(call, step, networks)` may transform the loss's inputs inside the gradient. For example, a shared torso
    returns `call(replace(step, batch=features), networks)`.
    """

    loss: LossFunction
    groups: Sequence[str]
    every: int = 1
    limits: Mapping[str, float] = field(default_factory=dict)
    target_kl: float | None = None
    around: Callable[[CallLoss, LossInputs[Any], Any], Loss] = _as_it_is
    when: Callable[[Any], jax.Array] | None = None
    is_added: bool = False  # set by `Agent.extend`, so that the other objectives keep their random keys
    terms: Sequence[Term] = ()


@dataclass(frozen=True)
class Schedule:
    """How batches become updates, and how often targets follow.

    `prepare` is a function `(step, config, networks) -> Prepared`, or a sequence of them. They run once for each
    batch, without gradients. The schedule holds them as a sequence that can be called like one.
    """

    batch_size: int
    batches_per_call: int = 1
    epochs: int = 1
    minibatches: int = 1
    prepare: Any = None
    target_period: int = 1
    target_rate: float = 1.0  # 1 copies; less blends
    reset_period: int = 0  # updates between fresh starts of the trained groups; 0 for none
    needs_priorities: bool = True  # prioritised replay is refused if no loss gives priorities

    def __post_init__(self) -> None:
        steps = self.prepare or ()
        object.__setattr__(self, "prepare", PrepareSteps(steps if isinstance(steps, Sequence) else [steps]))

    @property
    def shuffles(self) -> bool:
        """Whether a batch is used in several minibatches or epochs."""
        return self.epochs * self.minibatches > 1


@dataclass(frozen=True)
class BatchSource:
    """Fixed items, from which each update draws `batch_size` at random, across all devices.

    `load()` returns them all as one `Transition` or `Trajectory`. Only the learner calls it. They must fit its device.
    """

    load: Callable[[], Any]
    batch_size: int


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The part of an agent that the learner needs."""

    config: Any
    networks: Any
    groups: Mapping[str, Group]
    objectives: Mapping[str, Objective]  # applied in order
    schedule: Schedule
    datasets: Mapping[str, BatchSource] = field(default_factory=dict)
    describe_items: Callable[[Any], Mapping[str, Any]] = lambda items: {}  # metrics of a call's items, as they came


def name_of(function: Callable[..., Any]) -> str:
    while isinstance(function, functools.partial | AddedPrepare):
        function = function.func
    return f"{function.__module__}:{getattr(function, '__qualname__', type(function).__name__)}"


def describe_value(value: Any) -> str:
    """Returns the shape of an array or a number, or else the value's type."""
    is_numeric = isinstance(value, jax.Array | np.ndarray | np.number | float | int)
    return f"shape {np.shape(value)}" if is_numeric else f"type {type(value).__name__}"


def check_metrics(metrics: Any, source: str) -> None:
    if not isinstance(metrics, Mapping) or not all(isinstance(name, str) for name in metrics):
        raise TroupeError(f"{source} returned metrics as {type(metrics).__name__}. Use a dict from names to scalars.")
    for name, value in metrics.items():
        for number in value if isinstance(value, Ratio) else [value]:
            if (found := describe_value(number)) != describe_value(0.0):
                raise TroupeError(
                    f"{source} returned the metric '{name}' of {found}. Reduce it to a scalar, as with .mean()."
                )


def check_metric_names(names: Iterable[str]) -> None:
    """Refuses a name that occurs twice, since one value would replace the other or be averaged with it."""
    if twice := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise TroupeError(
            f"two metrics are named '{twice[0]}', and the log has room for one. The `prepare` steps, the terms of a "
            "loss and the learner itself all log side by side. Rename the metric that you have added, or to add "
            "a Loss without its metrics, add its `.value`."
        )


def merge_metrics(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the metrics of both, which must have different names."""
    check_metric_names([*first, *second])
    return {**first, **second}

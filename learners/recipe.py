"""What an agent declares about learning. The learner does the rest."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import optax

from ..runtime.errors import TroupeError

Batch = TypeVar("Batch")
Params = Any


class Ratio(NamedTuple):
    """A metric logged as the sum of its numerators over the sum of its denominators, across updates and devices."""

    numerator: Any
    denominator: Any


def check_metric_names(names: Iterable[str]) -> None:
    """Refuses a name that occurs twice, since one value would replace the other or be averaged with it."""
    seen = set()
    for name in names:
        if name in seen:
            raise TroupeError(
                f"two metrics are named '{name}', and the log has room for one. The `prepare` steps, the terms of a "
                "loss and the learner itself all log side by side. Rename the metric that you have added, or to add "
                "a Loss without its metrics, add its `.value`."
            )
        seen.add(name)


def merge_metrics(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the metrics of both, which must have different names."""
    check_metric_names([*first, *second])
    return {**first, **second}


@dataclass(frozen=True)
class LossInputs(Generic[Batch]):
    """What a loss sees. With several devices, `batch` and `weights` are this device's share."""

    params: Mapping[str, Params]
    targets: Mapping[str, Params]
    batch: Batch
    weights: jax.Array  # [B] importance weights; ones unless replay is prioritised
    key: jax.Array
    learner_steps: jax.Array
    progress: jax.Array  # from 0 to 1 over the run
    axis_name: str | None = None

    def mean(self, values: jax.Array) -> jax.Array:
        """The mean of `values` over the whole batch, across devices."""
        return jax.lax.pmean(values.mean(), self.axis_name) if self.axis_name else values.mean()


@dataclass(frozen=True)
class Loss:
    """What a loss returns, when a bare scalar is not enough. Adding to it keeps metrics and priorities."""

    value: Any
    metrics: Mapping[str, Any] = field(default_factory=dict)
    priorities: Any = None  # [B]
    state: Mapping[str, Params] = field(default_factory=dict)  # new values for groups that no optimiser trains

    def __add__(self, other: Any) -> "Loss":
        other = other if isinstance(other, Loss) else Loss(other)
        priorities = self.priorities if other.priorities is None else other.priorities
        metrics, state = merge_metrics(self.metrics, other.metrics), {**self.state, **other.state}
        return Loss(self.value + other.value, metrics, priorities, state)

    __radd__ = __add__

    def __mul__(self, factor: Any) -> "Loss":
        return dataclasses.replace(self, value=self.value * factor)

    __rmul__ = __mul__

    def __sub__(self, other: Any) -> "Loss":
        return self + -1.0 * other


@dataclass(frozen=True)
class Prepared:
    """What a `prepare` step returns: the batch for the losses, and new values for any groups.

    With several devices, a group gets the mean of their values.
    """

    batch: Any
    params: Mapping[str, Params] = field(default_factory=dict)
    metrics: Mapping[str, Any] = field(default_factory=dict)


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


CallLoss = Callable[[LossInputs[Any], Any], Loss]


def _as_it_is(call: CallLoss, step: LossInputs[Any], networks: Any) -> Loss:
    return call(step, networks)


@dataclass(frozen=True)
class Objective:
    """`loss(step, config, networks)` is minimised over `groups`, on every `every`-th update.

    A group takes one optimiser step in an update, with the first objective that names it. A later objective that also
    names it is differentiated just before that step, and adds its gradient to it.

    An update that finds one of the loss's metrics above its entry in `limits` changes nothing, and ends the batch.
    With `target_kl`, the groups' learning rates follow the loss's metric `kl`, as PPO's setting of that name says.
    `around(call, step, networks)` runs inside the gradient, and gives the `Loss` from `call(step, networks)` on
    inputs of its own making. Where `when(batch)` is false, the objective is left out.
    """

    loss: Callable[..., Any]
    groups: Sequence[str]
    every: int = 1
    limits: Mapping[str, float] = field(default_factory=dict)
    target_kl: float | None = None
    around: Callable[[CallLoss, LossInputs[Any], Any], Loss] = _as_it_is
    when: Callable[[Any], jax.Array] | None = None
    is_added: bool = False  # set by `Agent.extend`, so that the other objectives keep their random keys


@dataclass(frozen=True)
class Schedule:
    """How batches become updates, and how often targets follow."""

    batch_size: int
    batches_per_call: int = 1
    epochs: int = 1
    minibatches: int = 1
    prepare: Callable[..., Prepared] | None = None  # `(step, config, networks)`, once per batch, without gradients
    target_period: int = 1
    target_rate: float = 1.0  # 1 copies; less blends

    @property
    def shuffles(self) -> bool:
        """Whether a batch is used in several minibatches or epochs."""
        return self.epochs * self.minibatches > 1


@dataclass(frozen=True, kw_only=True)
class Recipe:
    config: Any
    networks: Any
    groups: Mapping[str, Group]
    objectives: Mapping[str, Objective]  # applied in order
    schedule: Schedule

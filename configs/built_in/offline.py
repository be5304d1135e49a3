"""The configs of the agents that learn from a dataset, or from a teacher."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from ..agent import (
    ActingConfig,
    AdvantageWeightedConfig,
    CriticsConfig,
    OfflineConfig,
    OffPolicyConfig,
    Ranges,
    ReplayedCoreConfig,
    check_replay_can_fill,
)
from ..settings import setting
from .off_policy import SACConfig, TD3Config


@dataclass(frozen=True, kw_only=True)
class BCConfig(ReplayedCoreConfig, OfflineConfig):
    """The settings of BC."""

    search_ranges: ClassVar[Ranges] = {"batch_size": [64, 256]}

    learning_rate: float = 1e-3
    learning_rate_schedule: Literal["constant", "linear", "cosine"] = "cosine"
    bc_loss: Literal["log_likelihood", "mse"] = setting("log_likelihood")
    """The built-in loss."""


@dataclass(frozen=True, kw_only=True)
class CRRConfig(AdvantageWeightedConfig):
    """The settings of CRR."""

    target_period: int = setting(100, at_least=1)
    """Updates between copies to the targets."""
    action_samples: int = setting(4, at_least=1, at_most=10_000)
    """Actions drawn to estimate a state's value."""
    weighting: Literal["exp", "binary"] = setting("exp")
    """Weigh actions by exp(A / β), or by whether A > 0."""


@dataclass(frozen=True, kw_only=True)
class IQLConfig(CriticsConfig, OffPolicyConfig, AdvantageWeightedConfig):
    """The settings of IQL."""

    search_ranges: ClassVar[Ranges] = {"expectile": "0.6..0.95", "n_step": None}

    learning_rate_schedule: Literal["constant", "linear", "cosine"] = "cosine"
    hidden_sizes: tuple[int, ...] = (128, 128)
    learning_rate: float = 2e-3
    batch_size: int = 128
    updates_per_call: int = 50
    max_weight: float = 10.0
    expectile: float = setting(0.7, above=0, below=1)
    """0.5 values the data's mean action, and near 1 its best (τ)."""
    target_rate: float = setting(0.02, above=0, at_most=1)
    """Share of the critics blended into their targets."""


@dataclass(frozen=True, kw_only=True)
class TD3BCConfig(TD3Config, OfflineConfig):
    """The settings of TD3+BC."""

    search_ranges: ClassVar[Ranges] = {"value_weight": "log:1..100", "exploration_noise": None, "n_step": None}

    n_step: int = 1
    updates_per_call: int = 50
    value_weight: float = setting(2.5, at_least=0)
    """Weight of the critic's value, beside that of cloning (α)."""


@dataclass(frozen=True, kw_only=True)
class CQLConfig(SACConfig, OfflineConfig):
    """The settings of CQL."""

    search_ranges: ClassVar[Ranges] = {"conservatism": "log:0.003..1", "n_step": None}

    n_step: int = 1
    updates_per_call: int = 50
    conservatism: float = setting(0.03, at_least=0)
    """Weight of the penalty on the values of other actions (α)."""
    softness: float = setting(0.1, above=0)
    """Temperature of the soft maximum, in units of scaled reward."""
    action_samples: int = setting(2, at_least=1, at_most=1000)
    """For continuous actions: draws from the policy, and as many uniform ones."""


@dataclass(frozen=True, kw_only=True)
class DAggerConfig(ActingConfig):
    """The settings of DAgger."""

    search_ranges: ClassVar[Ranges] = {"samples_per_insert": [64, 256, 1024]}

    hidden_sizes: tuple[int, ...] = (128, 128)
    learning_rate: float = 2e-3
    learning_rate_schedule: Literal["constant", "linear", "cosine"] = "cosine"
    teacher: str | dict[str, Any] | None = setting(None)
    """A run's folder, or MODULE:FUNCTION of an observation."""
    batch_size: int = setting(128, at_least=1, at_most=2**24)
    """Steps in a batch, across all devices."""
    replay_size: int = setting(1_000_000, at_least=1, at_most=2**40, fixed=True)
    """Labelled steps that are kept."""
    min_replay_size: int = setting(128, at_least=1, fixed=True)
    """Steps collected before learning starts."""
    samples_per_insert: float = setting(256.0, above=0)
    """Steps sampled for each step taken."""
    updates_per_call: int = setting(16, at_least=1, at_most=100_000)
    """Updates in one device call; actors get parameters after each."""

    def __post_init__(self) -> None:
        check_replay_can_fill(self.min_replay_size, self.replay_size)

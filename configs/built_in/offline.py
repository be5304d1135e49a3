"""The configs of the agents that learn from a dataset."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from ..agent import (
    AdvantageWeightedConfig,
    CriticsConfig,
    OfflineConfig,
    OffPolicyConfig,
    Ranges,
)
from ..settings import setting


@dataclass(frozen=True, kw_only=True)
class BCConfig(OfflineConfig):
    """The settings of BC. `troupe train bc --help` explains each."""

    search_ranges: ClassVar[Ranges] = {"batch_size": [64, 256]}

    learning_rate: float = 1e-3
    learning_rate_schedule: Literal["constant", "linear", "cosine"] = "cosine"
    bc_loss: Literal["log_likelihood", "mse"] = setting("log_likelihood", "The built-in loss.")


@dataclass(frozen=True, kw_only=True)
class CRRConfig(AdvantageWeightedConfig):
    """The settings of CRR. `troupe train crr --help` explains each."""

    target_period: int = setting(100, "Updates between copies to the targets.", at_least=1)
    action_samples: int = setting(4, "Actions drawn to estimate a state's value.", at_least=1, at_most=10_000)
    weighting: Literal["exp", "binary"] = setting("exp", "Weigh actions by exp(A / β), or by whether A > 0.")


@dataclass(frozen=True, kw_only=True)
class IQLConfig(CriticsConfig, OffPolicyConfig, AdvantageWeightedConfig):
    """The settings of IQL. `troupe train iql --help` explains each."""

    search_ranges: ClassVar[Ranges] = {"expectile": "0.6..0.95", "n_step": None}

    learning_rate_schedule: Literal["constant", "linear", "cosine"] = "cosine"
    hidden_sizes: tuple[int, ...] = (128, 128)
    learning_rate: float = 2e-3
    batch_size: int = 128
    updates_per_call: int = 50
    max_weight: float = 100.0
    expectile: float = setting(0.7, "0.5 values the data's mean action, and near 1 its best (τ).", above=0, below=1)
    target_rate: float = setting(0.02, "Share of the critics blended into their targets.", above=0, at_most=1)

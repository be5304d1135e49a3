from dataclasses import dataclass
from typing import Literal

from ..agent import MOST_CRITICS, AdvantageWeightedConfig
from ..settings import setting


@dataclass(frozen=True, kw_only=True)
class IQLConfig(AdvantageWeightedConfig):
    """The settings of IQL. `troupe train iql --help` explains each."""

    learning_rate_schedule: Literal["constant", "linear", "cosine"] = "cosine"
    temperature: float = 0.3
    max_weight: float = 100.0
    critics: int = setting(2, "Critics, of which the smallest value is used.", at_least=1, at_most=MOST_CRITICS)
    expectile: float = setting(0.7, "0.5 values the data's mean action, and near 1 its best (τ).", above=0, below=1)
    target_rate: float = setting(0.005, "Share of the critics blended into their targets.", above=0, at_most=1)

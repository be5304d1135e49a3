from dataclasses import dataclass
from typing import Literal

from ..agent import ContinuousControlConfig
from ..settings import setting


@dataclass(frozen=True, kw_only=True)
class DDPGConfig(ContinuousControlConfig):
    """The settings of DDPG. `troupe train ddpg --help` explains each."""

    learning_rate: float = 1e-3
    target_period: int = setting(1, "Updates between target updates; with target_rate 1, a copy.", at_least=1)
    dqda_clipping: float | None = setting(None, "Clip each example's dQ/da to this norm.", above=0)
    exploration: Literal["gaussian", "ou"] = setting("gaussian", "Independent, or Ornstein-Uhlenbeck noise.")
    exploration_noise: float = setting(0.1, "Deviation of action noise, in half action ranges.", at_least=0)
    ou_damping: float = setting(0.15, "How fast Ornstein-Uhlenbeck noise returns to 0 (θ).", at_least=0, at_most=1)

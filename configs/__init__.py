"""Typed configs, the files that fill them, and the tuned presets."""

from .agent import (
    ActorCriticConfig,
    AgentConfig,
    ContinuousControlConfig,
    EntropyConfig,
    OfflineConfig,
    OffPolicyConfig,
    OnlineConfig,
)
from .run import RunConfig
from .settings import setting

__all__ = [
    "ActorCriticConfig",
    "AgentConfig",
    "ContinuousControlConfig",
    "EntropyConfig",
    "OffPolicyConfig",
    "OfflineConfig",
    "OnlineConfig",
    "RunConfig",
    "setting",
]

from dataclasses import dataclass

from ..agent import ContinuousControlConfig, EntropyConfig
from ..settings import setting


@dataclass(frozen=True, kw_only=True)
class SACConfig(EntropyConfig, ContinuousControlConfig):
    """The settings of SAC. `troupe train sac --help` explains each."""

    learning_rate: float = 1e-3
    target_entropy_share: float = setting(
        0.3, "For discrete actions: entropy to tune α towards, as a share of the most.", above=0, below=1
    )

from dataclasses import dataclass

from ..agent import EntropyConfig, Normalization
from ..settings import setting


@dataclass(frozen=True, kw_only=True)
class CrossQConfig(EntropyConfig):
    """The settings of CrossQ. `troupe train crossq --help` explains each."""

    learning_rate: float = 1e-3
    momentum: float = 0.5
    normalization: Normalization = "renorm"
    policy_delay: int = setting(3, "Critic updates for each update of the policy and α.", at_least=1)

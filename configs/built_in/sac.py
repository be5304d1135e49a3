from dataclasses import dataclass

from ..agent import ContinuousControlConfig
from ..settings import setting


@dataclass(frozen=True, kw_only=True)
class SACConfig(ContinuousControlConfig):
    """The settings of SAC. `troupe train sac --help` explains each."""

    learning_rate: float = 1e-3
    initial_temperature: float = setting(1.0, "First weight of the entropy (α).", above=0)
    temperature_learning_rate: float = setting(1e-3, "Adam's rate for log α; 0 keeps α fixed.", at_least=0)
    target_entropy: float = setting(-1.0, "Entropy to tune α towards, for each action dimension.")

from dataclasses import dataclass
from typing import Literal

from ..agent import AdvantageWeightedConfig
from ..settings import setting


@dataclass(frozen=True, kw_only=True)
class CRRConfig(AdvantageWeightedConfig):
    """The settings of CRR. `troupe train crr --help` explains each."""

    target_period: int = setting(100, "Updates between copies to the targets.", at_least=1)
    action_samples: int = setting(4, "Actions drawn to estimate a state's value.", at_least=1, at_most=10_000)
    weighting: Literal["exp", "binary"] = setting("exp", "Weigh actions by exp(A / β), or by whether A > 0.")

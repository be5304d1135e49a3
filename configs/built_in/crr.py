from dataclasses import dataclass
from typing import Literal

from ..agent import OfflineConfig
from ..settings import setting


@dataclass(frozen=True, kw_only=True)
class CRRConfig(OfflineConfig):
    """The settings of CRR. `troupe train crr --help` explains each."""

    learning_rate: float = 1e-3
    discount: float = setting(0.99, "Discount factor γ.", at_least=0, at_most=1)
    target_period: int = setting(100, "Updates between copies to the targets.", at_least=1)
    action_samples: int = setting(4, "Actions drawn to estimate a state's value.", at_least=1)
    weighting: Literal["exp", "binary"] = setting("exp", "Weigh actions by exp(A / β), or by whether A > 0.")
    temperature: float = setting(1.0, "β of the exponential weights.", above=0)
    max_weight: float = setting(20.0, "Cap on the exponential weights.", above=0)

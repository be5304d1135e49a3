from dataclasses import dataclass

from ..agent import MOST_CRITICS, ContinuousControlConfig
from ..settings import setting


@dataclass(frozen=True, kw_only=True)
class TD3Config(ContinuousControlConfig):
    """The settings of TD3. `troupe train td3 --help` explains each."""

    learning_rate: float = 1e-3
    critics: int = setting(2, "Critics, of which the smallest value is used.", at_least=1, at_most=MOST_CRITICS)
    policy_delay: int = setting(2, "Critic updates for each update of the policy and the targets.", at_least=1)
    exploration_noise: float = setting(0.1, "Deviation of action noise, in half action ranges.", at_least=0)
    smoothing_noise: float = setting(0.2, "Deviation of the noise on target actions.", at_least=0)
    smoothing_clip: float = setting(0.5, "Bound of the noise on target actions.", at_least=0)

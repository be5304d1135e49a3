from dataclasses import dataclass

from ...runtime.errors import TroupeError
from ..agent import ActorCriticConfig, TrustRegionConfig
from ..settings import setting


@dataclass(frozen=True, kw_only=True)
class VMPOConfig(TrustRegionConfig, ActorCriticConfig):
    """The settings of V-MPO. `troupe train vmpo --help` explains each."""

    learning_rate: float = 1e-3
    num_envs: int = 16
    sequence_length: int = 50
    normalize_rewards: bool = False
    batch_size: int = setting(8, "Sequences in a batch, across all devices.", at_least=1, at_most=2**24)
    target_period: int = setting(4, "Updates between copies to the target policy, which acts.", at_least=1)
    gae_lambda: float = setting(1.0, "λ of the value targets and advantages.", at_least=0, at_most=1)
    top_fraction: float = setting(
        0.5, "Share of steps, by advantage, that the policy is fitted to.", above=0, at_most=1
    )
    center_weights: bool = setting(False, "Subtract the mean weight, and add the exact KL that it stands for.")
    entropy_cost: float = setting(0.0, "Weight of an entropy bonus.", at_least=0)
    importance_weights: bool = setting(False, "Reweight steps from older actors towards the target policy.")
    mask_episode_starts: bool = setting(False, "Give each episode's first step a restarting weight of 0.")
    normalize_values: bool = setting(True, "Normalise value targets with PopArt.")

    def __post_init__(self) -> None:
        if self.top_fraction * self.batch_size * self.sequence_length < 1:
            raise TroupeError(f"top_fraction ({self.top_fraction}) leaves no step of a batch. Raise it or batch_size.")

"""The configs of the agents that learn from fresh steps."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from ...runtime.errors import TroupeError
from ..agent import (
    LONGEST_SEQUENCE,
    ActorCriticConfig,
    Normalization,
    OnlineConfig,
    Ranges,
    TrustRegionConfig,
)
from ..settings import setting


@dataclass(frozen=True, kw_only=True)
class PQNConfig(OnlineConfig):
    """The settings of PQN."""

    search_ranges: ClassVar[Ranges] = {"trace_decay": "0.5..0.95", "epsilon_end": "log:0.01..0.2"}

    num_envs: int = 32
    hidden_sizes: tuple[int, ...] = (128, 128)
    normalization: Normalization = "layer"
    learning_rate: float = 5e-4
    learning_rate_schedule: Literal["constant", "linear", "cosine"] = "linear"
    max_gradient_norm: float | None = 10.0
    sequence_length: int = setting(32, at_least=1, at_most=LONGEST_SEQUENCE, fixed=True)
    """Steps of each environment in a batch."""
    epochs: int = setting(4, at_least=1, at_most=10_000)
    """Passes over each batch."""
    minibatches: int = setting(8, at_least=1, at_most=2**24)
    """Updates in each pass."""
    policy_lag: int = setting(0, at_least=0, at_most=1, fixed=True)
    """With 1, act while the learner learns from the batch before."""
    trace_decay: float = setting(0.65, at_least=0, at_most=1)
    """λ of the returns; 0 gives one-step Q-learning."""
    epsilon_start: float = setting(1.0, at_least=0, at_most=1)
    """Chance of a random action at the start."""
    epsilon_end: float = setting(0.05, at_least=0, at_most=1)
    """Chance of a random action in the end."""
    exploration_fraction: float = setting(0.2, above=0, at_most=1)
    """Share of the run over which ε falls."""


@dataclass(frozen=True, kw_only=True)
class PPOConfig(ActorCriticConfig):
    """The settings of PPO."""

    search_ranges: ClassVar[Ranges] = {"gae_lambda": "0.8..0.98", "entropy_cost": "log:1e-4..0.03"}

    learning_rate: float = 1.5e-3
    learning_rate_schedule: Literal["constant", "linear", "cosine"] = "linear"
    optimizer_epsilon: float = 1e-5
    max_gradient_norm: float | None = 0.5
    num_envs: int = 16
    sequence_length: int = 64
    initial_scale: float = 0.6
    epochs: int = setting(8, at_least=1, at_most=10_000)
    """Passes over each batch."""
    minibatches: int = setting(8, at_least=1, at_most=2**24)
    """Updates in each pass."""
    policy_lag: int = setting(0, at_least=0, at_most=1, fixed=True)
    """With 1, act while the learner learns from the batch before."""
    gae_lambda: float = setting(0.92, at_least=0, at_most=1)
    """λ of generalised advantage estimation."""
    clip_range: float = setting(0.2, above=0)
    """How far the probability ratio may move from 1."""
    decay_clip_range: bool = setting(False)
    """Shrink clip_range linearly to zero over the run."""
    value_clip_range: float | None = setting(None, above=0)
    """How far a value may move from its old estimate."""
    max_kl: float | None = setting(None, above=0)
    """Stop a batch's epochs once the policy has moved by this KL."""
    target_kl: float | None = setting(None, above=0)
    """Adapt the learning rate, so that updates keep about this KL."""
    entropy_cost: float = setting(0.0, at_least=0)
    """Weight of the entropy bonus."""
    final_entropy_cost: float | None = setting(None, at_least=0)
    """Move entropy_cost to this, linearly over the run."""
    normalize_advantages: bool = setting(True)
    """Standardise advantages within each minibatch."""
    min_advantage_std: float = setting(0.1, at_least=0, before=0.0)
    """Standardising never divides by less, so that noise is not blown up."""
    reuse_values: bool = setting(True, before=False)
    """On images, keep the values from acting in place of a second pass."""


@dataclass(frozen=True, kw_only=True)
class IMPALAConfig(ActorCriticConfig):
    """The settings of IMPALA."""

    search_ranges: ClassVar[Ranges] = {"vtrace_lambda": "0.7..1.0", "entropy_cost": "log:1e-3..0.03"}

    learning_rate: float = 2e-3
    learning_rate_schedule: Literal["constant", "linear", "cosine"] = "linear"
    num_envs: int = 16
    batch_size: int = setting(8, at_least=1, at_most=2**24)
    """Sequences in a batch, across all devices."""
    sequence_period: int | None = setting(None, at_least=1, at_most=LONGEST_SEQUENCE, fixed=True)
    """Steps between sequence starts; by default their length."""
    entropy_cost: float = setting(0.01, at_least=0)
    """Weight of the entropy bonus."""
    vtrace_lambda: float = setting(1.0, at_least=0, at_most=1)
    """λ of the V-trace return."""
    max_importance_weight: float = setting(1.0, above=0)
    """Truncation of importance weights (ρ̄)."""
    center_advantages: bool = setting(True)
    """Subtract the batch's mean from the advantages."""


@dataclass(frozen=True, kw_only=True)
class VMPOConfig(TrustRegionConfig, ActorCriticConfig):
    """The settings of V-MPO."""

    search_ranges: ClassVar[Ranges] = {"gae_lambda": "0.7..1.0"}

    learning_rate: float = 1e-3
    num_envs: int = 16
    sequence_length: int = 50
    batch_size: int = setting(8, at_least=1, at_most=2**24)
    """Sequences in a batch, across all devices."""
    target_period: int = setting(4, at_least=1)
    """Updates between copies to the target policy, which acts."""
    gae_lambda: float = setting(1.0, at_least=0, at_most=1)
    """λ of the value targets and advantages."""
    top_fraction: float = setting(0.5, above=0, at_most=1)
    """Share of steps, by advantage, that the policy is fitted to."""
    center_weights: bool = setting(False)
    """Subtract the mean weight, and add the exact KL that it stands for."""
    entropy_cost: float = setting(0.0, at_least=0)
    """Weight of an entropy bonus."""
    importance_weights: bool = setting(False)
    """Reweight steps from older actors towards the target policy."""
    mask_episode_starts: bool = setting(False)
    """Give each episode's first step a restarting weight of 0."""
    normalize_values: bool = setting(True)
    """Normalise value targets with PopArt."""

    def __post_init__(self) -> None:
        if self.top_fraction * self.batch_size * self.sequence_length < 1:
            raise TroupeError(f"top_fraction ({self.top_fraction}) leaves no step of a batch. Raise it or batch_size.")

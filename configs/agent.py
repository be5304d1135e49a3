"""The fields that agents share. Each agent's own fields are in its file."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from ..runtime.errors import TroupeError
from .settings import setting

Normalization = Literal["none", "layer", "batch", "renorm"]
Products = Literal["auto", "float32", "bfloat16"]
Core = Literal["none", "lstm", "gru", "transformer"] | str
# What `--search auto` tries, by field. A config's `search_ranges` add to those of its bases, and None removes one.
Ranges = dict[str, str | list[Any] | None]
MOST_SUMMED_STEPS, LONGEST_SEQUENCE = 10_000, 100_000


@dataclass(frozen=True, kw_only=True)
class NetworkConfig:
    hidden_sizes: tuple[int, ...] = setting((256, 256), at_least=1, at_most=2**20)
    """Widths of the dense layers."""
    activation: Literal["relu", "tanh", "elu", "silu"] = setting("relu")
    """Activation of the dense layers."""
    normalization: Normalization = setting("none")
    """After each dense layer; renorm also takes the inputs."""
    image_torso: Literal["nature", "resnet", "flatten"] = setting("nature")
    """Convolutional network for images, or flatten for none."""
    products: Products = setting("float32", before="float32")
    """Type of the torso's products; auto is bfloat16 between wide layers, on a CPU that is faster so."""
    network: str | None = setting(None)
    """MODULE:NAME of a torso in Haiku, Flax or Equinox, in place of the default."""
    policy_keys: tuple[str, ...] | None = setting(None, before=())
    """Keys of the observation that the policy reads; by default all but the privileged ones."""
    normalize_observations: bool = setting(True, before=False)
    """Standardise observations with running statistics."""
    observation_epsilon: float = setting(0.0, at_least=0, before=1e-8, fixed=True)
    """Added to each observation's variance, in its own units squared."""
    per_pixel_statistics: bool = setting(False)
    """With normalize_observations, standardise each pixel of uint8 images too."""


@dataclass(frozen=True, kw_only=True)
class CriticConfig:
    value_keys: tuple[str, ...] = setting(())
    """Keys of the observation that critics read; by default all."""


@dataclass(frozen=True, kw_only=True)
class CriticsConfig:
    critics: int = setting(2, at_least=1, at_most=100, fixed=True)
    """Critics, of which the smallest value is used."""


@dataclass(frozen=True, kw_only=True)
class CoreConfig:
    core: Core = setting("none")
    """Recurrent core after the torso: none, lstm, gru, transformer or MODULE:NAME."""
    core_size: int = setting(64, at_least=1, at_most=2**16, fixed=True)
    """Width of the recurrent core."""


@dataclass(frozen=True, kw_only=True)
class ReplayedCoreConfig(CoreConfig):
    """For agents that are written for transitions, and learn from sequences once they are given a core."""

    sequence_length: int = setting(16, at_least=1, at_most=LONGEST_SEQUENCE, fixed=True)
    """With a core: steps of each sequence that are learned from."""
    burn_in: int = setting(4, at_least=0, at_most=LONGEST_SEQUENCE, fixed=True)
    """With a core: steps before those, which only warm up its state."""


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    search_ranges: ClassVar[Ranges] = {"learning_rate": "log:2e-4..5e-3"}

    learning_rate: float = setting(3e-4, above=0)
    """Peak learning rate."""
    optimizer: str = setting("adam")
    """adam, adamw, rmsprop, sgd (Nesterov), or MODULE:NAME of an optax optimiser."""
    momentum: float = setting(0.9, at_least=0, below=1)
    """Momentum of sgd, and first-moment decay of adam and adamw."""
    optimizer_epsilon: float = setting(1e-8, above=0)
    """Added to the denominator of adam, adamw and rmsprop."""
    weight_decay: float = setting(1e-4, at_least=0)
    """Decoupled weight decay of adamw."""
    learning_rate_schedule: Literal["constant", "linear", "cosine"] = setting("constant")
    """How the rate falls to zero over the run."""
    warmup_updates: int = setting(0, at_least=0)
    """Updates over which the rate first rises from zero."""
    max_gradient_norm: float | None = setting(None, above=0)
    """Clip each group's gradient to this global norm."""
    accumulate: int = setting(1, at_least=1, at_most=100_000)
    """Batches whose gradients are averaged into one update."""
    l1_penalty: float = setting(0.0, at_least=0)
    """Weight of a penalty on the sum of |weights|."""
    l2_penalty: float = setting(0.0, at_least=0)
    """Weight of a penalty on half the sum of squared weights."""
    average_decay: float | None = setting(None, above=0, below=1)
    """Evaluate a moving average of the parameters, with this decay per update."""
    skip_gradient_norm: float | None = setting(None, above=0)
    """Skip an update whose gradient norm is above this."""
    max_skipped_updates: int = setting(100, at_least=1)
    """Stop the run after this many skipped updates in a row."""
    log_layers: bool = setting(False)
    """Log the norms of each layer's gradient, update and weights."""


@dataclass(frozen=True, kw_only=True)
class AgentConfig(OptimizerConfig, NetworkConfig):
    """What every agent can be told. Derive a new agent's config from one of the subclasses below."""

    add: tuple[str, ...] = setting(())
    """Add-ons, such as rnd or MODULE:FUNCTION. Name one to see its flags too."""
    loss: dict[str, str] | str | None = setting(None)
    """MODULE:FUNCTION of a loss of your own; OBJECTIVE=MODULE:FUNCTION names the one it replaces."""
    loss_settings: dict[str, Any] = setting({})
    """Keyword arguments of your own loss."""

    def __post_init__(self) -> None:
        """Subclasses check here what involves several fields."""


@dataclass(frozen=True, kw_only=True)
class RewardConfig:
    search_ranges: ClassVar[Ranges] = {"discount": [0.95, 0.98, 0.99, 0.997]}

    discount: float = setting(0.99, at_least=0, at_most=1)
    """Discount factor γ."""
    normalize_rewards: bool = setting(True, before=False)
    """Divide rewards by a running scale, so that units do not matter."""


@dataclass(frozen=True, kw_only=True)
class ActingConfig(AgentConfig):
    """For agents that step environments."""

    num_envs: int = setting(1, at_least=1, at_most=2**20, fixed=True)
    """Environments that each actor steps as one batch."""


@dataclass(frozen=True, kw_only=True)
class OnlineConfig(RewardConfig, ActingConfig):
    """For agents that step environments, and learn from their rewards."""

    reward_clip: float | None = setting(None, above=0, fixed=True)
    """Clip rewards to plus or minus this for learning."""


@dataclass(frozen=True, kw_only=True)
class OffPolicyConfig(OnlineConfig):
    """For agents that learn from a replay buffer."""

    search_ranges: ClassVar[Ranges] = {"n_step": [1, 3, 5]}

    products: Products = "auto"
    batch_size: int = setting(256, at_least=1, at_most=2**24)
    """Items in a batch, across all devices."""
    n_step: int = setting(1, at_least=1, at_most=MOST_SUMMED_STEPS, fixed=True)
    """Rewards summed before bootstrapping."""
    replay_size: int = setting(1_000_000, at_least=1, at_most=2**40, fixed=True)
    """Items that replay holds."""
    min_replay_size: int = setting(1000, at_least=1, fixed=True)
    """Items collected before learning starts."""
    samples_per_insert: float = setting(256.0, above=0)
    """Items sampled for each item inserted."""
    updates_per_call: int = setting(16, at_least=1, at_most=100_000)
    """Updates in one device call; actors get parameters after each."""
    reset_every: int = setting(0, at_least=0, at_most=2**31 - 1)
    """Updates between fresh starts of the networks; replay is kept."""
    random_shift: int = setting(0, at_least=0, at_most=1000)
    """Move each image by up to this many pixels to learn."""
    prioritized: bool | Literal["auto"] = setting(False)
    """Sample items in proportion to their priority; auto does so only if the loss gives priorities."""
    priority_exponent: float = setting(0.6, at_least=0, fixed=True)
    """How strongly priorities shape sampling (α)."""
    importance_exponent: float = setting(0.4, at_least=0, at_most=1)
    """Exponent of importance weights (β) at the start."""
    anneal_importance: bool = setting(True, before=True)
    """Raise β to 1 over the run."""

    def __post_init__(self) -> None:
        check_replay_can_fill(self.min_replay_size, self.replay_size)


@dataclass(frozen=True, kw_only=True)
class PolicyAndCriticConfig(ReplayedCoreConfig, CriticConfig, OffPolicyConfig):
    critic_learning_rate: float | None = setting(None, above=0)
    """The critic's rate; by default learning_rate."""
    random_steps: int = setting(1000, at_least=0)
    """Steps of uniformly random actions at the start."""
    share_torso: bool | None = setting(None)
    """Policy and critics share a torso; by default, only with a core."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.share_torso is False and self.core != "none":
            raise TroupeError("an off-policy agent has one core, for policy and critics. Leave out share_torso.")


@dataclass(frozen=True, kw_only=True)
class ContinuousControlConfig(PolicyAndCriticConfig):
    """For off-policy agents with a policy, an action-value critic and targets."""

    search_ranges: ClassVar[Ranges] = {"target_rate": "log:0.005..0.05"}

    target_rate: float = setting(0.005, above=0, at_most=1)
    """Share of a network blended into its target (τ)."""


@dataclass(frozen=True, kw_only=True)
class EntropyConfig(CriticsConfig, PolicyAndCriticConfig):
    """For off-policy agents that tune the weight of their entropy, as SAC does."""

    search_ranges: ClassVar[Ranges] = {"target_entropy": "-1.5..0.0"}

    initial_temperature: float = setting(0.05, above=0, fixed=True)
    """First weight of the entropy (α)."""
    temperature_learning_rate: float = setting(1e-3, at_least=0)
    """Adam's rate for log α; 0 keeps α fixed."""
    target_entropy: float = setting(-1.0)
    """Entropy to tune α towards, for each continuous dimension."""


@dataclass(frozen=True, kw_only=True)
class TrustRegionConfig:
    """The bounds of MPO and V-MPO. List it before one of the agent configs among your config's bases."""

    search_ranges: ClassVar[Ranges] = {"temperature_bound": "log:0.02..0.3"}

    temperature_bound: float = setting(0.1, above=0)
    """KL bound on the reweighting of actions (ε_η)."""
    kl_bound: float = setting(0.002, above=0)
    """KL bound on a categorical policy (ε_α)."""
    kl_mean_bound: float = setting(0.01, above=0)
    """KL bound on a Gaussian's mean."""
    kl_scale_bound: float = setting(1e-4, above=0)
    """KL bound on a Gaussian's scale."""
    per_dimension: bool = setting(False)
    """Bound each dimension of a Gaussian by itself."""
    dual_learning_rate: float = setting(1e-2, above=0)
    """Adam's rate for the temperature and multipliers."""


@dataclass(frozen=True, kw_only=True)
class ActorCriticConfig(CoreConfig, CriticConfig, OnlineConfig):
    """For agents that learn a stochastic policy and a state value from fresh sequences."""

    num_envs: int = 8
    hidden_sizes: tuple[int, ...] = (64, 64)
    activation: Literal["relu", "tanh", "elu", "silu"] = "tanh"
    sequence_length: int = setting(20, at_least=1, at_most=LONGEST_SEQUENCE, fixed=True)
    """Consecutive steps in each item."""
    value_cost: float = setting(0.5, at_least=0)
    """Weight of the value (baseline) loss."""
    entropy_reward: float = setting(0.0, at_least=0)
    """Add this times -log π(a|s) to each reward, as SAC does."""
    value_warmup: float = setting(0.0, at_least=0, below=1)
    """Share of the run in which only the value learns; the policy then eases in as long."""
    policy_rate: float = setting(1.0, above=0)
    """Factor on the learning rate of all that the policy uses."""
    share_torso: bool | None = setting(None)
    """Policy and value share a torso; by default, only on images."""
    initial_scale: float = setting(1.0, above=0, fixed=True)
    """Gaussian policy's first deviation, in half action ranges."""
    min_return_std: float = setting(0.0, at_least=0, before=0.01, fixed=True)
    """normalize_rewards never divides by less, in units of reward."""


@dataclass(frozen=True, kw_only=True)
class OfflineConfig(AgentConfig):
    """For agents that learn from a dataset alone."""

    products: Products = "auto"
    batch_size: int = setting(256, at_least=1, at_most=2**24)
    """Transitions in a batch, across all devices."""
    updates_per_call: int = setting(50, at_least=1, at_most=100_000)
    """Updates in one device call."""
    validation_fraction: float = setting(0.1, at_least=0, below=1, fixed=True)
    """Share of episodes held out to validate on."""


@dataclass(frozen=True, kw_only=True)
class AdvantageWeightedConfig(CriticConfig, RewardConfig, OfflineConfig):
    search_ranges: ClassVar[Ranges] = {"temperature": "log:0.01..1.0"}

    learning_rate: float = 1e-3
    temperature: float = setting(0.05, above=0)
    """β of the weights exp(A / β), in units of scaled reward."""
    max_weight: float = setting(20.0, above=0)
    """Cap on the exponential weights."""


def check_replay_can_fill(min_replay_size: int, replay_size: int) -> None:
    if min_replay_size > replay_size:
        raise TroupeError(
            f"min_replay_size ({min_replay_size}) is above replay_size ({replay_size}), "
            "so learning could never start. Lower the first or raise the second."
        )


def check_support(min_value: float, max_value: float) -> None:
    """Of a categorical return distribution."""
    if min_value >= max_value:
        raise TroupeError(f"min_value ({min_value}) must be below max_value ({max_value}).")


def check_batch_divides(batch_size: int, learners: int, devices: int) -> None:
    if batch_size % (learners * devices):
        among = [f"{learners} learners"] * (learners > 1) + [f"{devices} devices"] * (devices > 1)
        raise TroupeError(
            f"a batch of {batch_size} does not divide among {' of '.join(among)}. "
            f"Make batch_size, or for PPO num_envs, a multiple of {learners * devices}. "
            "Where --core turns batch_size steps into sequences, their number must be such a multiple."
        )

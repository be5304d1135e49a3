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
    hidden_sizes: tuple[int, ...] = setting((256, 256), "Widths of the dense layers.", at_least=1, at_most=2**20)
    activation: Literal["relu", "tanh", "elu", "silu"] = setting("relu", "Activation of the dense layers.")
    normalization: Normalization = setting("none", "After each dense layer; renorm also takes the inputs.")
    image_torso: Literal["nature", "resnet", "flatten"] = setting(
        "nature", "Convolutional network for images, or flatten for none."
    )
    products: Products = setting(
        "float32",
        "Type of the torso's products; auto is bfloat16 between wide layers, on a CPU that is faster so.",
        before="float32",
    )
    network: str | None = setting(None, "MODULE:NAME of a torso in Haiku, Flax or Equinox, in place of the default.")
    policy_keys: tuple[str, ...] | None = setting(
        None, "Keys of the observation that the policy reads; by default all but the privileged ones.", before=()
    )
    normalize_observations: bool = setting(True, "Standardise observations with running statistics.", before=False)
    observation_epsilon: float = setting(
        0.0, "Added to each observation's variance, in its own units squared.", at_least=0, before=1e-8, fixed=True
    )
    per_pixel_statistics: bool = setting(
        False, "With normalize_observations, standardise each pixel of uint8 images too."
    )


@dataclass(frozen=True, kw_only=True)
class CriticConfig:
    value_keys: tuple[str, ...] = setting((), "Keys of the observation that critics read; by default all.")


@dataclass(frozen=True, kw_only=True)
class CriticsConfig:
    critics: int = setting(2, "Critics, of which the smallest value is used.", at_least=1, at_most=100, fixed=True)


@dataclass(frozen=True, kw_only=True)
class CoreConfig:
    core: Core = setting("none", "Recurrent core after the torso: none, lstm, gru, transformer or MODULE:NAME.")
    core_size: int = setting(64, "Width of the recurrent core.", at_least=1, at_most=2**16, fixed=True)


@dataclass(frozen=True, kw_only=True)
class ReplayedCoreConfig(CoreConfig):
    """For agents that are written for transitions, and learn from sequences once they are given a core."""

    sequence_length: int = setting(
        16,
        "With a core: steps of each sequence that are learned from.",
        at_least=1,
        at_most=LONGEST_SEQUENCE,
        fixed=True,
    )
    burn_in: int = setting(
        4,
        "With a core: steps before those, which only warm up its state.",
        at_least=0,
        at_most=LONGEST_SEQUENCE,
        fixed=True,
    )


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    search_ranges: ClassVar[Ranges] = {"learning_rate": "log:2e-4..5e-3"}

    learning_rate: float = setting(3e-4, "Peak learning rate.", above=0)
    optimizer: str = setting("adam", "adam, adamw, rmsprop, sgd (Nesterov), or MODULE:NAME of an optax optimiser.")
    momentum: float = setting(0.9, "Momentum of sgd, and first-moment decay of adam and adamw.", at_least=0, below=1)
    optimizer_epsilon: float = setting(1e-8, "Added to the denominator of adam, adamw and rmsprop.", above=0)
    weight_decay: float = setting(1e-4, "Decoupled weight decay of adamw.", at_least=0)
    learning_rate_schedule: Literal["constant", "linear", "cosine"] = setting(
        "constant", "How the rate falls to zero over the run."
    )
    warmup_updates: int = setting(0, "Updates over which the rate first rises from zero.", at_least=0)
    max_gradient_norm: float | None = setting(None, "Clip each group's gradient to this global norm.", above=0)
    accumulate: int = setting(1, "Batches whose gradients are averaged into one update.", at_least=1, at_most=100_000)
    l1_penalty: float = setting(0.0, "Weight of a penalty on the sum of |weights|.", at_least=0)
    l2_penalty: float = setting(0.0, "Weight of a penalty on half the sum of squared weights.", at_least=0)
    average_decay: float | None = setting(
        None, "Evaluate a moving average of the parameters, with this decay per update.", above=0, below=1
    )
    skip_gradient_norm: float | None = setting(None, "Skip an update whose gradient norm is above this.", above=0)
    max_skipped_updates: int = setting(100, "Stop the run after this many skipped updates in a row.", at_least=1)
    log_layers: bool = setting(False, "Log the norms of each layer's gradient, update and weights.")


@dataclass(frozen=True, kw_only=True)
class AgentConfig(OptimizerConfig, NetworkConfig):
    """What every agent can be told. Derive a new agent's config from one of the subclasses below."""

    add: tuple[str, ...] = setting((), "Add-ons, such as rnd or MODULE:FUNCTION. Name one to see its flags too.")
    loss: dict[str, str] | str | None = setting(
        None, "MODULE:FUNCTION of a loss of your own; OBJECTIVE=MODULE:FUNCTION names the one it replaces."
    )
    loss_settings: dict[str, Any] = setting({}, "Keyword arguments of your own loss.")

    def __post_init__(self) -> None:
        """Subclasses check here what involves several fields."""


@dataclass(frozen=True, kw_only=True)
class RewardConfig:
    search_ranges: ClassVar[Ranges] = {"discount": [0.95, 0.98, 0.99, 0.997]}

    discount: float = setting(0.99, "Discount factor γ.", at_least=0, at_most=1)
    normalize_rewards: bool = setting(
        True, "Divide rewards by a running scale, so that units do not matter.", before=False
    )


@dataclass(frozen=True, kw_only=True)
class ActingConfig(AgentConfig):
    """For agents that step environments."""

    num_envs: int = setting(
        1, "Environments that each actor steps as one batch.", at_least=1, at_most=2**20, fixed=True
    )


@dataclass(frozen=True, kw_only=True)
class OnlineConfig(RewardConfig, ActingConfig):
    """For agents that step environments, and learn from their rewards."""

    reward_clip: float | None = setting(None, "Clip rewards to plus or minus this for learning.", above=0, fixed=True)


@dataclass(frozen=True, kw_only=True)
class OffPolicyConfig(OnlineConfig):
    """For agents that learn from a replay buffer."""

    search_ranges: ClassVar[Ranges] = {"n_step": [1, 3, 5]}

    products: Products = "auto"
    batch_size: int = setting(256, "Items in a batch, across all devices.", at_least=1, at_most=2**24)
    n_step: int = setting(1, "Rewards summed before bootstrapping.", at_least=1, at_most=MOST_SUMMED_STEPS, fixed=True)
    replay_size: int = setting(1_000_000, "Items that replay holds.", at_least=1, at_most=2**40, fixed=True)
    min_replay_size: int = setting(1000, "Items collected before learning starts.", at_least=1, fixed=True)
    samples_per_insert: float = setting(256.0, "Items sampled for each item inserted.", above=0)
    updates_per_call: int = setting(
        16, "Updates in one device call; actors get parameters after each.", at_least=1, at_most=100_000
    )
    reset_every: int = setting(
        0, "Updates between fresh starts of the networks; replay is kept.", at_least=0, at_most=2**31 - 1
    )
    random_shift: int = setting(0, "Move each image by up to this many pixels to learn.", at_least=0, at_most=1000)
    prioritized: bool | Literal["auto"] = setting(
        False, "Sample items in proportion to their priority; auto does so only if the loss gives priorities."
    )
    priority_exponent: float = setting(0.6, "How strongly priorities shape sampling (α).", at_least=0, fixed=True)
    importance_exponent: float = setting(0.4, "Exponent of importance weights (β) at the start.", at_least=0, at_most=1)
    anneal_importance: bool = setting(True, "Raise β to 1 over the run.", before=True)

    def __post_init__(self) -> None:
        check_replay_can_fill(self.min_replay_size, self.replay_size)


@dataclass(frozen=True, kw_only=True)
class PolicyAndCriticConfig(ReplayedCoreConfig, CriticConfig, OffPolicyConfig):
    critic_learning_rate: float | None = setting(None, "The critic's rate; by default learning_rate.", above=0)
    random_steps: int = setting(1000, "Steps of uniformly random actions at the start.", at_least=0)
    share_torso: bool | None = setting(None, "Policy and critics share a torso; by default, only with a core.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.share_torso is False and self.core != "none":
            raise TroupeError("an off-policy agent has one core, for policy and critics. Leave out share_torso.")


@dataclass(frozen=True, kw_only=True)
class ContinuousControlConfig(PolicyAndCriticConfig):
    """For off-policy agents with a policy, an action-value critic and targets."""

    search_ranges: ClassVar[Ranges] = {"target_rate": "log:0.005..0.05"}

    target_rate: float = setting(0.005, "Share of a network blended into its target (τ).", above=0, at_most=1)


@dataclass(frozen=True, kw_only=True)
class EntropyConfig(CriticsConfig, PolicyAndCriticConfig):
    """For off-policy agents that tune the weight of their entropy, as SAC does."""

    search_ranges: ClassVar[Ranges] = {"target_entropy": "-1.5..0.0"}

    initial_temperature: float = setting(0.05, "First weight of the entropy (α).", above=0, fixed=True)
    temperature_learning_rate: float = setting(1e-3, "Adam's rate for log α; 0 keeps α fixed.", at_least=0)
    target_entropy: float = setting(-1.0, "Entropy to tune α towards, for each continuous dimension.")


@dataclass(frozen=True, kw_only=True)
class TrustRegionConfig:
    """The bounds of MPO and V-MPO. List it before one of the agent configs among your config's bases."""

    search_ranges: ClassVar[Ranges] = {"temperature_bound": "log:0.02..0.3"}

    temperature_bound: float = setting(0.1, "KL bound on the reweighting of actions (ε_η).", above=0)
    kl_bound: float = setting(0.002, "KL bound on a categorical policy (ε_α).", above=0)
    kl_mean_bound: float = setting(0.01, "KL bound on a Gaussian's mean.", above=0)
    kl_scale_bound: float = setting(1e-4, "KL bound on a Gaussian's scale.", above=0)
    per_dimension: bool = setting(False, "Bound each dimension of a Gaussian by itself.")
    dual_learning_rate: float = setting(1e-2, "Adam's rate for the temperature and multipliers.", above=0)


@dataclass(frozen=True, kw_only=True)
class ActorCriticConfig(CoreConfig, CriticConfig, OnlineConfig):
    """For agents that learn a stochastic policy and a state value from fresh sequences."""

    num_envs: int = 8
    hidden_sizes: tuple[int, ...] = (64, 64)
    activation: Literal["relu", "tanh", "elu", "silu"] = "tanh"
    sequence_length: int = setting(
        20, "Consecutive steps in each item.", at_least=1, at_most=LONGEST_SEQUENCE, fixed=True
    )
    value_cost: float = setting(0.5, "Weight of the value (baseline) loss.", at_least=0)
    entropy_reward: float = setting(0.0, "Add this times -log π(a|s) to each reward, as SAC does.", at_least=0)
    value_warmup: float = setting(
        0.0, "Share of the run in which only the value learns; the policy then eases in as long.", at_least=0, below=1
    )
    policy_rate: float = setting(1.0, "Factor on the learning rate of all that the policy uses.", above=0)
    share_torso: bool | None = setting(None, "Policy and value share a torso; by default, only on images.")
    initial_scale: float = setting(
        1.0, "Gaussian policy's first deviation, in half action ranges.", above=0, fixed=True
    )
    min_return_std: float = setting(
        0.0, "normalize_rewards never divides by less, in units of reward.", at_least=0, before=0.01, fixed=True
    )


@dataclass(frozen=True, kw_only=True)
class OfflineConfig(AgentConfig):
    """For agents that learn from a dataset alone."""

    products: Products = "auto"
    batch_size: int = setting(256, "Transitions in a batch, across all devices.", at_least=1, at_most=2**24)
    updates_per_call: int = setting(50, "Updates in one device call.", at_least=1, at_most=100_000)
    validation_fraction: float = setting(
        0.1, "Share of episodes held out to validate on.", at_least=0, below=1, fixed=True
    )


@dataclass(frozen=True, kw_only=True)
class AdvantageWeightedConfig(CriticConfig, RewardConfig, OfflineConfig):
    search_ranges: ClassVar[Ranges] = {"temperature": "log:0.01..1.0"}

    learning_rate: float = 1e-3
    temperature: float = setting(0.05, "β of the weights exp(A / β), in units of scaled reward.", above=0)
    max_weight: float = setting(20.0, "Cap on the exponential weights.", above=0)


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
            f"Make batch_size, or for PPO num_envs, a multiple of {learners * devices}."
        )

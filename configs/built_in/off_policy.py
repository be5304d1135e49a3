"""The configs of the agents that learn from replay."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from ...runtime.errors import TroupeError
from ..agent import (
    LONGEST_SEQUENCE,
    ContinuousControlConfig,
    Core,
    CoreConfig,
    CriticsConfig,
    EntropyConfig,
    Normalization,
    OffPolicyConfig,
    OnlineConfig,
    Ranges,
    TrustRegionConfig,
    check_replay_can_fill,
    check_support,
)
from ..settings import setting


@dataclass(frozen=True, kw_only=True)
class DQNConfig(OffPolicyConfig):
    """The settings of DQN."""

    search_ranges: ClassVar[Ranges] = {"epsilon_end": "log:0.01..0.2", "target_period": [32, 128, 512]}

    hidden_sizes: tuple[int, ...] = (128, 128)
    learning_rate: float = 1.5e-3
    learning_rate_schedule: Literal["constant", "linear", "cosine"] = "linear"
    max_gradient_norm: float | None = 10.0
    normalization: Normalization = "layer"
    batch_size: int = 128
    n_step: int = 3
    replay_size: int = 100_000
    samples_per_insert: float = 96.0
    updates_per_call: int = 32
    q_loss: Literal["q_learning", "double", "munchausen", "categorical", "double_categorical", "quantile"] = setting(
        "double"
    )
    """The built-in loss."""
    dueling: bool = setting(True)
    """Split action values into a state value and advantages."""
    noisy: bool = setting(False)
    """Give the dense layers learned noise, which explores beside ε."""
    initial_noise: float = setting(0.5, above=0, fixed=True)
    """Noisy layers: their first deviation, times the root of the inputs."""
    target_period: int = setting(64, at_least=1)
    """Updates between copies to the target network."""
    huber_delta: float = setting(1.0, above=0)
    """Error beyond which the loss grows linearly."""
    epsilon_start: float = setting(1.0, at_least=0, at_most=1)
    """Chance of a random action at the start."""
    epsilon_end: float = setting(0.02, at_least=0, at_most=1)
    """Chance of a random action in the end."""
    exploration_fraction: float = setting(0.15, above=0, at_most=1)
    """Share of the run over which ε falls."""
    munchausen_temperature: float = setting(0.01, above=0)
    """Munchausen: entropy temperature (τ)."""
    munchausen_scale: float = setting(0.9, at_least=0, at_most=1)
    """Munchausen: weight of the log-policy bonus (α)."""
    atoms: int = setting(51, at_least=2, at_most=10_000, fixed=True)
    """Categorical and quantile: points in a return distribution."""
    min_value: float = setting(-10.0, fixed=True)
    """Categorical: the lowest atom; rewards are scaled down if returns pass it."""
    max_value: float = setting(10.0, fixed=True)
    """Categorical: the highest atom; rewards are scaled down if returns pass it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_support(self.min_value, self.max_value)


@dataclass(frozen=True, kw_only=True)
class R2D2Config(CoreConfig, OffPolicyConfig):
    """The settings of R2D2."""

    search_ranges: ClassVar[Ranges] = {"target_period": [25, 100, 400]}

    learning_rate: float = 1e-3
    max_gradient_norm: float | None = 10.0
    hidden_sizes: tuple[int, ...] = (64, 64)
    num_envs: int = 16
    batch_size: int = 32
    n_step: int = 5
    replay_size: int = 10_000
    min_replay_size: int = 100
    samples_per_insert: float = 8.0
    updates_per_call: int = 4
    prioritized: bool | Literal["auto"] = True
    priority_exponent: float = 0.9
    importance_exponent: float = 0.6
    anneal_importance: bool = False
    core: Core = "lstm"
    sequence_length: int = setting(20, at_least=1, at_most=LONGEST_SEQUENCE, fixed=True)
    """Steps of each sequence that are learned from."""
    burn_in: int = setting(4, at_least=0, at_most=LONGEST_SEQUENCE, fixed=True)
    """Steps before those, which only warm up the stored state."""
    sequence_period: int = setting(10, at_least=1, at_most=LONGEST_SEQUENCE, fixed=True)
    """Steps between sequence starts."""
    target_period: int = setting(100, at_least=1)
    """Updates between copies to the target network."""
    dueling: bool = setting(True)
    """Split action values into a state value and advantages."""
    rescale_values: bool = setting(True)
    """Learn values squashed by a signed square root."""
    max_priority_weight: float = setting(0.9, at_least=0, at_most=1)
    """Share of the largest error in a priority (η)."""
    epsilon: float = setting(0.4, at_least=0, at_most=1)
    """ε of the environment that explores most."""
    epsilon_spread: float = setting(7.0, at_least=0)
    """The one that explores least has ε to the power 1 + this."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sequence_period > self.sequence_length:
            raise TroupeError("sequence_period must be at most sequence_length, or steps would never be learned from.")


@dataclass(frozen=True, kw_only=True)
class DDPGConfig(ContinuousControlConfig):
    """The settings of DDPG."""

    search_ranges: ClassVar[Ranges] = {"exploration_noise": "0.05..0.4"}

    learning_rate: float = 1e-3
    target_period: int = setting(1, at_least=1)
    """Updates between target updates; with target_rate 1, a copy."""
    dqda_clipping: float | None = setting(None, above=0)
    """Clip each example's dQ/da to this norm."""
    exploration: Literal["gaussian", "ou"] = setting("gaussian")
    """Independent, or Ornstein-Uhlenbeck noise."""
    exploration_noise: float = setting(0.1, at_least=0)
    """Deviation of action noise, in half action ranges."""
    ou_damping: float = setting(0.15, at_least=0, at_most=1)
    """How fast Ornstein-Uhlenbeck noise returns to 0 (θ)."""


@dataclass(frozen=True, kw_only=True)
class _TunedControlConfig(ContinuousControlConfig):
    """The defaults that TD3 and SAC share."""

    hidden_sizes: tuple[int, ...] = (128, 128)
    normalization: Normalization = "layer"
    learning_rate: float = 2e-3
    learning_rate_schedule: Literal["constant", "linear", "cosine"] = "cosine"
    batch_size: int = 128
    n_step: int = 3
    target_rate: float = 0.02


@dataclass(frozen=True, kw_only=True)
class TD3Config(CriticsConfig, _TunedControlConfig):
    """The settings of TD3."""

    search_ranges: ClassVar[Ranges] = {"exploration_noise": "0.05..0.4"}

    policy_delay: int = setting(2, at_least=1)
    """Critic updates for each update of the policy and the targets."""
    exploration_noise: float = setting(0.2, at_least=0)
    """Deviation of action noise, in half action ranges."""
    smoothing_noise: float = setting(0.2, at_least=0)
    """Deviation of the noise on target actions."""
    smoothing_clip: float = setting(0.5, at_least=0)
    """Bound of the noise on target actions."""


@dataclass(frozen=True, kw_only=True)
class SACConfig(_TunedControlConfig, EntropyConfig):
    """The settings of SAC."""

    target_entropy_share: float = setting(0.3, above=0, below=1)
    """For discrete actions: entropy to tune α towards, as a share of the most."""


@dataclass(frozen=True, kw_only=True)
class D4PGConfig(ContinuousControlConfig):
    """The settings of D4PG."""

    search_ranges: ClassVar[Ranges] = {
        "exploration_noise": "0.1..0.4",
        "target_rate": None,
        "target_period": [25, 100, 400],
    }

    learning_rate: float = 1e-3
    normalization: Normalization = "layer"
    n_step: int = 5
    target_rate: float = 1.0
    target_period: int = setting(100, at_least=1)
    """Updates between target updates."""
    exploration_noise: float = setting(0.3, at_least=0)
    """Deviation of action noise, in half action ranges."""
    atoms: int = setting(51, at_least=2, at_most=10_000, fixed=True)
    """Points in the return distribution."""
    min_value: float = setting(-20.0, fixed=True)
    """The lowest atom. Rewards are scaled down if returns pass it."""
    max_value: float = setting(20.0, fixed=True)
    """The highest atom. Rewards are scaled down if returns pass it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_support(self.min_value, self.max_value)


@dataclass(frozen=True, kw_only=True)
class CrossQConfig(EntropyConfig):
    """The settings of CrossQ."""

    learning_rate: float = 1e-3
    momentum: float = 0.5
    normalization: Normalization = "renorm"
    policy_delay: int = setting(3, at_least=1)
    """Critic updates for each update of the policy and α."""


@dataclass(frozen=True, kw_only=True)
class SimbaConfig(EntropyConfig, ContinuousControlConfig):
    """The settings of SimbaV2."""

    search_ranges: ClassVar[Ranges] = {"learning_rate": "log:1e-4..3e-3"}

    hidden_sizes: tuple[int, ...] = setting((512, 512), at_least=1, at_most=2**18)
    """Each critic's blocks, by their one width."""
    policy_sizes: tuple[int, ...] = setting((128,), at_least=1, at_most=2**18)
    """The policy's blocks, likewise."""
    learning_rate: float = 1e-4
    samples_per_insert: float = 512.0
    min_replay_size: int = 5000
    random_steps: int = 5000
    initial_temperature: float = 0.01
    temperature_learning_rate: float = 1e-4
    target_entropy: float = -0.5
    normalization: Literal["none"] = setting("none")
    """None beside that of the blocks, which keep to a sphere."""
    atoms: int = setting(101, at_least=2, at_most=10_000, fixed=True)
    """Points in the return distribution."""
    max_value: float = setting(5.0, above=0, fixed=True)
    """Atoms span plus and minus this, and rewards are scaled down to fit."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("hidden_sizes", "policy_sizes"):
            if len(set(sizes := getattr(self, name))) != 1:
                raise TroupeError(f"{name} must repeat one width for each block, as in [256, 256], not {list(sizes)}.")


@dataclass(frozen=True, kw_only=True)
class XQCConfig(EntropyConfig, ContinuousControlConfig):
    """The settings of XQC."""

    hidden_sizes: tuple[int, ...] = setting((128, 128, 128), at_least=1, at_most=2**20)
    """Widths of each critic's layers."""
    policy_sizes: tuple[int, ...] = setting((128, 128), at_least=1, at_most=2**20)
    """Widths of the policy's layers."""
    normalization: Literal["none"] = setting("none")
    """None beside the batch norm that every layer has."""
    learning_rate: float = 2e-3
    learning_rate_schedule: Literal["constant", "linear", "cosine"] = "linear"
    batch_size: int = 128
    n_step: int = 3
    discount: float = 0.985
    target_rate: float = 0.02
    initial_temperature: float = 0.01
    temperature_learning_rate: float = 3e-3
    target_entropy: float = -0.5
    policy_delay: int = setting(1, at_least=1)
    """Critic updates for each update of the policy and α."""
    atoms: int = setting(101, at_least=2, at_most=10_000, fixed=True)
    """Points in the return distribution."""
    max_value: float = setting(5.0, above=0, fixed=True)
    """Atoms span plus and minus this, and rewards are scaled down to fit."""


@dataclass(frozen=True, kw_only=True)
class MPOConfig(TrustRegionConfig, ContinuousControlConfig):
    """The settings of MPO."""

    search_ranges: ClassVar[Ranges] = {"target_rate": None, "target_period": [25, 50, 100]}

    learning_rate: float = 1e-3
    n_step: int = 4
    target_rate: float = 1.0
    kl_bound: float = 0.01
    target_period: int = setting(50, at_least=1)
    """Updates between target updates; the KL bounds span as many."""
    action_samples: int = setting(16, at_least=2, at_most=10_000)
    """Continuous actions that are weighed in each state."""
    value_samples: int = setting(2, at_least=1, at_most=10_000)
    """Continuous actions drawn to estimate the next state's value."""
    excess_cost: float = setting(1.0, at_least=0)
    """Cost in nats of an action's squared excess over its bounds."""
    initial_scale: float = setting(0.7, above=0, fixed=True)
    """Gaussian policy's first deviation, in half action ranges."""


@dataclass(frozen=True, kw_only=True)
class AlphaZeroConfig(OnlineConfig):
    """The settings of AlphaZero."""

    search_ranges: ClassVar[Ranges] = {"discount": None, "trace_decay": "0.7..1.0", "epsilon": "0.02..0.3"}

    plans: ClassVar[bool] = True

    num_envs: int = 256
    discount: float = 1.0
    normalization: Normalization = "layer"
    learning_rate: float = 2e-3
    learning_rate_schedule: Literal["constant", "linear", "cosine"] = "cosine"
    simulations: int = setting(32, at_least=1, at_most=10_000)
    """Positions that the search adds for each move."""
    considered_actions: int = setting(16, at_least=1, at_most=10_000)
    """First moves that the search compares."""
    epsilon: float = setting(0.05, at_least=0, at_most=1)
    """Chance of a random move in training."""
    sequence_length: int = setting(8, at_least=1, at_most=LONGEST_SEQUENCE, fixed=True)
    """Moves in each item, for each player."""
    trace_decay: float = setting(0.9, at_least=0, at_most=1)
    """λ of the value's target; 1 is the game's result."""
    value_cost: float = setting(1.0, at_least=0)
    """Weight of the value's loss."""
    batch_size: int = setting(32, at_least=1, at_most=2**24)
    """Items in a batch, across all devices."""
    replay_size: int = setting(8192, at_least=1, at_most=2**40, fixed=True)
    """Items that replay holds."""
    min_replay_size: int = setting(256, at_least=1, fixed=True)
    """Items collected before learning starts."""
    samples_per_insert: float = setting(4.0, above=0)
    """Items sampled for each item inserted."""
    updates_per_call: int = setting(8, at_least=1, at_most=100_000)
    """Updates in one device call."""

    def __post_init__(self) -> None:
        check_replay_can_fill(self.min_replay_size, self.replay_size)

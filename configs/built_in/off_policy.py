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
    """The settings of DQN. `troupe train dqn --help` explains each."""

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
        "double", "The built-in loss."
    )
    dueling: bool = setting(True, "Split action values into a state value and advantages.")
    noisy: bool = setting(False, "Give the dense layers learned noise, which explores beside ε.")
    initial_noise: float = setting(
        0.5, "Noisy layers: their first deviation, times the root of the inputs.", above=0, fixed=True
    )
    target_period: int = setting(64, "Updates between copies to the target network.", at_least=1)
    huber_delta: float = setting(1.0, "Error beyond which the loss grows linearly.", above=0)
    epsilon_start: float = setting(1.0, "Chance of a random action at the start.", at_least=0, at_most=1)
    epsilon_end: float = setting(0.02, "Chance of a random action in the end.", at_least=0, at_most=1)
    exploration_fraction: float = setting(0.15, "Share of the run over which ε falls.", above=0, at_most=1)
    munchausen_temperature: float = setting(0.01, "Munchausen: entropy temperature (τ).", above=0)
    munchausen_scale: float = setting(0.9, "Munchausen: weight of the log-policy bonus (α).", at_least=0, at_most=1)
    atoms: int = setting(
        51, "Categorical and quantile: points in a return distribution.", at_least=2, at_most=10_000, fixed=True
    )
    min_value: float = setting(
        -10.0, "Categorical: the lowest atom; rewards are scaled down if returns pass it.", fixed=True
    )
    max_value: float = setting(
        10.0, "Categorical: the highest atom; rewards are scaled down if returns pass it.", fixed=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_support(self.min_value, self.max_value)


@dataclass(frozen=True, kw_only=True)
class R2D2Config(CoreConfig, OffPolicyConfig):
    """The settings of R2D2. `troupe train r2d2 --help` explains each."""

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
    sequence_length: int = setting(
        20, "Steps of each sequence that are learned from.", at_least=1, at_most=LONGEST_SEQUENCE, fixed=True
    )
    burn_in: int = setting(
        4, "Steps before those, which only warm up the stored state.", at_least=0, at_most=LONGEST_SEQUENCE, fixed=True
    )
    sequence_period: int = setting(
        10, "Steps between sequence starts.", at_least=1, at_most=LONGEST_SEQUENCE, fixed=True
    )
    target_period: int = setting(100, "Updates between copies to the target network.", at_least=1)
    dueling: bool = setting(True, "Split action values into a state value and advantages.")
    rescale_values: bool = setting(True, "Learn values squashed by a signed square root.")
    max_priority_weight: float = setting(0.9, "Share of the largest error in a priority (η).", at_least=0, at_most=1)
    epsilon: float = setting(0.4, "ε of the environment that explores most.", at_least=0, at_most=1)
    epsilon_spread: float = setting(7.0, "The one that explores least has ε to the power 1 + this.", at_least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sequence_period > self.sequence_length:
            raise TroupeError("sequence_period must be at most sequence_length, or steps would never be learned from.")


@dataclass(frozen=True, kw_only=True)
class DDPGConfig(ContinuousControlConfig):
    """The settings of DDPG. `troupe train ddpg --help` explains each."""

    search_ranges: ClassVar[Ranges] = {"exploration_noise": "0.05..0.4"}

    learning_rate: float = 1e-3
    target_period: int = setting(1, "Updates between target updates; with target_rate 1, a copy.", at_least=1)
    dqda_clipping: float | None = setting(None, "Clip each example's dQ/da to this norm.", above=0)
    exploration: Literal["gaussian", "ou"] = setting("gaussian", "Independent, or Ornstein-Uhlenbeck noise.")
    exploration_noise: float = setting(0.1, "Deviation of action noise, in half action ranges.", at_least=0)
    ou_damping: float = setting(0.15, "How fast Ornstein-Uhlenbeck noise returns to 0 (θ).", at_least=0, at_most=1)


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
    """The settings of TD3. `troupe train td3 --help` explains each."""

    search_ranges: ClassVar[Ranges] = {"exploration_noise": "0.05..0.4"}

    policy_delay: int = setting(2, "Critic updates for each update of the policy and the targets.", at_least=1)
    exploration_noise: float = setting(0.2, "Deviation of action noise, in half action ranges.", at_least=0)
    smoothing_noise: float = setting(0.2, "Deviation of the noise on target actions.", at_least=0)
    smoothing_clip: float = setting(0.5, "Bound of the noise on target actions.", at_least=0)


@dataclass(frozen=True, kw_only=True)
class SACConfig(_TunedControlConfig, EntropyConfig):
    """The settings of SAC. `troupe train sac --help` explains each."""

    target_entropy_share: float = setting(
        0.3, "For discrete actions: entropy to tune α towards, as a share of the most.", above=0, below=1
    )


@dataclass(frozen=True, kw_only=True)
class D4PGConfig(ContinuousControlConfig):
    """The settings of D4PG. `troupe train d4pg --help` explains each."""

    search_ranges: ClassVar[Ranges] = {
        "exploration_noise": "0.1..0.4",
        "target_rate": None,
        "target_period": [25, 100, 400],
    }

    learning_rate: float = 1e-3
    normalization: Normalization = "layer"
    n_step: int = 5
    target_rate: float = 1.0
    target_period: int = setting(100, "Updates between target updates.", at_least=1)
    exploration_noise: float = setting(0.3, "Deviation of action noise, in half action ranges.", at_least=0)
    atoms: int = setting(51, "Points in the return distribution.", at_least=2, at_most=10_000, fixed=True)
    min_value: float = setting(-20.0, "The lowest atom. Rewards are scaled down if returns pass it.", fixed=True)
    max_value: float = setting(20.0, "The highest atom. Rewards are scaled down if returns pass it.", fixed=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_support(self.min_value, self.max_value)


@dataclass(frozen=True, kw_only=True)
class CrossQConfig(EntropyConfig):
    """The settings of CrossQ. `troupe train crossq --help` explains each."""

    learning_rate: float = 1e-3
    momentum: float = 0.5
    normalization: Normalization = "renorm"
    policy_delay: int = setting(3, "Critic updates for each update of the policy and α.", at_least=1)


@dataclass(frozen=True, kw_only=True)
class SimbaConfig(EntropyConfig, ContinuousControlConfig):
    """The settings of SimbaV2. `troupe train simba --help` explains each."""

    search_ranges: ClassVar[Ranges] = {"learning_rate": "log:1e-4..3e-3"}

    hidden_sizes: tuple[int, ...] = setting(
        (512, 512), "Each critic's blocks, by their one width.", at_least=1, at_most=2**18
    )
    policy_sizes: tuple[int, ...] = setting((128,), "The policy's blocks, likewise.", at_least=1, at_most=2**18)
    learning_rate: float = 1e-4
    samples_per_insert: float = 512.0
    min_replay_size: int = 5000
    random_steps: int = 5000
    initial_temperature: float = 0.01
    temperature_learning_rate: float = 1e-4
    target_entropy: float = -0.5
    normalization: Literal["none"] = setting("none", "None beside that of the blocks, which keep to a sphere.")
    atoms: int = setting(101, "Points in the return distribution.", at_least=2, at_most=10_000, fixed=True)
    max_value: float = setting(
        5.0, "Atoms span plus and minus this, and rewards are scaled down to fit.", above=0, fixed=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("hidden_sizes", "policy_sizes"):
            if len(set(sizes := getattr(self, name))) != 1:
                raise TroupeError(f"{name} must repeat one width for each block, as in [256, 256], not {list(sizes)}.")


@dataclass(frozen=True, kw_only=True)
class XQCConfig(EntropyConfig, ContinuousControlConfig):
    """The settings of XQC. `troupe train xqc --help` explains each."""

    hidden_sizes: tuple[int, ...] = setting(
        (128, 128, 128), "Widths of each critic's layers.", at_least=1, at_most=2**20
    )
    policy_sizes: tuple[int, ...] = setting((128, 128), "Widths of the policy's layers.", at_least=1, at_most=2**20)
    normalization: Literal["none"] = setting("none", "None beside the batch norm that every layer has.")
    learning_rate: float = 2e-3
    learning_rate_schedule: Literal["constant", "linear", "cosine"] = "linear"
    batch_size: int = 128
    n_step: int = 3
    discount: float = 0.985
    target_rate: float = 0.02
    initial_temperature: float = 0.01
    temperature_learning_rate: float = 3e-3
    target_entropy: float = -0.5
    policy_delay: int = setting(1, "Critic updates for each update of the policy and α.", at_least=1)
    atoms: int = setting(101, "Points in the return distribution.", at_least=2, at_most=10_000, fixed=True)
    max_value: float = setting(
        5.0, "Atoms span plus and minus this, and rewards are scaled down to fit.", above=0, fixed=True
    )


@dataclass(frozen=True, kw_only=True)
class MPOConfig(TrustRegionConfig, ContinuousControlConfig):
    """The settings of MPO. `troupe train mpo --help` explains each."""

    search_ranges: ClassVar[Ranges] = {"target_rate": None, "target_period": [25, 50, 100]}

    learning_rate: float = 1e-3
    n_step: int = 4
    target_rate: float = 1.0
    kl_bound: float = 0.01
    target_period: int = setting(50, "Updates between target updates; the KL bounds span as many.", at_least=1)
    action_samples: int = setting(16, "Continuous actions that are weighed in each state.", at_least=2, at_most=10_000)
    value_samples: int = setting(
        2, "Continuous actions drawn to estimate the next state's value.", at_least=1, at_most=10_000
    )
    excess_cost: float = setting(1.0, "Cost in nats of an action's squared excess over its bounds.", at_least=0)
    initial_scale: float = setting(
        0.7, "Gaussian policy's first deviation, in half action ranges.", above=0, fixed=True
    )


@dataclass(frozen=True, kw_only=True)
class AlphaZeroConfig(OnlineConfig):
    """The settings of AlphaZero. `troupe train alphazero --help` explains each."""

    search_ranges: ClassVar[Ranges] = {"discount": None, "trace_decay": "0.7..1.0", "epsilon": "0.02..0.3"}

    plans: ClassVar[bool] = True

    num_envs: int = 256
    discount: float = 1.0
    normalization: Normalization = "layer"
    learning_rate: float = 2e-3
    learning_rate_schedule: Literal["constant", "linear", "cosine"] = "cosine"
    simulations: int = setting(32, "Positions that the search adds for each move.", at_least=1, at_most=10_000)
    considered_actions: int = setting(16, "First moves that the search compares.", at_least=1, at_most=10_000)
    epsilon: float = setting(0.05, "Chance of a random move in training.", at_least=0, at_most=1)
    sequence_length: int = setting(
        8, "Moves in each item, for each player.", at_least=1, at_most=LONGEST_SEQUENCE, fixed=True
    )
    trace_decay: float = setting(0.9, "λ of the value's target; 1 is the game's result.", at_least=0, at_most=1)
    value_cost: float = setting(1.0, "Weight of the value's loss.", at_least=0)
    batch_size: int = setting(32, "Items in a batch, across all devices.", at_least=1, at_most=2**24)
    replay_size: int = setting(8192, "Items that replay holds.", at_least=1, at_most=2**40, fixed=True)
    min_replay_size: int = setting(256, "Items collected before learning starts.", at_least=1, fixed=True)
    samples_per_insert: float = setting(4.0, "Items sampled for each item inserted.", above=0)
    updates_per_call: int = setting(8, "Updates in one device call.", at_least=1, at_most=100_000)

    def __post_init__(self) -> None:
        check_replay_can_fill(self.min_replay_size, self.replay_size)

from dataclasses import dataclass
from typing import Literal

from ...runtime.errors import TroupeError
from ..agent import LONGEST_SEQUENCE, Core, CoreConfig, OffPolicyConfig
from ..settings import setting


@dataclass(frozen=True, kw_only=True)
class R2D2Config(CoreConfig, OffPolicyConfig):
    """The settings of R2D2. `troupe train r2d2 --help` explains each."""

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

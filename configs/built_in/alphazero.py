from dataclasses import dataclass
from typing import ClassVar, Literal

from ..agent import LONGEST_SEQUENCE, Normalization, OnlineConfig, check_replay_can_fill
from ..settings import setting


@dataclass(frozen=True, kw_only=True)
class AlphaZeroConfig(OnlineConfig):
    """The settings of AlphaZero. `troupe train alphazero --help` explains each."""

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

from dataclasses import dataclass
from typing import Literal

from ..agent import OfflineConfig
from ..settings import setting


@dataclass(frozen=True, kw_only=True)
class BCConfig(OfflineConfig):
    """The settings of BC. `troupe train bc --help` explains each."""

    learning_rate: float = 1e-3
    learning_rate_schedule: Literal["constant", "linear", "cosine"] = "cosine"
    bc_loss: Literal["log_likelihood", "mse"] = setting("log_likelihood", "The built-in loss.")

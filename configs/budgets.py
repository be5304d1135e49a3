"""A budget limits the mean over episodes of a cost's sum. The add-on `lagrangian` declares a run's budgets."""

from collections.abc import Mapping
from typing import Any


def budgets_of(config: Any) -> dict[str, float]:
    """Returns each budget, by its key in the environment's info."""
    return (
        dict(zip(config.lagrangian_cost, config.lagrangian_budget, strict=True)) if "lagrangian" in config.add else {}
    )


def broken_budgets(budgets: Mapping[str, float], means: Mapping[str, float]) -> list[str]:
    """Returns the keys whose budget an evaluation did not keep. `means` is its `info`."""
    return [key for key, budget in budgets.items() if not means.get(f"info/{key}", float("inf")) <= budget]

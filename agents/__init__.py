"""One file for each agent, with its losses and its policy; and `build`, which makes any agent's parts."""

from ..runtime.imports import deferring

with deferring("distrax", "DistributionLike"):  # rlax imports it, but no loss that an agent takes from rlax uses it.
    import rlax  # noqa: F401

    from .agent import Agent
    from .building.build import build
    from .building.loss_arguments import LossArguments, loss_arguments
    from .building.parts import Parts

__all__ = ["Agent", "LossArguments", "Parts", "build", "loss_arguments"]

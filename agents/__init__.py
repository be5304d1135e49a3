"""One file for each agent, with its losses and its policy; and `build`, which makes any agent's parts."""

from .agent import Agent
from .building.build import build
from .building.parts import Parts

__all__ = ["Agent", "Parts", "build"]

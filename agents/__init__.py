"""One file per agent: its config, its losses, its policy, and a function that assembles them."""

from .agent import Agent

__all__ = ["Agent"]

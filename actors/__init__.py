"""The actor, the evaluator, the variable client, and the policy that agents declare to them."""

from .exploration import epsilon_greedy, random_at_first
from .policy import Decision, Policy, PolicyInputs

__all__ = ["Decision", "Policy", "PolicyInputs", "epsilon_greedy", "random_at_first"]

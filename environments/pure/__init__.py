"""Environments written in JAX, which can be compiled together with the agent."""

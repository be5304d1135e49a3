"""Adapters for the libraries of environments written in JAX."""

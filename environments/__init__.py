"""gymnasium and dm_env environments behind one batched interface."""

from .spaces import EnvironmentSpec, Nest, Space

__all__ = ["EnvironmentSpec", "Nest", "Space"]

"""gymnasium and dm_env environments behind one batched interface."""

from .pure.protocol import PureEnvironment, PureStep
from .spaces import EnvironmentSpec, Nest, Space

__all__ = ["EnvironmentSpec", "Nest", "PureEnvironment", "PureStep", "Space"]

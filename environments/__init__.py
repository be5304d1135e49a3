"""Environments of gymnasium, of dm_env and written in JAX, behind one batched interface."""

from .pure.protocol import PureEnvironment, PureStep
from .specs.spaces import Nest, Space
from .specs.spec import EnvironmentSpec

__all__ = ["EnvironmentSpec", "Nest", "PureEnvironment", "PureStep", "Space"]

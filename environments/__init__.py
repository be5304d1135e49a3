"""gymnasium and dm_env environments behind one batched interface."""

from .pure.protocol import PureEnvironment, PureStep
from .spaces import Nest, Space
from .spec import EnvironmentSpec

__all__ = ["EnvironmentSpec", "Nest", "PureEnvironment", "PureStep", "Space"]

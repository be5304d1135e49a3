"""What an environment written in JAX offers. Importing this does not load JAX."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from ..specs.spaces import Nest
from ..specs.spec import EnvironmentSpec

if TYPE_CHECKING:
    import jax
    from jax.typing import ArrayLike


class PureStep(NamedTuple):
    """What one step gave. Where the episode ends, `observation` is its true last one.

    `terminated` means that nothing follows. `truncated` means a time limit, at which agents bootstrap.
    """

    observation: Nest
    reward: ArrayLike
    terminated: ArrayLike
    truncated: ArrayLike
    info: dict[str, Any] = {}  # noqa: RUF012


class PureEnvironment(Protocol):
    """One environment as two functions that JAX can trace. Troupe batches it, and resets it when an episode ends.

    In the place of `spec` it may have gymnasium's `observation_space` and `action_space`. Observations and actions
    are in those spaces' own form, and the state is any tree of arrays. It need not derive from this class.
    """

    spec: EnvironmentSpec

    def reset(self, key: jax.Array) -> tuple[Any, Nest]:
        """The state and the observation with which an episode starts."""

    def step(self, key: jax.Array, state: Any, action: Nest) -> tuple[Any, PureStep]:
        """The next state, and what the step gave. It does not reset."""

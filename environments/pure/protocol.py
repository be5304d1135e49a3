"""The interface of an environment written in JAX. Importing this does not load JAX."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from ...runtime.errors import TroupeError
from ..specs.spaces import Nest
from ..specs.spec import EnvironmentSpec

if TYPE_CHECKING:
    import jax


class PureStep(NamedTuple):
    """What one step gave. Where the episode ends, `observation` is its true last one.

    `terminated` means that nothing follows. `truncated` means a time limit, at which agents bootstrap.
    """

    observation: Nest
    reward: Any  # each of these three is one number, or in a game perhaps a dict of them
    terminated: Any
    truncated: Any
    info: dict[str, Any] = {}  # noqa: RUF012


class PureEnvironment(Protocol):
    """One environment as two functions that JAX can trace. Troupe batches it, and resets it when an episode ends.

    In the place of `spec` it may have gymnasium's `observation_space` and `action_space`. Observations and actions
    are in those spaces' own form, and the state is any tree of arrays. It need not derive from this class.
    """

    spec: EnvironmentSpec

    def reset(self, key: jax.Array) -> tuple[Any, Nest]:
        """Returns the state and the observation with which an episode starts."""

    def step(self, key: jax.Array, state: Any, action: Nest) -> tuple[Any, PureStep]:
        """Returns the next state, and what the step gave. It does not reset."""


class PureGame(Protocol):
    """The same for several agents. Observations and actions are dicts with an entry for every agent, present or not.

    In a step, `reward`, `terminated` and `truncated` are each such a dict, or one value for all. An agent acts until
    it ends, unless the game has `acting(state)`, which gives a truth value for each. An agent that it leaves out waits,
    and what it is paid meanwhile counts for its last move. With `takes_turns = True`, `acting` names one agent at a
    time. `world_state(state)`, if it is there, is what a central value or QMIX reads.
    """

    observation_spaces: dict[str, Any]
    action_spaces: dict[str, Any]

    def reset(self, key: jax.Array) -> tuple[Any, dict[str, Nest]]:
        """Returns the state and the observations with which an episode starts."""

    def step(self, key: jax.Array, state: Any, actions: dict[str, Nest]) -> tuple[Any, PureStep]:
        """Returns the next state, and what the step gave. It ignores the actions of agents that were not to act."""


def declared_spaces(env: Any, name: str) -> tuple[Any, Any]:
    """Returns the spaces of a `PureEnvironment`'s observation and action, in whichever way it declares them."""
    if isinstance(spec := getattr(env, "spec", None), EnvironmentSpec):
        return spec.observation, spec.action
    if hasattr(env, "observation_space") and hasattr(env, "action_space"):
        return env.observation_space, env.action_space
    raise TroupeError(f"{name} needs gymnasium's observation_space and action_space, or an EnvironmentSpec as `spec`.")

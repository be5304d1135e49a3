"""Refuses a user's agent that cannot work with action masks, ignores them, or reads what only critics may."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...actors.compiled_policy import CompiledPolicy
from ...environments.specs.spaces import MASK, Nest
from ...environments.specs.spec import EnvironmentSpec
from ...learners.layout import Trees
from ...networks.jax_internals import depends_on
from ...networks.views import policy_view
from ...runtime.errors import TroupeError
from ...runtime.users_code import users_line

_OR_IGNORE = "To train without masks, add --action-masks ignore."


@contextlib.contextmanager
def naming_masks(spec: EnvironmentSpec, agent: str) -> Iterator[None]:
    """Explains a failure of a user's code, which may expect the observation without the mask that Troupe adds."""
    try:
        yield
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        if not spec.adds_mask:
            raise
        raise TroupeError(
            f"{agent} failed with {error!r:.200}, at {users_line(error)}. This environment masks its "
            f"actions, so an observation is a dict with '{MASK}' added; spec.without_mask(observation) gives the "
            f"rest. {_OR_IGNORE}"
        ) from error


def check_reads(
    policy: CompiledPolicy, params: Trees, observation: Nest, spec: EnvironmentSpec, config: Any, agent: str
) -> None:
    """Checks which parts of the observation the policy's traced program leads from to its action."""
    key_data, clock = np.zeros(2, np.uint32), np.zeros(2, np.float32)

    def reads(keys: list[str], steps: int) -> bool:
        def act(parts: Nest, params: Trees) -> Nest:
            state = policy.state
            for _ in range(steps):
                action, _, state = policy.decide(params, observation | parts, state, key_data, clock)
            return action

        return depends_on(act, {key: observation[key] for key in keys}, params)

    if spec.adds_mask and not reads([MASK], steps=1):
        raise TroupeError(
            f"this environment masks its actions, but the policy of {agent} never reads the mask, so it would take "
            f"forbidden ones. Pass its values through troupe.networks.mask_actions. {_OR_IGNORE}"
        )
    if not spec.game and (view := policy_view(spec, config)) is not spec:
        hidden = [key for key in observation if key not in view.observation]
        if reads(hidden, steps=2):  # A part may reach the action through a recurrent state.
            raise TroupeError(
                f"the policy of {agent} reads {' or '.join(hidden)}, which is not among its policy_keys. Build it on "
                f"troupe.networks.torso, or let it read all with --policy-keys {' '.join(observation)}."
            )

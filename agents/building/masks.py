"""Refuse an agent or loss of the user's that cannot work with masks from `info`, or would play past them."""

import contextlib
from collections.abc import Iterator

import jax.numpy as jnp

from ...actors.compiled_policy import CompiledPolicy
from ...environments.specs.spaces import MASK, Nest
from ...environments.specs.spec import EnvironmentSpec
from ...learners.layout import Trees
from ...runtime.errors import TroupeError
from ...runtime.users_code import users_line
from .dependence import depends_on

_OR_IGNORE = "To train without masks, add --action-masks ignore."


@contextlib.contextmanager
def naming_masks(spec: EnvironmentSpec, agent: str) -> Iterator[None]:
    """Around users' code that may expect the observation as the environment gives it."""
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


def check_heeds_masks(policy: CompiledPolicy, params: Trees, observation: Nest, agent: str) -> None:
    """Some path of the policy's program must lead from the mask to the action."""

    def act(mask: Nest, params: Trees) -> Nest:
        key_data, clock = jnp.zeros(2, jnp.uint32), jnp.zeros(2)
        return policy.decide(params, observation | {MASK: mask}, policy.state, key_data, clock).action

    if not depends_on(act, observation[MASK], params):
        raise TroupeError(
            f"this environment masks its actions, but the policy of {agent} never reads the mask, so it would take "
            f"forbidden ones. Pass its values through troupe.networks.mask_actions. {_OR_IGNORE}"
        )

"""What a policy's action can depend on, as its traced program shows."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ...actors.compiled_policy import CompiledPolicy
from ...environments.specs.spaces import Nest
from ...environments.specs.spec import EnvironmentSpec
from ...learners.layout import Trees
from ...runtime.errors import TroupeError


def depends_on(function: Callable[..., Any], first: Any, *others: Any) -> bool:
    """Whether some path leads from its first argument to its result. A nested call counts as one operation."""
    program = jax.make_jaxpr(function)(first, *others).jaxpr
    needed = set(map(id, program.outvars))
    for equation in reversed(program.eqns):
        if needed.intersection(map(id, equation.outvars)):
            needed.update(map(id, equation.invars))
    return bool(needed.intersection(map(id, program.invars[: len(jax.tree.leaves(first))])))


def check_keeps_to_view(
    policy: CompiledPolicy, params: Trees, observation: Nest, view: EnvironmentSpec, agent: str
) -> None:
    """Two steps, since a part may reach the action through a recurrent state."""
    hidden = {key: part for key, part in observation.items() if key not in view.observation}

    def act(hidden: Nest, params: Trees) -> Nest:
        inputs = (jnp.zeros(2, jnp.uint32), jnp.zeros(2))
        state = policy.decide(params, observation | hidden, policy.state, *inputs).state
        return policy.decide(params, observation | hidden, state, *inputs).action

    if depends_on(act, hidden, params):
        raise TroupeError(
            f"the policy of {agent} reads {' or '.join(hidden)}, which is not among its policy_keys. Build it on "
            f"troupe.networks.torso, or let it read all with --policy-keys {' '.join(observation)}."
        )

"""A trained policy as a pure function, for `jit`, `vmap`, environments in JAX and exports."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from ..environments.host.step_reader import Info, batch_size_of
from ..environments.specs.observations import pick_parts
from ..environments.specs.spaces import MASK, Nest, Space, describe, map_spaces, paths_of
from ..environments.specs.spec import EnvironmentSpec
from ..learners.layout import Trees
from ..runtime.errors import TroupeError
from ..runtime.forks import refuse_if_forked
from .compiled_policy import MakePolicy
from .policy import Decision

with jax.core.eval_context():
    _OUTSIDE_ANY_TRACE = get_opaque_trace_state()


def is_tracing() -> bool:
    """Whether the caller runs under `jit`, `vmap` or another transformation, whatever its arguments are."""
    return get_opaque_trace_state() != _OUTSIDE_ANY_TRACE


class TracedPolicy:
    """Takes one observation or a batch, and gives actions, both in the environment's own form. It holds no state."""

    def __init__(self, spec: EnvironmentSpec, make_policy: MakePolicy, params: Trees) -> None:
        self._spec, self._params = spec, params
        with jax.core.eval_context():  # what is kept here must outlive the trace that first asks for it
            self._policy = make_policy(np.zeros(1), [0], evaluating=True)
        self.initial_state = jax.tree.map(lambda leaf: leaf[0], self._policy.initial_state)
        self._decide = jax.jit(self._decide_for_one)

    def __call__(self, observation: Nest, info: Info | None, state: Any, key: jax.Array | None = None) -> Decision:
        refuse_if_forked()
        count = batch_size_of(self._spec, observation)
        batch = () if count is None else (count,)
        seen, state = self._observe(observation, info or {}, batch), self._checked_state(state, batch)
        key_data = jnp.zeros((*batch, 2), jnp.uint32) if key is None else jax.random.bits(key, (*batch, 2), jnp.uint32)
        return (jax.vmap(self._decide) if batch else self._decide)(seen, state, key_data)

    def _decide_for_one(self, seen: Nest, state: Any, key_data: jax.Array) -> Decision:
        seen, state = jax.tree.map(lambda leaf: leaf[None], (seen, state))
        decision = self._policy.decide(self._params, seen, state, key_data, jnp.array([0.0, 1.0]))
        action = map_spaces(lambda space, part: space.to_raw_action(part, jnp), self._spec.action, decision.action)
        return jax.tree.map(lambda leaf: leaf[0], decision._replace(action=action))

    def _observe(self, raw: Nest, info: Info, batch: tuple[int, ...]) -> Nest:
        spec = self._spec
        if spec.adds_mask and isinstance(raw, Mapping) and MASK in raw:  # already joined, as the spec has it
            return _read(spec.observation, raw, "observation", batch)
        own = _read(spec.declared().observation, raw, "observation", batch)
        if spec.adds_mask and MASK not in info:
            raise TroupeError(
                f"the policy masks its actions, and got no mask. Give policy(observation, info) {{'{MASK}': mask}}."
            )
        if spec.may_add_mask and MASK in info:
            raise TroupeError("the policy got an action mask in info, but was trained without masks. Leave it out.")
        return spec.with_mask(own, _read(spec.observation[MASK], info[MASK], MASK, batch)) if spec.adds_mask else own

    def _checked_state(self, state: Any, batch: tuple[int, ...]) -> Any:
        """One state stands for every row of a batch."""

        def fit(start: np.ndarray, leaf: Any) -> jax.Array:
            if jnp.shape(leaf) not in (start.shape, (*batch, *start.shape)):
                raise ValueError
            return jnp.broadcast_to(jnp.asarray(leaf, start.dtype), (*batch, *start.shape))

        try:
            return jax.tree.map(fit, self.initial_state, state)
        except (TypeError, ValueError):
            raise TroupeError(
                f"the policy's state has shapes {jax.tree.map(np.shape, self.initial_state)}, and it got "
                f"{state!r:.60}. Start from policy.initial_state, and then pass the state that step returned."
            ) from None


def _read(spaces: Nest, raw: Any, root: str, batch: tuple[int, ...]) -> Nest:
    """In the agent's form. Only shapes can be checked while JAX traces."""

    def part(space: Space, path: str, value: Any) -> jax.Array:
        seen = jnp.asarray(value)
        if seen.shape != (*batch, *space.shape):
            raise TroupeError(f"the policy's {path} has shape {seen.shape}, but its space is {space}.")
        return space.observe(seen, jnp)

    try:
        return map_spaces(part, spaces, paths_of(spaces, root), pick_parts(spaces, raw))
    except (KeyError, IndexError, TypeError, ValueError):
        raise TroupeError(f"the policy takes an {root} of {describe(spaces)}, not {raw!r:.60}.") from None

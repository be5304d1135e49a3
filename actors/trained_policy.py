"""A trained policy for use. It does not learn, and its observations and actions are in the environment's own form."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..environments.host.step_reader import Info, StepReader, batch_size_of
from ..environments.specs.observations import pick_parts
from ..environments.specs.spaces import MASK, Nest, Space, describe, map_spaces, paths_of
from ..environments.specs.spec import EnvironmentSpec
from ..learners.layout import Trees
from ..networks.distributions import ActionDistribution, Categorical, Choice
from ..networks.heads import FORBIDDEN
from ..networks.jax_internals import is_tracing, outside_any_trace
from ..runtime.errors import TroupeError
from ..runtime.forks import refuse_if_forked
from .compiled_policy import CompiledPolicy, Mode, where_rows
from .policy import Decision

_START_FROM = "Start from policy.initial_state, and then pass the state that step returned."


class Held(NamedTuple):
    """The state of a policy with an action repeat, for one environment or with a leading axis for a batch."""

    action: Nest
    memory: Any  # the recurrent state, which advances only when the policy decides
    steps_left: Any  # for which the action is still held; 0 at an episode's start

    def after(self, action: Nest, memory: Any, repeat: int, xp: Any) -> "Held":
        """Returns the state one step later. The new `action` and `memory` count only where a decision is due."""
        is_due = xp.asarray(self.steps_left) == 0
        action, memory = where_rows(is_due, (action, memory), (self.action, self.memory), xp)
        return Held(action, memory, xp.where(is_due, repeat, self.steps_left) - 1)


class TrainedPolicy:
    """`policy(observation)` gives an action, both in the environment's own form. Call `reset` between episodes.

    Every method also takes a batch, with a leading axis. If the environment's action mask is in its `info`, pass
    that as the second argument. Only a call of the policy itself advances a recurrent state. Under `jit`
    and `vmap` the calls work as they are, except that a recurrent state and a random key go through `step`.

    Call it at every step of the environment. It decides at every `action_repeat`-th call of an episode, and gives the
    same action at the calls between.
    """

    def __init__(
        self,
        spec: EnvironmentSpec,
        make_policy: Callable[[Mode, np.ndarray, Sequence[int]], CompiledPolicy],
        params: Trees,
        seed: int = 0,
        for_values: "TrainedPolicy | None" = None,
    ) -> None:
        self.spec, self.action_repeat = spec, 1
        self._compile, self._params, self._seed = make_policy, params, seed
        self._for_values = for_values  # which also takes the keys that only the critic reads
        self._held: Held | None = None  # the state of the episodes under way
        self._reader = functools.cache(lambda count: StepReader(spec, count, "the policy"))
        self._policy = functools.cache(self._make_policy)
        self._decide_for_one = jax.jit(self._trace_for_one, static_argnums=0)

    def __call__(self, observation: Nest, info: Info | None = None, *, sample: bool = False) -> Nest:
        """Returns the best action, or with `sample`, one drawn as the agent's actors would at the end of training."""
        if is_tracing():
            if sample:
                raise TroupeError(
                    "under jit or vmap, sample=True would repeat one draw. Pass a key: "
                    "`action, _ = policy.step(observation, policy.initial_state, key=key)`."
                )
            if self.action_repeat > 1:
                raise TroupeError(
                    f"this policy holds each action for {self.action_repeat} steps, and cannot count them under jit or "
                    "vmap. Carry its state: `action, state = policy.step(observation, state)`. If you repeat its "
                    "actions yourself, load it with action_repeat=1."
                )
            return self._trace_without_state("greedy", observation, info).action
        reader, (action, _, memory) = self._run("sampling" if sample else "greedy", observation, info)
        if self.action_repeat > 1:
            held = self._held or Held(action, memory, np.zeros(reader.count, int))
            action, *_ = self._held = held.after(action, memory, self.action_repeat, np)
        elif jax.tree.leaves(memory):
            self._held = Held((), memory, np.zeros(reader.count, int))
        action = reader.action(action)
        if reader.is_batched:
            return action
        return map_spaces(lambda space, part: int(part) if space.kind == "Discrete" else part, self.spec.action, action)

    @property
    def initial_state(self) -> Any:
        """The state that `step` takes at an episode's start: a tree of arrays, empty if there is nothing to keep."""
        if self.action_repeat == 1:
            return self._initial_memory()
        action = map_spaces(
            lambda each: np.zeros(each.shape, jax.dtypes.canonicalize_dtype(each.dtype)), self.spec.action
        )
        return Held(action, self._initial_memory(), np.zeros((), np.int32))

    def step(
        self, observation: Nest, state: Any, info: Info | None = None, *, key: jax.Array | None = None
    ) -> tuple[Nest, Any]:
        """Returns the action and the next state, as a pure JAX function. With a `key`, the action is sampled."""
        mode: Mode = "greedy" if key is None else "sampling"
        if self.action_repeat == 1:
            action, _, state = self._trace(mode, observation, info, state, key)
            return action, state
        if not isinstance(state, Held):
            raise TroupeError(
                f"this policy holds each action for {self.action_repeat} steps, which its state counts, and it got "
                f"{state!r:.60}. {_START_FROM}"
            )
        action, _, memory = self._trace(mode, observation, info, state.memory, key)
        held = state.after(action, memory, self.action_repeat, jnp)
        return held.action, held

    def reset(self, rows: Any = None) -> None:
        """Clears the recurrent state and any held action: all, or in a batch, where the mask `rows` is true."""
        if rows is None or self._held is None:
            self._held = None
            return
        action, memory, steps_left = self._held
        if (rows := np.atleast_1d(rows)).shape != (count := len(steps_left),) or rows.dtype != bool:
            raise TroupeError(f"reset takes a truth value for each of the batch's {count} rows, not {rows!r:.60}.")
        self._held = Held(action, self._policy("greedy", count).restarted(memory, rows), np.where(rows, 0, steps_left))

    def action_values(self, observation: Nest, info: Info | None = None) -> np.ndarray:
        """Returns each action's value, and -inf where it is masked, for an agent that acts by values, such as DQN."""
        values = self._explain("action_values", observation, info)
        return (jnp if is_tracing() else np).where(values > FORBIDDEN, values, -np.inf)

    def probabilities(self, observation: Nest, info: Info | None = None) -> Nest:
        """Returns each action's probability: [actions] for a `Discrete` part, and [choices, categories] for others."""

        def of(_: Space, part: Any) -> np.ndarray:
            if not isinstance(part, Categorical):
                raise TroupeError("continuous actions have no probabilities. Use policy.distribution.")
            chances = (jnp if is_tracing() else np).asarray(jax.nn.softmax(part.logits))
            return chances[..., 0, :] if isinstance(part, Choice) else chances

        return map_spaces(of, self.spec.action, self.distribution(observation, info).parts)

    def distribution(self, observation: Nest, info: Info | None = None) -> ActionDistribution:
        """Returns the distribution over actions in the agent's form, for a stochastic policy such as PPO's."""
        return self._explain("distribution", observation, info)

    def value(self, observation: Nest, info: Info | None = None) -> np.ndarray:
        """Returns the discounted return that the agent expects, in the units of the rewards that it learned from.

        This alone needs the whole observation, where the policy reads only some keys.
        """
        if self._for_values is None:
            return self._explain("value", observation, info)
        if jax.tree.leaves(self._initial_memory()):
            raise TroupeError("this recurrent policy has no value, since it has not seen what its critic remembers.")
        return self._for_values.value(observation, info)

    def params(self) -> Trees:
        """Returns a copy of the parameters, as trees by group."""
        return jax.tree.map(np.array, self._params)

    def _explain(self, name: str, observation: Nest, info: Info | None) -> Any:
        if is_tracing():
            extras, has_extra_axis = self._trace_without_state("explaining", observation, info).extras, False
        else:
            reader, (_, extras, _) = self._run("explaining", observation, info)
            has_extra_axis = not reader.is_batched
        extras = extras if isinstance(extras, Mapping) else {}
        if name not in extras:
            offered = " and ".join(key for key in ("action_values", "distribution", "value") if key in extras)
            raise TroupeError(f"this policy has no {name}. It gives {offered or 'actions alone'}.")
        return jax.tree.map(lambda leaf: leaf[0], extras[name]) if has_extra_axis else extras[name]

    def _make_policy(self, mode: Mode, count: int) -> CompiledPolicy:
        with outside_any_trace():  # It is cached, so it must outlive the trace that first asks for it.
            return self._compile(mode, np.zeros(count), [self._seed, count])

    def _initial_memory(self) -> Any:
        return jax.tree.map(lambda leaf: np.array(leaf[0]), self._policy("greedy", 1).initial_state)

    def _run(self, mode: Mode, observation: Nest, info: Info | None) -> tuple[StepReader, Decision]:
        """Calls the policy on the host, with the memory of the episodes under way, which it leaves as it is."""
        reader = self._reader(batch_size_of(self.spec, observation))
        seen = reader.observation(observation, info)
        if self._held and (count := len(self._held.steps_left)) != reader.count:
            raise TroupeError(
                f"the policy remembers {count} episodes, and got {reader.count} observations. Call reset first."
            )
        if (policy := self._policy(mode, reader.count)).params is None:
            policy.use(self._params)
        policy.state = self._held.memory if self._held else policy.initial_state
        return reader, Decision(*policy(seen), policy.state)

    def _trace_without_state(self, mode: Mode, observation: Nest, info: Info | None) -> Decision:
        if jax.tree.leaves(memory := self._initial_memory()):
            raise TroupeError(
                "this policy is recurrent, and cannot keep its own state under jit or vmap. Start from "
                "`policy.initial_state`, and carry it: `action, state = policy.step(observation, state)`."
            )
        return self._trace(mode, observation, info, memory, None)

    def _trace(self, mode: Mode, observation: Nest, info: Info | None, memory: Any, key: jax.Array | None) -> Decision:
        """Calls the policy as a pure function, on one observation or a batch. One `memory` can serve a whole batch."""
        refuse_if_forked()
        batch = () if (count := batch_size_of(self.spec, observation)) is None else (count,)
        seen, start = _read_traced(self.spec, observation, info or {}, batch), self._initial_memory()

        def fit(like: np.ndarray, leaf: Any) -> jax.Array:
            if jnp.shape(leaf) not in (like.shape, (*batch, *like.shape)):
                raise ValueError
            return jnp.broadcast_to(jnp.asarray(leaf, like.dtype), (*batch, *like.shape))

        try:
            memory = jax.tree.map(fit, start, memory)
        except (TypeError, ValueError):
            found = f"the policy's state has shapes {jax.tree.map(np.shape, start)}, and it got {memory!r:.60}."
            raise TroupeError(f"{found} {_START_FROM}") from None
        key_data = jnp.zeros((*batch, 2), jnp.uint32) if key is None else jax.random.bits(key, (*batch, 2), jnp.uint32)
        decide = functools.partial(self._decide_for_one, mode)
        return (jax.vmap(decide) if batch else decide)(seen, memory, key_data)

    def _trace_for_one(self, mode: Mode, seen: Nest, memory: Any, key_data: jax.Array) -> Decision:
        seen, memory = jax.tree.map(lambda leaf: leaf[None], (seen, memory))
        decision = self._policy(mode, 1).decide(self._params, seen, memory, key_data, jnp.array([0.0, 1.0]))
        action = map_spaces(lambda space, part: space.to_raw_action(part, jnp), self.spec.action, decision.action)
        return jax.tree.map(lambda leaf: leaf[0], decision._replace(action=action))


def _read_traced(spec: EnvironmentSpec, raw: Nest, info: Info, batch: tuple[int, ...]) -> Nest:
    """Converts an observation to the agent's form. Only shapes can be checked while JAX traces."""

    def part(space: Space, path: str, value: Any) -> jax.Array:
        if (seen := jnp.asarray(value)).shape != (*batch, *space.shape):
            raise TroupeError(f"the policy's {path} has shape {seen.shape}, but its space is {space}.")
        return space.observe(seen, jnp)

    def read(spaces: Nest, given: Any, root: str = "observation") -> Nest:
        try:
            return map_spaces(part, spaces, paths_of(spaces, root), pick_parts(spaces, given))
        except (KeyError, IndexError, TypeError, ValueError):
            raise TroupeError(f"the policy takes an {root} of {describe(spaces)}, not {given!r:.60}.") from None

    if spec.adds_mask and isinstance(raw, Mapping) and MASK in raw:  # The mask is joined already, as in the spec.
        return read(spec.observation, raw)
    own = read(spec.declared().observation, raw)
    if spec.adds_mask and MASK not in info:
        raise TroupeError(
            f"the policy masks its actions, and got no mask. Give policy(observation, info) {{'{MASK}': mask}}."
        )
    if spec.may_add_mask and MASK in info:
        raise TroupeError("the policy got an action mask in info, but was trained without masks. Leave it out.")
    return spec.with_mask(own, read(spec.observation[MASK], info[MASK], MASK)) if spec.adds_mask else own

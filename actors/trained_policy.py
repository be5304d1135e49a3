"""A policy to use: no learning, and the environment's own form in and out."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..environments.host.step_reader import Info, StepReader, batch_size_of
from ..environments.specs.spaces import Nest, map_spaces
from ..environments.specs.spec import EnvironmentSpec
from ..learners.layout import Trees
from ..networks.distributions import ActionDistribution, Categorical, Choice
from ..networks.heads import FORBIDDEN
from ..runtime.errors import TroupeError
from .compiled_policy import CompiledPolicy, MakePolicy
from .holding import Held, hold
from .policy import Decision
from .traced_policy import TracedPolicy, is_tracing


class PolicyMakers(NamedTuple):
    greedy: MakePolicy
    sampling: MakePolicy
    explaining: MakePolicy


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
        makers: PolicyMakers,
        params: Trees,
        seed: int = 0,
        for_values: "TrainedPolicy | None" = None,
    ) -> None:
        self._for_values = for_values  # which takes the keys that only the critic reads
        self.spec, self._makers, self._params, self._seed = spec, makers, params, seed
        self._readers: dict[int | None, StepReader] = {}
        self._compiled: dict[tuple[str, int], CompiledPolicy] = {}
        self._traced: dict[str, TracedPolicy] = {}
        self._state: Any = None  # None at the start of episodes
        self.action_repeat = 1
        self._held: Held | None = None

    def __call__(self, observation: Nest, info: Info | None = None, *, sample: bool = False) -> Nest:
        """The best action, or with `sample`, one drawn as the agent's actors would at the end of training."""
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
        reader, policy, (action, _) = self._run("sampling" if sample else "greedy", observation, info)
        self._state = policy.state
        if self.action_repeat > 1:
            held = self._held or Held(action, self._state, np.zeros(reader.count, int))
            action, self._state, _ = self._held = hold(held, action, self._state, self.action_repeat, np)
        action = reader.action(action)
        if reader.is_batched:
            return action
        return map_spaces(lambda space, part: int(part) if space.kind == "Discrete" else part, self.spec.action, action)

    @property
    def initial_state(self) -> Any:
        """The state that `step` takes at an episode's start: a tree of arrays, empty if there is nothing to keep."""
        memory = jax.tree.map(np.array, self._pure("greedy").initial_state)
        if self.action_repeat == 1:
            return memory
        action = map_spaces(
            lambda each: np.zeros(each.shape, jax.dtypes.canonicalize_dtype(each.dtype)), self.spec.action
        )
        return Held(action, memory, np.zeros((), np.int32))

    def step(
        self, observation: Nest, state: Any, info: Info | None = None, *, key: jax.Array | None = None
    ) -> tuple[Nest, Any]:
        """The action and the next state, as a pure JAX function. With a `key`, the action is drawn as by `sample`."""
        decide = self._pure("greedy" if key is None else "sampling")
        if self.action_repeat == 1:
            decision = decide(observation, info, state, key)
            return decision.action, decision.state
        if not isinstance(state, Held):
            raise TroupeError(
                f"this policy holds each action for {self.action_repeat} steps, which its state counts, and it got "
                f"{state!r:.60}. Start from policy.initial_state, and then pass the state that step returned."
            )
        decision = decide(observation, info, state.memory, key)
        held = hold(state, decision.action, decision.state, self.action_repeat, jnp)
        return held.action, held

    def reset(self, rows: Any = None) -> None:
        """Clear the recurrent state and any held action: all, or in a batch, where the mask `rows` is true."""
        if rows is None or not (count := self._episodes_under_way):
            self._state = self._held = None
            return
        if (rows := np.atleast_1d(rows)).shape != (count,) or rows.dtype != bool:
            raise TroupeError(f"reset takes a truth value for each of the batch's {count} rows, not {rows!r:.60}.")
        policy = self._policy("greedy", count)
        policy.start_episodes(rows)
        self._state = policy.state
        if self._held:
            self._held = Held(self._held.action, self._state, np.where(rows, 0, self._held.steps_left))

    def action_values(self, observation: Nest, info: Info | None = None) -> np.ndarray:
        """For an agent that acts by them, such as DQN: the value of each action, and -inf where it is masked."""
        values = self._explain("action_values", observation, info)
        return _arrays().where(values > FORBIDDEN, values, -np.inf)

    def probabilities(self, observation: Nest, info: Info | None = None) -> Nest:
        """The chance of each action: [actions] for a `Discrete` part, and [choices, categories] for other ones."""

        def of(part: Any) -> np.ndarray:
            if not isinstance(part, Categorical):
                raise TroupeError("continuous actions have no probabilities. Use policy.distribution.")
            chances = _arrays().asarray(jax.nn.softmax(part.logits))
            return chances[..., 0, :] if isinstance(part, Choice) else chances

        return map_spaces(lambda _, part: of(part), self.spec.action, self.distribution(observation, info).parts)

    def distribution(self, observation: Nest, info: Info | None = None) -> ActionDistribution:
        """For a stochastic policy, such as PPO's: its distribution over actions in the agent's form."""
        return self._explain("distribution", observation, info)

    def value(self, observation: Nest, info: Info | None = None) -> np.ndarray:
        """The discounted return that the agent expects, in the units of the rewards that it learned from.

        This alone needs the whole observation, where the policy reads only some keys.
        """
        if self._for_values is None:
            return self._explain("value", observation, info)
        if jax.tree.leaves(self._pure("greedy").initial_state):
            raise TroupeError("this recurrent policy has no value, since it has not seen what its critic remembers.")
        return self._for_values.value(observation, info)

    def params(self) -> Trees:
        """A copy of the parameters, as trees by group."""
        return jax.tree.map(np.array, self._params)

    @property
    def _episodes_under_way(self) -> int:
        """The rows of the batch for which it keeps a recurrent state or an action."""
        kept = jax.tree.leaves((self._state, self._held))
        return len(kept[0]) if kept else 0

    def _explain(self, name: str, observation: Nest, info: Info | None) -> Any:
        if is_tracing():
            outputs, has_extra_axis = self._trace_without_state("explaining", observation, info).extras, False
        else:
            reader, _, (_, outputs) = self._run("explaining", observation, info)
            has_extra_axis = not reader.is_batched
        offered = [
            key for key in ("action_values", "distribution", "value") if isinstance(outputs, Mapping) and key in outputs
        ]
        if name not in offered:
            raise TroupeError(f"this policy has no {name}. It gives {' and '.join(offered) or 'actions alone'}.")
        return jax.tree.map(lambda leaf: leaf[0], outputs[name]) if has_extra_axis else outputs[name]

    def _pure(self, way: str) -> TracedPolicy:
        if way not in self._traced:
            self._traced[way] = TracedPolicy(self.spec, getattr(self._makers, way), self._params)
        return self._traced[way]

    def _trace_without_state(self, way: str, observation: Nest, info: Info | None) -> Decision:
        policy = self._pure(way)
        if jax.tree.leaves(policy.initial_state):
            raise TroupeError(
                "this policy is recurrent, and cannot keep its own state under jit or vmap. Start from "
                "`policy.initial_state`, and carry it: `action, state = policy.step(observation, state)`."
            )
        return policy(observation, info, policy.initial_state)

    def _run(self, way: str, observation: Nest, info: Info | None) -> tuple[StepReader, CompiledPolicy, Any]:
        count = batch_size_of(self.spec, observation)
        if count not in self._readers:
            self._readers[count] = StepReader(self.spec, count, "the policy")
        reader = self._readers[count]
        seen, policy = reader.observation(observation, info), self._policy(way, reader.count)
        return reader, policy, policy(seen)

    def _policy(self, way: str, count: int) -> CompiledPolicy:
        """With the current recurrent state."""
        if (under_way := self._episodes_under_way) not in (0, count):
            raise TroupeError(
                f"the policy remembers {under_way} episodes, and got {count} observations. Call reset first."
            )
        if (way, count) not in self._compiled:
            make = getattr(self._makers, way)
            self._compiled[way, count] = make(np.zeros(count), [self._seed, count], evaluating=True)
            self._compiled[way, count].use(self._params)
        policy = self._compiled[way, count]
        policy.state = self._state if under_way else policy.initial_state
        return policy


def _arrays() -> Any:
    return jnp if is_tracing() else np

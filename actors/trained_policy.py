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

    def __call__(self, observation: Nest, info: Info | None = None, *, sample: bool = False) -> Nest:
        """The best action, or with `sample`, one drawn as the agent's actors would at the end of training."""
        if is_tracing():
            if sample:
                raise TroupeError(
                    "under jit or vmap, sample=True would repeat one draw. Pass a key: "
                    "`action, _ = policy.step(observation, policy.initial_state, key=key)`."
                )
            return self._trace_without_state("greedy", observation, info).action
        reader, policy, (action, _) = self._run("sampling" if sample else "greedy", observation, info)
        self._state, action = policy.state, reader.action(action)
        if reader.is_batched:
            return action
        return map_spaces(lambda space, part: int(part) if space.kind == "Discrete" else part, self.spec.action, action)

    @property
    def initial_state(self) -> Any:
        """The state that `step` takes at an episode's start: a tree of arrays, empty for a policy without memory."""
        return jax.tree.map(np.array, self._pure("greedy").initial_state)

    def step(
        self, observation: Nest, state: Any, info: Info | None = None, *, key: jax.Array | None = None
    ) -> tuple[Nest, Any]:
        """The action and the next state, as a pure JAX function. With a `key`, the action is drawn as by `sample`."""
        decision = self._pure("greedy" if key is None else "sampling")(observation, info, state, key)
        return decision.action, decision.state

    def reset(self, rows: Any = None) -> None:
        """Clear the recurrent state: all of it, or in a batch, where the mask `rows` is true."""
        if rows is None or not jax.tree.leaves(self._state):
            self._state = None
            return
        rows, count = np.atleast_1d(rows), len(jax.tree.leaves(self._state)[0])
        if rows.shape != (count,) or rows.dtype != bool:
            raise TroupeError(f"reset takes a truth value for each of the batch's {count} rows, not {rows!r:.60}.")
        policy = self._policy("greedy", count)
        policy.start_episodes(rows)
        self._state = policy.state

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
        if jax.tree.leaves(self.initial_state):
            raise TroupeError("this recurrent policy has no value, since it has not seen what its critic remembers.")
        return self._for_values.value(observation, info)

    def params(self) -> Trees:
        """A copy of the parameters, as trees by group."""
        return jax.tree.map(np.array, self._params)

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
        if (held := jax.tree.leaves(self._state)) and len(held[0]) != count:
            raise TroupeError(
                f"the policy remembers {len(held[0])} episodes, and got {count} observations. Call reset first."
            )
        if (way, count) not in self._compiled:
            make = getattr(self._makers, way)
            self._compiled[way, count] = make(np.zeros(count), [self._seed, count], evaluating=True)
            self._compiled[way, count].use(self._params)
        policy = self._compiled[way, count]
        policy.state = self._state if held else policy.initial_state
        return policy


def _arrays() -> Any:
    return jnp if is_tracing() else np

"""A policy to use: no learning, and the environment's own form in and out."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from ..environments.spaces import Nest, map_spaces
from ..environments.spec import EnvironmentSpec
from ..environments.steps import Info, StepReader, batch_size_of
from ..learners.layout import Trees
from ..networks.distributions import ActionDistribution, Categorical, Choice
from ..networks.heads import FORBIDDEN
from ..runtime.errors import TroupeError
from .compiled_policy import CompiledPolicy, MakePolicy


class PolicyMakers(NamedTuple):
    greedy: MakePolicy
    sampling: MakePolicy
    explaining: MakePolicy


class TrainedPolicy:
    """`policy(observation)` gives an action, both in the environment's own form. Call `reset` between episodes.

    Every method also takes a batch, with a leading axis. If the environment's action mask is in its `info`, pass
    that as the second argument. Only a call of the policy itself advances a recurrent state.
    """

    def __init__(self, spec: EnvironmentSpec, makers: PolicyMakers, params: Trees, seed: int = 0) -> None:
        self.spec, self._makers, self._params, self._seed = spec, makers, params, seed
        self._readers: dict[int | None, StepReader] = {}
        self._compiled: dict[tuple[str, int], CompiledPolicy] = {}
        self._state: Any = None  # None at the start of episodes

    def __call__(self, observation: Nest, info: Info | None = None, *, sample: bool = False) -> Nest:
        """The best action, or with `sample`, one drawn as the agent's actors would at the end of training."""
        reader, policy, (action, _) = self._run("sampling" if sample else "greedy", observation, info)
        self._state, action = policy.state, reader.action(action)
        if reader.is_batched:
            return action
        return map_spaces(lambda space, part: int(part) if space.kind == "Discrete" else part, self.spec.action, action)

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
        return np.where(values > FORBIDDEN, values, -np.inf)

    def probabilities(self, observation: Nest, info: Info | None = None) -> Nest:
        """The chance of each action: [actions] for a `Discrete` part, and [choices, categories] for other ones."""

        def of(part: Any) -> np.ndarray:
            if not isinstance(part, Categorical):
                raise TroupeError("continuous actions have no probabilities. Use policy.distribution.")
            chances = np.asarray(jax.nn.softmax(part.logits))
            return chances[..., 0, :] if isinstance(part, Choice) else chances

        return map_spaces(lambda _, part: of(part), self.spec.action, self.distribution(observation, info).parts)

    def distribution(self, observation: Nest, info: Info | None = None) -> ActionDistribution:
        """For a stochastic policy, such as PPO's: its distribution over actions in the agent's form."""
        return self._explain("distribution", observation, info)

    def value(self, observation: Nest, info: Info | None = None) -> np.ndarray:
        """The discounted return that the agent expects, in the units of the rewards that it learned from."""
        return self._explain("value", observation, info)

    def params(self) -> Trees:
        """A copy of the parameters, as trees by group."""
        return jax.tree.map(np.array, self._params)

    def _explain(self, name: str, observation: Nest, info: Info | None) -> Any:
        reader, _, (_, outputs) = self._run("explaining", observation, info)
        offered = [
            key for key in ("action_values", "distribution", "value") if isinstance(outputs, Mapping) and key in outputs
        ]
        if name not in offered:
            raise TroupeError(f"this policy has no {name}. It gives {' and '.join(offered) or 'actions alone'}.")
        return outputs[name] if reader.is_batched else jax.tree.map(lambda leaf: leaf[0], outputs[name])

    def _run(self, way: str, observation: Nest, info: Info | None) -> tuple[StepReader, CompiledPolicy, Any]:
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(observation)):
            raise TroupeError("a loaded policy cannot be traced. Call it outside jit, or use `troupe export`.")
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

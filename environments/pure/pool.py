"""Steps environments in JAX from the host, for recording and for loops that are not compiled."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...runtime.errors import TroupeError
from ...runtime.seeds import KEY_KIND
from ..host.calls import Call
from ..host.pools import BadOutputError, Outcome
from ..specs.spaces import Nest
from .parameters import Heritage, Params
from .state_layout import Leaves
from .traced import TracedEnvironment


class PurePool:
    """Makes each step's key from the episode's seed and the step's number, so a seed and actions replay an episode."""

    steps_rows_alone = True

    def __init__(self, env: TracedEnvironment, count: int, render: bool = False) -> None:
        if render and not env.render_state:
            raise TroupeError(f"{env.name} is written in JAX, and has no render(state) to film. Leave out --video.")
        self.env, self.spec = env, env.spec
        self._keys = np.zeros((count, 2), np.uint32)
        self._heritages: list[Heritage | None] = [None] * count
        self._changes: Params = {}
        self._reset, self._step = jax.jit(self._reset_one), jax.jit(jax.vmap(self._step_one))
        shapes, *_ = self._reset.eval_shape(self._keys[0], None)
        self._states = tuple(np.zeros((count, *leaf.shape), leaf.dtype) for leaf in shapes)

    def reset(self, indices: Sequence[int], seeds: Sequence[int]) -> Nest:
        observations = []
        for index, seed in zip(indices, seeds, strict=True):
            self._keys[index] = seed, 0
            key_data = self._keys[index].copy()
            state, observation, fault = jax.tree.map(np.asarray, self._reset(key_data, self._heritage(index, key_data)))
            self._store([index], state, fault)
            observations.append(observation)
        return jax.tree.map(lambda *rows: np.array(rows), *observations)

    def step(self, indices: Sequence[int], actions: Nest) -> Outcome:
        self._keys[indices, 1] += 1
        # Some rows are repeated to fill the batch, since another size would be compiled anew.
        places = np.resize(np.arange(len(indices)), len(self._keys))
        rows = np.asarray(indices)[places]
        states, actions = tuple(leaf[rows] for leaf in self._states), jax.tree.map(lambda part: part[places], actions)
        padded = self._step(self._keys[rows], states, actions)
        results = jax.tree.map(lambda part: np.array(part)[: len(indices)], padded)
        states, observation, reward, terminated, last, info, faults = results
        self._store(indices, states, faults)
        reward = reward.astype(np.float64)
        return Outcome(observation, reward, (~terminated).astype(np.float32), last, reward, info)

    def call(self, call: Call) -> None:
        self._changes |= self.env.changes_in(call)

    def render(self) -> np.ndarray:
        assert self.env.render_state
        state = self.env.layout.unpack(tuple(jnp.asarray(leaf[0]) for leaf in self._states))
        return np.asarray(self.env.render_state(state))

    def close(self) -> None:
        """Does nothing, since the pool holds only arrays."""

    def _heritage(self, row: int, key_data: np.ndarray) -> Heritage | None:
        """Returns what a row's next episode starts from. A draw that lasts follows from the row's first seed."""
        if parametrized := self.env.parametrized:
            first = self._heritages[row] = self._heritages[row] or Heritage(parametrized.params, ~key_data)
            return first._replace(params=first.params | self._changes)
        return None

    def _store(self, rows: Sequence[int], state: Sequence[np.ndarray], faults: np.ndarray) -> None:
        for place in np.flatnonzero(faults).tolist():
            raise BadOutputError(rows[place], self.env.faults.explain(faults.flat[place]))
        for kept, new in zip(self._states, state, strict=True):
            kept[rows] = new

    def _reset_one(self, key_data: jax.Array, heritage: Heritage | None) -> tuple[Leaves, Nest, jax.Array]:
        return self.env.reset(jax.random.wrap_key_data(key_data, impl=KEY_KIND), heritage)

    def _step_one(self, key_data: jax.Array, state: Leaves, action: Nest) -> tuple[Any, ...]:
        state, step, fault = self.env.step_raw(jax.random.wrap_key_data(key_data, impl=KEY_KIND), state, action)
        last = jnp.logical_or(step.terminated, step.truncated)
        return state, step.observation, step.reward, step.terminated, last, self.env.info_row(step.info), fault

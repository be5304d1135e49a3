"""Recurrent cores, and the `Tower` that runs a torso and a core over sequences."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from ..configs.agent import NetworkConfig
from ..environments.specs.spaces import Nest
from ..environments.specs.spec import EnvironmentSpec
from ..runtime.errors import TroupeError, suggestion
from ..runtime.references import resolve
from ..runtime.users_code import blaming
from .heads import FORBIDDEN
from .jax_internals import outside_any_trace
from .libraries.modules import library_of, refusing_untrained_modules
from .modes import FEATURES, note_features, setting
from .torsos import KEEP_VARIANCE, torso


class Memory(NamedTuple):
    """A transformer's state: the keys and values of its latest steps, oldest first."""

    keys_and_values: jax.Array  # [B, layers, steps, 2 × size]
    is_filled: jax.Array  # [B, steps]; 0 before the episode's start


class Transformer(hk.RNNCore):
    """A recurrent core (Dai et al., 2019). Each layer attends to this step and the `memory` before, by their age."""

    def __init__(self, size: int, memory: int = 16, layers: int = 1, heads: int = 4) -> None:
        super().__init__()
        if size % heads:
            raise TroupeError(f"a transformer's core_size ({size}) must be a multiple of its {heads} heads.")
        self._size, self._memory, self._layers, self._heads = size, memory, layers, heads

    def initial_state(self, batch_size: int | None) -> Memory:
        batch = () if batch_size is None else (batch_size,)
        shape = (*batch, self._layers, self._memory, 2 * self._size)
        return Memory(jnp.zeros(shape), jnp.zeros((*batch, self._memory)))

    def __call__(self, inputs: jax.Array, prev_state: Memory) -> tuple[jax.Array, Memory]:
        is_filled = jnp.concatenate([prev_state.is_filled, jnp.ones((len(inputs), 1))], axis=1)
        x, kept = hk.Linear(self._size, name="embedding")(inputs), []
        for layer in range(self._layers):
            query, own = jnp.split(hk.Linear(3 * self._size, name=f"attention_{layer}")(_norm(x)), [self._size], -1)
            window = jnp.concatenate([prev_state.keys_and_values[:, layer], own[:, None]], axis=1)
            kept.append(window[:, 1:])
            ages = hk.get_parameter(f"ages_{layer}", window.shape[1:], init=hk.initializers.RandomNormal(0.5))
            x += hk.Linear(self._size, name=f"mixing_{layer}")(self._attend(query, window + ages, is_filled))
            x += hk.nets.MLP([2 * self._size, self._size], name=f"mlp_{layer}")(_norm(x))
        return _norm(x), Memory(jnp.stack(kept, axis=1), is_filled[:, 1:])

    def _attend(self, query: jax.Array, window: jax.Array, is_filled: jax.Array) -> jax.Array:
        width = self._size // self._heads
        keys, values = (part.reshape(*window.shape[:2], self._heads, width) for part in jnp.split(window, 2, axis=-1))
        scores = (query.reshape(-1, 1, self._heads, width) * keys).sum(axis=-1) / math.sqrt(width)
        weights = jax.nn.softmax(jnp.where(is_filled[..., None] > 0, scores, FORBIDDEN), axis=1)
        return (weights[..., None] * values).sum(axis=1).reshape(query.shape)


def _norm(x: jax.Array) -> jax.Array:
    return hk.LayerNorm(axis=-1, create_scale=True, create_offset=True)(x)


_BUILT_IN: dict[str, Callable[[int], hk.RNNCore]] = {"lstm": hk.LSTM, "gru": hk.GRU, "transformer": Transformer}


def initial_core_state(core: str, size: int, *batch: int) -> Any:
    """Returns the state of a `Tower`'s core at an episode's start, with these leading axes."""
    if core == "none":
        return ()
    start = hk.transform(lambda: _make_core(core, size).initial_state(1))
    with outside_any_trace():  # An agent may be made while JAX traces its hyperparameters.
        if jax.eval_shape(start.init, None):
            raise TroupeError(f"core {core} learns its initial state, but actors need a fixed one. Start from zeros.")
        state = jax.device_get(start.apply({}, None))
    if any(np.shape(leaf)[:1] != (1,) for leaf in jax.tree.leaves(state)):
        raise TroupeError(f"core {core}: every array of initial_state(batch_size) must start with that axis.")
    return jax.tree.map(lambda leaf: np.broadcast_to(leaf[0], (*batch, *leaf.shape[1:])).copy(), state)


def _make_core(core: str, size: int) -> hk.RNNCore:
    if core not in _BUILT_IN and ":" not in core:
        raise TroupeError(f"there is no core '{core}'.{suggestion(core, ['none', *_BUILT_IN, 'MODULE:NAME'])}")
    make = _BUILT_IN.get(core) or resolve(core)
    with blaming(make, f"core {core} cannot be made as NAME(core_size)"):
        made = make(size) if callable(make) and not library_of(make) else make
    if not isinstance(made, hk.RNNCore):
        raise TroupeError(f"core {core} must be an hk.RNNCore that is made as NAME(core_size), or a function to one.")
    return made


class Tower(hk.Module):
    """Computes features for every step of sequences [B, T, ...]. A core's output is joined to its input."""

    def __init__(
        self,
        spec: EnvironmentSpec,
        config: NetworkConfig,
        core: str,
        core_size: int,
        name: str,
        for_value: bool = False,
    ) -> None:
        super().__init__(name=name)
        self._torso = hk.to_module(
            lambda observation: torso(observation, spec, config, w_init=KEEP_VARIANCE, for_value=for_value)
        )("torso")
        self._core = None if core == "none" else _make_core(core, core_size)
        self._start = initial_core_state(core, core_size)

    def __call__(self, observation: Nest, first: jax.Array, state: Any) -> tuple[jax.Array, Any]:
        """Returns the features, and the state after each step. The state is cleared where an episode starts."""
        features, core = self._encode(observation), self._core
        if core is None:
            return note_features(features), ()

        def advance(state: Any, inputs: tuple[jax.Array, jax.Array]) -> tuple[Any, Any]:
            features_t, first_t = inputs
            state = jax.tree.map(lambda *pair: jax.vmap(jnp.where, (0, None, 0))(first_t, *pair), self._start, state)
            output, state = core(features_t, state)
            return state, (output, state)

        if hk.running_init() and not isinstance(core, hk.LSTM | hk.GRU):  # The check cannot see inside a scan.
            with refusing_untrained_modules():
                core(features[:, 0], state)
        _, by_time = hk.scan(advance, state, (features.swapaxes(0, 1), first.swapaxes(0, 1)))
        outputs, states = jax.tree.map(lambda x: x.swapaxes(0, 1), by_time)
        return note_features(jnp.concatenate([outputs, features], axis=-1)), states

    def look_ahead(self, next_observation: Nest, states: Any) -> jax.Array:
        """Returns the features of each step's true next observation, within that step's own episode."""
        with hk.custom_setter(lambda *_: hk.DO_NOT_STORE):  # Batch norm counts these once, as observations.
            features = self._encode(next_observation)
        if self._core is None:
            return features
        return jnp.concatenate([hk.BatchApply(self._core)(features, states)[0], features], axis=-1)

    @hk.transparent
    def _encode(self, observation: Nest) -> jax.Array:
        with setting(FEATURES, None):  # A tower's features are those after its core.
            return hk.BatchApply(self._torso)(observation)

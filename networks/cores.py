"""A torso followed by an optional recurrent core, run over sequences."""

from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from ..configs.agent import NetworkConfig
from ..environments.specs.spaces import Nest
from ..environments.specs.spec import EnvironmentSpec
from .network import leaving_state_alone, note_features, noting_features
from .torsos import KEEP_VARIANCE, torso


def initial_core_state(core: str, size: int, *batch: int) -> Any:
    """The state of a `Tower`'s core ("none", "gru" or "lstm") at an episode's start, with these leading axes."""
    zeros: Any = np.zeros((*batch, size), np.float32)
    return {"none": (), "gru": zeros, "lstm": hk.LSTMState(zeros, zeros)}[core]


class Tower(hk.Module):
    """Features for every step of sequences [B, T, ...]. A core's output is joined to its input."""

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
        self._core = None if core == "none" else {"lstm": hk.LSTM, "gru": hk.GRU}[core](core_size)

    def __call__(self, observation: Nest, first: jax.Array, state: Any) -> tuple[jax.Array, Any]:
        """The features, and the state after each step. The state is cleared where an episode starts."""
        features, core = self._encode(observation), self._core
        if core is None:
            return note_features(features), ()

        def advance(state: Any, inputs: tuple[jax.Array, jax.Array]) -> tuple[Any, Any]:
            features_t, first_t = inputs
            output, state = core(features_t, jax.tree.map(lambda x: jnp.where(first_t[:, None], 0.0, x), state))
            return state, (output, state)

        _, by_time = hk.scan(advance, state, (features.swapaxes(0, 1), first.swapaxes(0, 1)))
        outputs, states = jax.tree.map(lambda x: x.swapaxes(0, 1), by_time)
        return note_features(jnp.concatenate([outputs, features], axis=-1)), states

    def look_ahead(self, next_observation: Nest, states: Any) -> jax.Array:
        """Features of each step's true next observation, within that step's own episode."""
        with leaving_state_alone():  # batch norm has seen these as observations, or will
            features = self._encode(next_observation)
        if self._core is None:
            return features
        return jnp.concatenate([hk.BatchApply(self._core)(features, states)[0], features], axis=-1)

    @hk.transparent
    def _encode(self, observation: Nest) -> jax.Array:
        with noting_features():  # a tower's features are those after its core
            return hk.BatchApply(self._torso)(observation)

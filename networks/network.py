"""A Haiku function with the inputs that it is initialised on."""

import contextvars
from collections.abc import Callable
from typing import Any

import haiku as hk
import jax

Params = Any
STATE = "~state"  # sorts after every Haiku module, so state follows weights when a group is flattened
_training = contextvars.ContextVar("training", default=False)


def is_training() -> bool:
    return _training.get()


class Training:
    """Put at `params[STATE]` by the learner: the network runs in training mode and leaves its new state here."""

    def __init__(self, state: Params, key: jax.Array) -> None:
        self.state, self.key = state, key


# No leaves: a loss may map over its parameters without touching this.
jax.tree_util.register_pytree_node(Training, lambda training: ((), training), lambda training, _: training)


class Network:
    """`network(params, *inputs)` applies `function`; `network.init(key)` makes the parameters.

    Mutable state, such as batch norm's, travels inside the parameters. A network runs in training mode,
    with a random key, in the loss that trains it, and in inference mode everywhere else.
    """

    def __init__(self, function: Callable[..., Any], *example_inputs: Any) -> None:
        self._transformed = hk.transform_with_state(function)
        self._example_inputs = example_inputs

    def init(self, key: jax.Array) -> Params:
        token = _training.set(True)
        try:
            weights, state = self._transformed.init(key, *self._example_inputs)
        finally:
            _training.reset(token)
        return {**weights, STATE: state}

    def __call__(self, params: Params, *inputs: Any, **options: Any) -> Any:
        weights = {name: module for name, module in params.items() if name != STATE}
        held = params.get(STATE, {})
        training = isinstance(held, Training)
        token = _training.set(training)
        try:
            state, key = (held.state, held.key) if training else (held, None)
            outputs, state = self._transformed.apply(weights, state, key, *inputs, **options)
        finally:
            _training.reset(token)
        if training:
            held.state = state
        return outputs

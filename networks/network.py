"""A Haiku function with the inputs that it is initialised on."""

from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

import haiku as hk
import jax

from ..runtime.errors import TroupeError
from ..runtime.users_code import blaming
from .libraries.modules import from_module, library_of, refusing_untrained_modules
from .modes import FEATURES, TRAINING, setting

Params = Any
Output = TypeVar("Output")
STATE = "~state"  # This sorts after every Haiku module, so state follows weights when a group is flattened.


class Training:
    """The learner puts this at `params[STATE]`. The network then trains, and leaves its new state here."""

    def __init__(self, state: Params, key: jax.Array) -> None:
        self.state, self.first_state, self._key, self._calls = state, state, key, 0

    def next_key(self) -> jax.Array:
        """Each call of the network gets its own key, so that no two share a dropout mask."""
        self._calls += 1
        return self._key if self._calls == 1 else jax.random.fold_in(self._key, self._calls)


# It has no leaves, so a loss may map over its parameters without touching this.
jax.tree_util.register_pytree_node(Training, lambda training: ((), training), lambda training, _: training)


def for_inference(params: Params) -> Params:
    """Returns `params` with which a network runs as it does when acting, even in the loss that trains it.

    Use it for a call that must not feed batch norm's statistics or drop units, such as one on next observations.
    """
    held = params.get(STATE) if isinstance(params, Mapping) else None
    return {**params, STATE: held.first_state} if isinstance(held, Training) else params


def for_training(params: Params, key: jax.Array) -> Params:
    """Returns `params` with which a target network normalises by its batch's statistics. Its state stays as it is."""
    return {**params, STATE: Training(params[STATE], key)}


class Network(Generic[Output]):
    """`network(params, *inputs)` applies `function`; `network.init(key)` makes the parameters.

    `function` is one of Haiku's layers, or a module of another library, as `from_module` takes it.
    Mutable state, such as batch norm's, travels inside the parameters. A network runs in training mode,
    with a random key, in the loss that trains it, unless its group is `inference_only`. It runs in inference mode
    everywhere else.
    """

    def __init__(self, function: Callable[..., Output], *example_inputs: Any) -> None:
        if library_of(function):
            function = blaming(function, "a module of Flax or Equinox fails on its inputs")(from_module(function))
        is_built_in = getattr(function, "__module__", "").startswith("troupe.")
        self._transformed = hk.transform_with_state(function if is_built_in else refusing_untrained_modules()(function))
        self._example_inputs = example_inputs

    def init(self, key: jax.Array) -> Params:
        """Returns new parameters."""
        with setting(TRAINING, True):
            weights, state = self._transformed.init(key, *self._example_inputs)
        return {**weights, STATE: state}

    def __call__(self, params: Params, *inputs: Any, **options: Any) -> Output:
        weights = {name: module for name, module in params.items() if name != STATE}
        held = params.get(STATE, {})
        training = isinstance(held, Training)
        with setting(TRAINING, training):
            state, key = (held.state, held.next_key()) if training else (held, None)
            outputs, state = self._transformed.apply(weights, state, key, *inputs, **options)
        if training:
            held.state = state
        return outputs

    def features(self, params: Params, *inputs: Any, torso: int = 0) -> jax.Array:
        """Returns what the heads see: the output of the first `torso` or `Tower`, or of another by its index."""
        noted: list[jax.Array] = []
        with setting(FEATURES, noted):
            self(params, *inputs)
        if not -len(noted) <= torso < len(noted):
            raise TroupeError(
                f"this network calls `torso` or a `Tower` {len(noted)} times, so it has no torso {torso}."
            )
        return noted[torso]

    def blank_features(self, torso: int = 0) -> jax.Array:
        """Returns zeros in the shape of `features` on the example inputs, to initialise a head of your own on."""
        shape = jax.eval_shape(lambda: self.features(self.init(jax.random.key(0)), *self._example_inputs, torso=torso))
        return jax.numpy.zeros(shape.shape, shape.dtype)

"""An agent's policy as one compiled call on a batch of observations. All acting on the host goes through it."""

import contextlib
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from ..environments.specs.spaces import Nest, Space, map_spaces
from ..environments.specs.spec import EnvironmentSpec
from ..learners.debugging.eager import eagerly, probing, silenced, zeros_like
from ..learners.debugging.watching import check_finite, check_made_no_nan, name_inputs, watching
from ..learners.layout import Trees, Vectors
from ..replay.items import Trajectory
from ..runtime.clocks import Stopwatch
from ..runtime.errors import TroupeError
from ..runtime.forks import refuse_if_forked
from ..runtime.seeds import KEY_KIND
from ..runtime.xla.compiling import FOR_ACTING, ON_THE_CALLING_THREAD, compile_for_cpu
from ..runtime.xla.threads import cpu_for_acting
from ..runtime.xla.threefry import lower_unrolled
from .bundles import Bundle
from .policy import Decision, PolicyInputs, as_decision

Mode = Literal["exploring", "greedy", "sampling", "explaining"]  # in training, and the three of a trained policy
# Below this many multiply-adds, handing work to another thread takes longer than doing it.
_SMALL_POLICY = 1_000_000
_KEY_DATA, _CLOCK = np.zeros(2, np.uint32), np.zeros(2, np.float32)
_setting_up = threading.RLock()  # Actor threads share a device, and networks that were not written for threads.
_put_on_device = jax.jit(lambda tree: tree)  # This is many times faster than `jax.device_put` for small arrays.


class CompiledPolicy:
    """Holds the parameters, the recurrent state and a stream of random keys for `len(rank)` environments."""

    def __init__(
        self,
        act: Callable[[PolicyInputs], Any],
        initial_state: Any,
        spec: EnvironmentSpec,
        rank: np.ndarray,
        seed: Sequence[int],
        evaluating: bool,
        stopwatch: Stopwatch,
        annotate: Callable[[Nest], dict[str, Any]] | None = None,
        debug: bool = False,
    ) -> None:
        refuse_if_forked()
        self.stopwatch, self._annotate, self.debug = stopwatch, annotate, debug
        self._act, self._spec, self._rank, self._evaluating = act, spec, rank.astype(np.float32), evaluating
        self.state = jax.tree.map(lambda leaf: np.array([leaf] * len(rank), jnp.result_type(leaf)), initial_state)
        self.initial_state, self._is_recurrent = self.state, bool(jax.tree.leaves(initial_state))
        self._has_one_box = isinstance(spec.action, Space) and spec.action.is_continuous
        self._jitted, self._is_small = jax.jit(self.decide), False
        self.params: Any = None
        self._vectors: Vectors | None = None  # from which `params` came
        self._joined_params: list[jax.Array] = []  # on the device, as the compiled program takes them
        self._compiled: Any = None
        self._unflatten: Any = None
        self._cpu: Any = None  # the device on which it acts, or None for an accelerator
        self.seed(seed)

    def __call__(self, observation: Nest, env_steps: int = 0, progress: float = 1.0) -> tuple[Nest, Any]:
        """Returns actions and extras, and advances the recurrent state. The key is the seed and the call's number."""
        refuse_if_forked()
        inputs = (observation, self.state, (self._stream, self.calls % 2**32), (env_steps, progress))
        self.calls += 1
        if self.debug:
            action, extras, self.state = self._decide_eagerly(*inputs)
        else:
            self._compiled = self._compiled or self._compile(inputs)
            outputs = self._compiled(*self._joined_params, *self._inputs.join_on_host(inputs))
            action, extras, self.state = self._outputs.split_on_host(outputs)
            if self._has_one_box and math.isnan(
                action.item(action.argmax())
            ):  # The argmax is a NaN's, if there is one.
                with silenced():
                    self._decide_eagerly(*inputs)  # This raises an error that names the line.
                raise TroupeError("the policy returned an action that is NaN. Add --debug to see where that arises.")
        return action, extras | self._annotate(jax.device_get(observation)) if self._annotate else extras

    def decide(
        self, params: Any, observation: Nest, state: Any, key_data: Any, clock: Any, rank: Any = None
    ) -> Decision:
        """Runs the policy as a pure function. `clock` holds the run's steps and its progress."""
        key, rank = jax.random.wrap_key_data(key_data, impl=KEY_KIND), jnp.asarray(self._rank if rank is None else rank)
        step = PolicyInputs(params, observation, state, key, clock[0], clock[1], rank, self._evaluating)
        with watching():
            name_inputs(params=params, observation=observation, state=state)
            action, extras, state = as_decision(self._act(step))
            check_finite("what the policy returned", {"action": action, "state": state})
            check_made_no_nan("the policy")
        conformed = _conform(action, self._spec.blank_action(len(rank)), "action")
        map_spaces(_check_is_whole, self._spec.action, action)
        return Decision(conformed, () if self._evaluating else extras, _conform(state, self.initial_state, "state"))

    def seed(self, seed: Sequence[int]) -> None:
        self._stream, self.calls = int(np.random.SeedSequence(list(seed)).generate_state(1)[0]), 0

    def use(self, params: Any) -> None:
        """Takes parameters, whose size decides on which device the policy runs."""
        refuse_if_forked()
        multiply_adds = len(self._rank) * sum(map(np.size, jax.tree.leaves(params)))
        self._is_small = multiply_adds < _SMALL_POLICY and not self._spec.has_images
        with _setting_up:
            self._cpu, self._vectors = cpu_for_acting(self._is_small), None
        if self.params is None:
            self._parameters = Bundle(params, joins=self._cpu is not None)
        with self._on_its_device():
            self._joined_params, self.params = _put_on_device(self._parameters.join_on_host(params)), params

    def use_vectors(self, vectors: Vectors, unflatten: Callable[[Vectors], Trees]) -> None:
        """Takes flat parameters. Those on an accelerator stay there, if that is where the policy runs."""
        if vectors is self._vectors:  # Several actors may share this policy.
            return
        if self.params is not None and not self._cpu and isinstance(next(iter(vectors.values()), None), jax.Array):
            self._unflatten = self._unflatten or jax.jit(unflatten)
            self.params = self._unflatten(vectors)
            self._joined_params = self._parameters.join_on_host(self.params)
        else:
            self.use(unflatten(Vectors({name: np.asarray(vector) for name, vector in vectors.items()})))
        self._vectors = vectors

    def place(self, observation: Nest) -> Nest:
        """Transfers an observation to the accelerator, if that is where the policy runs."""
        return observation if self._cpu else jax.device_put(observation)

    def start_episodes(self, rows: np.ndarray) -> None:
        if self._is_recurrent and rows.any():
            self.state = self.restarted(self.state, rows)

    def restarted(self, state: Any, rows: Any, xp: Any = np) -> Any:
        """Returns `state` with the initial state in the `rows` that are true."""
        return where_rows(rows, self.initial_state, state, xp)

    def blank_step(self, params: Any) -> Trajectory:
        """Returns a step of zeros, in the shapes that tracing the policy gives."""
        count = len(self._rank)
        observation = self._spec.blank_observation(count)
        inputs = (params, observation, self.state, _KEY_DATA, _CLOCK)
        with probing() if self.debug else contextlib.nullcontext():
            shapes = eagerly(self.decide)(*zeros_like(inputs)) if self.debug else jax.eval_shape(self._jitted, *inputs)
        action, extras, state = zeros_like(shapes)
        for leaf in jax.tree.leaves(extras):
            if leaf.shape[:1] != (count,):
                raise TroupeError(f"the policy returned extras of shape {leaf.shape}. Give each environment a row.")
        zeros, flags, version = list[Any](np.zeros(count, dtype) for dtype in (np.float32, bool, np.int32))
        return Trajectory(observation, action, zeros, zeros, flags, flags, observation, extras, state, version)

    def _decide_eagerly(self, observation: Nest, state: Any, key_data: Any, clock: Any) -> Decision:
        inputs = (self.params, observation, state, np.uint32(key_data), np.float32(clock))
        return jax.device_get(eagerly(self.decide)(*inputs))

    def _compile(self, inputs: tuple[Any, ...]) -> Any:
        """Compiles `decide` to take and return few arrays."""
        like = (*inputs[:2], _KEY_DATA, _CLOCK)
        self._inputs, count = Bundle(like, joins=(self._cpu is not None, True, True, True)), len(self._joined_params)

        def decide(*arrays: jax.Array) -> list[jax.Array]:
            params, inputs = self._parameters.split_traced(arrays[:count]), self._inputs.split_traced(arrays[count:])
            decision = tuple(self._jitted(params, *inputs))
            self._outputs = Bundle(decision)
            return self._outputs.join_traced(decision)

        arrays, is_on_cpu = (*self._joined_params, *self._inputs.join_on_host(like)), self._cpu is not None
        with self.stopwatch.timing("compiling"), self._on_its_device():
            with _setting_up:
                lowered = lower_unrolled(jax.jit(decide), *arrays, is_on_cpu=is_on_cpu)
            return compile_for_cpu(lowered, ON_THE_CALLING_THREAD if self._is_small else FOR_ACTING, is_on_cpu)

    def _on_its_device(self) -> contextlib.AbstractContextManager[Any]:
        return jax.default_device(self._cpu) if self._cpu else contextlib.nullcontext()


def where_rows(rows: Any, chosen: Any, others: Any, xp: Any = np) -> Any:
    """Takes the tree `chosen` where `rows` is true, and `others` elsewhere. Every leaf starts with `rows`' axes."""

    def choose(one: Any, other: Any) -> Any:
        return xp.where(rows.reshape(rows.shape + (1,) * (one.ndim - rows.ndim)), one, other)

    return jax.tree.map(choose, chosen, others)


def _check_is_whole(space: Space, action: Any) -> None:
    if space.kind in ("Discrete", "MultiDiscrete") and jnp.issubdtype(jnp.result_type(action), jnp.floating):
        raise TroupeError(
            f"the policy returned an action of type {jnp.result_type(action)} for {space}, and its fractions would be "
            "cut off. Return integers, as argmax or .astype(int) gives."
        )


def _conform(value: Any, like: Any, name: str) -> Any:
    found, wanted = jax.tree.map(jnp.shape, value), jax.tree.map(np.shape, like)
    if found != wanted:
        raise TroupeError(f"the policy returned its {name} with shape {found}, but {wanted} is needed.")
    return jax.tree.map(lambda leaf, blank: jnp.asarray(leaf, blank.dtype), value, like)

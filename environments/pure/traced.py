"""A pure environment that has been traced once, checked, and put into the agent's form."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...runtime.errors import TroupeError, suggestion, warn
from ...runtime.seeds import KEY_KIND
from ...runtime.users_code import users_line
from ..episodes.info import SUCCESS, look_up, success_in
from ..games.pure_games import JointGame
from ..host.calls import SET_PARAMS, Call
from ..host.repeats import check_repeatable
from ..specs.conversion import make_spec
from ..specs.observations import pick_parts
from ..specs.reading import IGNORE_MASKS, Reading
from ..specs.spaces import MASK, Nest, Space, by_path, map_spaces, paths_of
from ..specs.spec import EnvironmentSpec
from .faults import Faults, first_fault
from .parameters import Heritage, Parametrized, Params
from .protocol import PureEnvironment, PureStep
from .repeats import repeated
from .state_layout import Leaves, StateLayout, Timed


class TracedEnvironment:
    """Its state is a tuple of plain arrays whose types never change, which a scan can carry and a checkpoint hold.

    Observations and actions are in the agent's form. `reset` and `step` also return a code for `faults`.
    """

    def __init__(
        self,
        env: PureEnvironment,
        name: str | None = None,
        reading: Reading | None = None,
        time_limit: int | None = None,
        repeat: int = 1,
    ) -> None:
        reading = reading or Reading()
        self.name, self.info_keys, self._time_limit = name or type(env).__name__, reading.info, time_limit
        self.spec = _declared_spec(env, self.name, reading)
        if reading.spec:
            reading.check_fit(self.spec, self.name)
        self._repeat = repeat
        if repeat > 1:
            check_repeatable(self.spec, reading, self.name)
        self._render: Callable[[Any], Any] | None = getattr(env, "render", None)
        self.metadata: Mapping[str, Any] = getattr(env, "metadata", {})
        self.parametrized = env if isinstance(env, Parametrized) else None
        self.joint_game = env if isinstance(env, JointGame) else None
        self.faults = Faults(self.spec, self.info_keys)
        # Jitted, so that the environment's Python runs once however often it is used.
        self._reset: Callable[..., Any] = jax.jit(env.reset, inline=True)
        self._step: Callable[..., Any] = jax.jit(env.step, inline=True)
        key = jax.eval_shape(_any_key)
        action = jax.eval_shape(lambda: map_spaces(_raw_action, self.spec.action, self.spec.blank_action()))
        with self._naming_failures("reset(key)"):
            state, *_ = jax.eval_shape(self._checked_reset, key)
        self._layout = StateLayout(state)
        with self._naming_failures("step(key, state, action)"):
            info = self._settle_types(key, action)
        self._reset = _batchable(self._reset, key)
        self._step = _batchable(self._step, key, self.own_state, action)
        self.reported = self._reported_keys(info, reading.needs_info)  # of `info_keys`, and success
        self.spec = reading.spec or self._settle_spec(reading)

    @property
    def state_shapes(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        return jax.eval_shape(lambda: self.reset(_any_key()))[0]

    @property
    def own_state(self) -> Any:
        """The shapes of the state, in the environment's own structure."""
        return self._layout.example.state

    def reset(self, key: jax.Array, heritage: Heritage | None = None) -> tuple[Leaves, Nest, jax.Array]:
        state, observation = self._checked_reset(key, heritage)
        return self._layout.pack(state), self._as_agents_see(observation), self.faults.find(observation)

    def step(self, key: jax.Array, leaves: Leaves, action: Nest) -> tuple[Leaves, PureStep, jax.Array]:
        """The step's `info` also has each of `info_keys` as one float32."""
        leaves, step, fault = self.step_raw(key, leaves, map_spaces(_raw_action, self.spec.action, action))
        return leaves, step, first_fault(self.faults.find_in_action(action), fault) if self.spec.game else fault

    def step_raw(self, key: jax.Array, leaves: Leaves, action: Nest) -> tuple[Leaves, PureStep, jax.Array]:
        """With the action in the environment's own form."""
        if self._repeat == 1:
            return self._step_once(key, leaves, action)
        return repeated(lambda key, leaves: self._step_once(key, leaves, action), self._repeat, key, leaves)

    def _step_once(self, key: jax.Array, leaves: Leaves, action: Nest) -> tuple[Leaves, PureStep, jax.Array]:
        state, step = self._checked_step(key, self._layout.unpack(leaves), action)
        numbers = {name: jnp.float32(0) for name in self.info_keys}
        numbers |= {name: _one_float(look_up(step.info, name)) for name in self.info_keys if name in self.reported}
        fault = self.faults.find(step.observation, jnp.asarray(step.reward), *map(numbers.__getitem__, self.info_keys))
        if SUCCESS in self.reported:  # as on the host, a flag that is no number is no success
            numbers[SUCCESS] = jnp.nan_to_num(_one_float(success_in(step.info)), posinf=0, neginf=0)
        step = step._replace(observation=self._as_agents_see(step.observation), info=step.info | numbers)
        return self._layout.pack(state), step, fault

    @property
    def can_render(self) -> bool:
        return self._render is not None

    def render(self, leaves: Leaves) -> np.ndarray:
        """On the host, outside any trace."""
        assert self._render
        return np.asarray(self._render(self._layout.unpack(leaves).state))

    def info_row(self, info: Mapping[str, jax.Array]) -> jax.Array:
        """Of one step's `info`, what `Tally.add` takes."""
        return jnp.array([info[name] if name in self.reported else jnp.nan for name in (*self.info_keys, SUCCESS)])

    def heritage_of(self, leaves: Leaves) -> Heritage | None:
        """For the `reset` of the episode after this one."""
        return self._layout.unpack(leaves).state.heritage if self.parametrized else None

    def changes_in(self, call: Call) -> Params:
        if call.method != SET_PARAMS:
            raise call.refusal("an environment in JAX is compiled, and would not notice")
        if not self.parametrized:
            raise TroupeError(f"{self.name} has no parameters that can change. docs/robots.md shows how to add them.")
        return self.parametrized.checked(call.kwargs)

    def with_changes(self, leaves: Leaves, changes: Params, rows: Any = ...) -> Leaves:
        """States with leading axes, whose next episodes will have these parameters. A changed array is on the host."""
        changed: list[Any] = list(leaves)
        for place, name in enumerate(sorted(self.parametrized.params) if self.parametrized else ()):
            if name in changes:
                changed[place] = np.array(leaves[place])
                changed[place][rows] = changes[name]
        return tuple(changed)

    def _checked_reset(self, key: jax.Array, heritage: Heritage | None = None) -> tuple[Timed, Nest]:
        result = self._reset(key, heritage) if heritage else self._reset(key)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise TroupeError(f"{self.name}: reset must return (state, observation).")
        observation = self._checked_observation(result[1], "reset returns (state, observation), in that order")
        return Timed(result[0], jnp.int32(0) if self._time_limit else None), observation

    def _checked_step(self, key: jax.Array, before: Timed, action: Nest) -> tuple[Timed, PureStep]:
        result = self._step(key, before.state, action)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], PureStep)):
            raise TroupeError(
                f"{self.name}: step must return (state, PureStep(observation, reward, terminated, truncated))."
            )
        state, step = result
        if not isinstance(step.info, Mapping):
            raise TroupeError(f"{self.name}: a step's info must be a dict, not {type(step.info).__name__}.")
        truncated, time = self._scalar("truncated", step.truncated, bool), before.time
        if self._time_limit:
            time += 1
            truncated |= time >= self._time_limit
        return Timed(state, time), PureStep(
            self._checked_observation(step.observation, "a PureStep starts with the observation"),
            self._scalar("reward", step.reward, jnp.float32),
            self._scalar("terminated", step.terminated, bool),
            truncated,
            dict(step.info),
        )

    def _as_agents_see(self, observation: Nest) -> Nest:
        return map_spaces(lambda space, value: space.observe(value, jnp), self.spec.observation, observation)

    def _checked_observation(self, raw: Any, reminder: str) -> Nest:
        """The parts that the run keeps, with their values as they came."""

        def part(space: Space, path: str, value: Any) -> jax.Array:
            if not isinstance(value, jax.Array) or value.shape != space.shape:
                found = f"has shape {value.shape}" if isinstance(value, jax.Array) else f"is a {type(value).__name__}"
                raise TroupeError(f"{self.name}: {path} {found}, but its space is {space}. Note that {reminder}.")
            if jnp.iscomplexobj(value):
                raise TroupeError(f"{self.name}: {path} has {value.dtype} values, but its space is {space}.")
            return value

        spaces = self.spec.observation
        try:
            return map_spaces(part, spaces, paths_of(spaces, "observation"), pick_parts(spaces, raw))
        except (KeyError, IndexError, TypeError, ValueError):
            expected = ", ".join(by_path(spaces, "observation"))
            raise TroupeError(f"{self.name}: the observation does not consist of {expected}.") from None

    def _scalar(self, name: str, value: Any, dtype: Any) -> jax.Array:
        if not isinstance(value, jax.Array) or value.size != 1:
            found = f"has shape {value.shape}" if isinstance(value, jax.Array) else f"is {value!r:.60}"
            raise TroupeError(f"{self.name}: {name} {found}, but must be one number.")
        return value.reshape(()).astype(dtype)

    def _settle_types(self, key: jax.ShapeDtypeStruct, action: Nest) -> dict[str, Any]:
        """Give the state types that a step keeps, as where `reset` wrote 0 for 0.0. Return the shapes of its info."""
        while True:
            after, step = jax.eval_shape(self._checked_step, key, self._layout.example, action)
            if not self._layout.widen(after, self.name):
                return step.info

    def _reported_keys(self, info: dict[str, Any], is_needed: bool) -> tuple[str, ...]:
        if MASK in info and self.spec.may_add_mask:
            raise TroupeError(
                f"{self.name} has '{MASK}' in its info, which a reset does not give. Make its observation a dict "
                f"that holds '{MASK}'. {IGNORE_MASKS}"
            )
        found = {name: value for name in self.info_keys if (value := look_up(info, name)) is not None}
        if (flag := success_in(info)) is not None and (SUCCESS in info or getattr(flag, "size", None) == 1):
            found[SUCCESS] = flag
        for name in self.info_keys:
            if name not in found and is_needed:
                raise TroupeError(f"{self.name}: info has no '{name}'.{suggestion(name, map(str, info))}")
            if name not in found:
                warn(f"{self.name}: info has no '{name}', so evaluation leaves it out.")
        for name, value in found.items():
            if getattr(value, "size", None) != 1:
                raise TroupeError(f"{self.name}: info['{name}'] must be one number, not {value!r:.60}.")
        return tuple(found)

    def _settle_spec(self, reading: Reading) -> EnvironmentSpec:
        """Only uint8 values are settled by a first observation, since masks are always declared."""
        if not reading.needs_first_observation(dataclasses.replace(self.spec, masks="ignored")):
            return reading.settle(self.spec, self.name)
        return reading.settle(self.spec, self.name, jax.device_get(jax.jit(self.reset)(_any_key())[1]))

    @contextlib.contextmanager
    def _naming_failures(self, call: str) -> Iterator[None]:
        """Say what to do about code that JAX cannot trace."""
        try:
            yield
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            cause = str(error).splitlines()[0].rstrip(".")
            raise TroupeError(
                f"{self.name} cannot be traced: its {call} fails at {users_line(error)}. {cause}. "
                "Write it with jax.numpy, and with jnp.where or jax.lax.cond in the place of `if`; "
                "or write a gymnasium environment, which need not be traced."
            ) from None


def _declared_spec(env: Any, name: str, reading: Reading) -> EnvironmentSpec:
    if isinstance(spec := getattr(env, "spec", None), EnvironmentSpec):
        return spec if spec.game else make_spec(spec.observation, spec.action, name, reading)
    if hasattr(env, "observation_space") and hasattr(env, "action_space"):
        return make_spec(env.observation_space, env.action_space, name, reading)
    raise TroupeError(f"{name} needs gymnasium's observation_space and action_space, or an EnvironmentSpec as `spec`.")


def _batchable(function: Callable[..., Any], *arguments: Any) -> Callable[..., Any]:
    """An exported function has no rule for `vmap`, so whatever calls one is mapped row by row."""

    def calls_an_export(jaxpr: Any) -> bool:
        for equation in getattr(jaxpr, "eqns", ()):
            inner = (part for each in equation.params.values() for part in (each if type(each) is tuple else [each]))
            if equation.primitive.name == "call_exported" or any(map(calls_an_export, inner)):
                return True
        return False

    is_needed = calls_an_export(jax.make_jaxpr(function)(*arguments))
    return jax.custom_batching.sequential_vmap(function) if is_needed else function


def _raw_action(space: Space, action: jax.Array) -> jax.Array:
    space = dataclasses.replace(space, dtype=jax.dtypes.canonicalize_dtype(space.dtype))
    return space.to_raw_action(jnp.asarray(action)[None], jnp)[0]


def _one_float(value: jax.Array) -> jax.Array:
    return value.reshape(()).astype(jnp.float32)


def _any_key() -> jax.Array:
    return jax.random.key(0, impl=KEY_KIND)

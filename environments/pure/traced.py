"""Traces an environment in JAX once, checks it, and puts it into the form that agents and loops need."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import subjaxprs

from ...runtime.errors import TroupeError, suggestion, warn
from ...runtime.seeds import KEY_KIND
from ...runtime.users_code import users_line
from ..episodes.info import SUCCESS, look_up, success_in
from ..games.pure_games import JointGame
from ..host.calls import SET_PARAMS, Call
from ..specs.conversion import make_spec
from ..specs.reading import IGNORE_MASKS, Reading, check_repeatable
from ..specs.spaces import MASK, Nest, Space, map_spaces
from ..specs.spec import EnvironmentSpec
from .checks import Faults, checked_number, checked_observation, checked_reset, checked_step, first_fault
from .parameters import Heritage, Parametrized, Params
from .protocol import PureStep, declared_spaces
from .state_layout import Leaves, StateLayout

Stepped = tuple[Leaves, PureStep, jax.Array]  # the state, what the step gave, and the code of a fault


class TracedEnvironment:
    """Steps one environment, with observations and actions in the agent's form.

    Its state is a tuple of plain arrays. If Troupe keeps the time limit, the last of them counts the episode's steps.
    `reset` and `step` also return a code that `faults` can explain.
    """

    def __init__(self, env: Any, name: str, reading: Reading, time_limit: int | None = None, repeat: int = 1) -> None:
        self.name, self.info_keys, self._time_limit, self._repeat = name, reading.info, time_limit, repeat
        self.parametrized = env if isinstance(env, Parametrized) else None
        self.joint_game = env if isinstance(env, JointGame) else None
        self.spec = env.spec if self.joint_game else make_spec(*declared_spaces(env, name), name, reading)
        if reading.spec:
            reading.check_fit(self.spec, name)
        if repeat > 1:
            check_repeatable(self.spec, reading, name)
        self.render_state: Callable[[Any], Any] | None = getattr(env, "render", None)
        self.metadata: Mapping[str, Any] = getattr(env, "metadata", {})
        self.faults = Faults(self.spec, self.info_keys)
        # These are jitted, so that the environment's Python runs once however often it is used.
        self._reset: Callable[..., Any] = _jit(env.reset)
        self._step: Callable[..., Any] = _jit(env.step)
        key = jax.eval_shape(_any_key)
        action = jax.eval_shape(lambda: map_spaces(_raw_action, self.spec.action, self.spec.blank_action()))
        trace_step = functools.partial(jax.eval_shape, self._checked_step, key, action=action)
        with self._naming_failures("reset(key)"):
            start, _ = jax.eval_shape(self._checked_reset, key)
        with self._naming_failures("step(key, state, action)"):
            self.layout = StateLayout(start, lambda state: trace_step(state)[0], name)
        self._reset, self._step = _batchable(self._reset, key), _batchable(self._step, key, self.layout.example, action)
        self.reported = self._reported_keys(trace_step(self.layout.example)[1].info, reading.needs_info)
        self.spec = reading.spec or self._settle_spec(reading)

    def reset(self, key: jax.Array, heritage: Heritage | None = None) -> tuple[Leaves, Nest, jax.Array]:
        state, observation = self._checked_reset(key, heritage)
        time = [jnp.int32(0)] if self._time_limit else []
        return (*self.layout.pack(state), *time), self._as_agents_see(observation), self.faults.find(observation)

    def step(self, key: jax.Array, leaves: Leaves, action: Nest) -> Stepped:
        """Takes a step. Its `info` also holds each of `info_keys` as one float32."""
        leaves, step, fault = self.step_raw(key, leaves, map_spaces(_raw_action, self.spec.action, action))
        return leaves, step, first_fault(self.faults.find_in_action(action), fault) if self.spec.game else fault

    def step_raw(self, key: jax.Array, leaves: Leaves, action: Nest) -> Stepped:
        """Takes a step with an action in the environment's own form, and repeats it as `action_repeat` says."""
        if self._repeat == 1:
            return self._step_once(key, leaves, action)

        def again(before: Stepped, key: jax.Array) -> tuple[Stepped, None]:
            leaves, so_far, fault = before
            leaves, result, found = self._step_once(key, leaves, action)
            after = (leaves, result._replace(reward=so_far.reward + result.reward), first_fault(fault, found))
            has_ended = jnp.logical_or(so_far.terminated, so_far.truncated)  # Later repeats then change nothing.
            return jax.tree.map(lambda old, new: jnp.where(has_ended, old, new), before, after), None

        _, nothing_yet, no_fault = jax.tree.map(jnp.zeros_like, jax.eval_shape(self._step_once, key, leaves, action))
        return jax.lax.scan(again, (leaves, nothing_yet, no_fault), jax.random.split(key, self._repeat))[0]

    def info_row(self, info: Mapping[str, jax.Array]) -> jax.Array:
        """Returns one step's `info` in the form that `Tally.add` takes."""
        return jnp.array([info[name] if name in self.reported else jnp.nan for name in (*self.info_keys, SUCCESS)])

    def heritage_of(self, leaves: Leaves) -> Heritage | None:
        """Returns what the next episode's `reset` takes over from this state."""
        return self.layout.unpack(leaves).heritage if self.parametrized else None

    def changes_in(self, call: Call) -> Params:
        """Returns the parameters that a callback's call sets, and refuses any other call."""
        if call.method != SET_PARAMS:
            raise call.refusal("an environment in JAX is compiled, and would not notice")
        if not self.parametrized:
            raise TroupeError(
                f"{self.name} has no parameters that can change. docs/guides/robots.md shows how to add them."
            )
        return self.parametrized.checked(call.kwargs)

    def with_changes(self, leaves: Leaves, changes: Params, rows: Any = ...) -> Leaves:
        """Returns a batch of states whose next episodes will have these parameters. Changed arrays are on the host."""
        changed: list[Any] = list(leaves)
        for place, name in enumerate(sorted(self.parametrized.params) if self.parametrized else ()):
            if name in changes:
                changed[place] = np.array(leaves[place])
                changed[place][rows] = changes[name]
        return tuple(changed)

    def _step_once(self, key: jax.Array, leaves: Leaves, action: Nest) -> Stepped:
        state, step = self._checked_step(key, self.layout.unpack(leaves), action)
        time = [leaves[-1] + 1] if self._time_limit else []
        step = step._replace(truncated=step.truncated | (time[0] >= self._time_limit)) if self._time_limit else step
        numbers = {name: _float(look_up(step.info, name) if name in self.reported else 0) for name in self.info_keys}
        fault = self.faults.find(step.observation, step.reward, *map(numbers.__getitem__, self.info_keys))
        if SUCCESS in self.reported:  # As on the host, a flag that is not finite is no success.
            numbers[SUCCESS] = jnp.nan_to_num(_float(success_in(step.info)), posinf=0, neginf=0)
        step = step._replace(observation=self._as_agents_see(step.observation), info=step.info | numbers)
        return (*self.layout.pack(state), *time), step, fault

    def _checked_reset(self, key: jax.Array, heritage: Heritage | None = None) -> tuple[Any, Nest]:
        state, observation = checked_reset(self._reset(key, heritage) if heritage else self._reset(key), self.name)
        reminder = "reset returns (state, observation), in that order"
        return state, checked_observation(observation, self.spec.observation, self.name, reminder)

    def _checked_step(self, key: jax.Array, state: Any, action: Nest) -> tuple[Any, PureStep]:
        state, step = checked_step(self._step(key, state, action), self.name)
        return state, PureStep(
            checked_observation(step.observation, self.spec.observation, self.name, "it comes first in a PureStep"),
            checked_number(step.reward, f"{self.name}: reward", jnp.float32),
            checked_number(step.terminated, f"{self.name}: terminated", bool),
            checked_number(step.truncated, f"{self.name}: truncated", bool),
            dict(step.info),
        )

    def _as_agents_see(self, observation: Nest) -> Nest:
        return map_spaces(lambda space, value: space.observe(value, jnp), self.spec.observation, observation)

    def _reported_keys(self, info: dict[str, Any], is_needed: bool) -> tuple[str, ...]:
        """Returns those of `info_keys` that a step's info has, and the key for success if it has a flag for that."""
        if MASK in info and self.spec.may_add_mask:
            raise TroupeError(
                f"{self.name} has '{MASK}' in its info, which a reset does not give. Make its observation a dict "
                f"that holds '{MASK}'. {IGNORE_MASKS}"
            )
        found = {name: value for name in self.info_keys if (value := look_up(info, name)) is not None}
        if (flag := success_in(info)) is not None and (SUCCESS in info or getattr(flag, "size", None) == 1):
            found[SUCCESS] = flag
        for name in (name for name in self.info_keys if name not in found):
            if is_needed:
                raise TroupeError(f"{self.name}: info has no '{name}'.{suggestion(name, map(str, info))}")
            warn(f"{self.name}: info has no '{name}', so evaluation leaves it out.")
        for name, value in found.items():
            if getattr(value, "size", None) != 1:
                raise TroupeError(f"{self.name}: info['{name}'] must be one number, not {value!r:.60}.")
        return tuple(found)

    def _settle_spec(self, reading: Reading) -> EnvironmentSpec:
        """Resets once only if the meaning of uint8 values depends on that, since masks are always declared."""
        if not reading.needs_first_observation(dataclasses.replace(self.spec, masks="ignored")):
            return reading.settle(self.spec, self.name)
        return reading.settle(self.spec, self.name, jax.device_get(jax.jit(self.reset)(_any_key())[1]))

    @contextlib.contextmanager
    def _naming_failures(self, call: str) -> Iterator[None]:
        """Says what to do about code that JAX cannot trace."""
        try:
            yield
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            cause = str(error).splitlines()[0].rstrip(".")
            raise TroupeError(
                f"{self.name} cannot be traced: its {call} fails at {users_line(error)}. {cause}. "
                "Write it with jax.numpy, and with jnp.where or jax.lax.cond in the place of `if`; "
                "or write a gymnasium environment, which need not be traced."
            ) from None


def _jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """Does `jax.jit`. The results are JAX's arrays even under JAX_DISABLE_JIT, which would let plain numbers pass."""
    jitted = jax.jit(function, inline=True)
    return lambda *inputs: jax.tree.map(jnp.asarray, jitted(*inputs))


def _batchable(function: Callable[..., Any], *arguments: Any) -> Callable[..., Any]:
    """Maps a function row by row if it calls an exported one, for which `vmap` has no rule."""

    def calls_an_export(jaxpr: Any) -> bool:
        names = (equation.primitive.name for equation in jaxpr.eqns)
        return "call_exported" in names or any(map(calls_an_export, subjaxprs(jaxpr)))

    is_needed = calls_an_export(jax.make_jaxpr(function)(*arguments).jaxpr)
    return jax.custom_batching.sequential_vmap(function) if is_needed else function


def _raw_action(space: Space, action: jax.Array) -> jax.Array:
    return space.to_raw_action(jnp.asarray(action)[None], jnp)[0]


def _float(value: Any) -> jax.Array:
    return jnp.asarray(value, jnp.float32).reshape(())


def _any_key() -> jax.Array:
    return jax.random.key(0, impl=KEY_KIND)

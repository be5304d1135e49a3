"""A pure environment that has been traced once, checked, and put into the agent's form."""

import contextlib
import dataclasses
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from ...runtime.errors import TroupeError
from ...runtime.xla import KEY_KIND
from ..conversion import make_spec
from ..spaces import EnvironmentSpec, Nest, Space, by_path, map_spaces, paths_of
from .protocol import PureEnvironment, PureStep

Leaves = tuple[jax.Array, ...]


class TracedEnvironment:
    """Its state is a tuple of plain arrays whose types never change, which a scan can carry and a checkpoint hold.

    Observations and actions are in the agent's form.
    """

    def __init__(self, env: PureEnvironment, name: str | None = None) -> None:
        self.name = name or type(env).__name__
        self.spec = declared_spec(env, self.name)
        # Jitted, so that the environment's Python runs once however often it is used.
        self._reset, self._step = jax.jit(env.reset, inline=True), jax.jit(env.step, inline=True)
        key = jax.eval_shape(lambda: jax.random.key(0, impl=KEY_KIND))
        with self._naming_failures("reset(key)"):
            state, _ = jax.eval_shape(self._checked_reset, key)
        types, self._structure = jax.tree.flatten(state)
        self._types = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in types]
        with self._naming_failures("step(key, state, action)"):
            while self._widen_types(key):
                pass

    def reset(self, key: jax.Array) -> tuple[Leaves, Nest]:
        state, observation = self._checked_reset(key)
        return self._pack(state), observation

    def step(self, key: jax.Array, leaves: Leaves, action: Nest) -> tuple[Leaves, PureStep]:
        state, step = self._checked_step(key, self._unpack(leaves), action)
        return self._pack(state), step

    def _checked_reset(self, key: jax.Array) -> tuple[Any, Nest]:
        result = self._reset(key)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise TroupeError(f"{self.name}: reset must return (state, observation).")
        return result[0], self._observe(result[1], "reset returns (state, observation), in that order")

    def _checked_step(self, key: jax.Array, state: Any, action: Nest) -> tuple[Any, PureStep]:
        raw = map_spaces(_raw_action, self.spec.action, action)
        result = self._step(key, state, raw)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], PureStep)):
            raise TroupeError(
                f"{self.name}: step must return (state, PureStep(observation, reward, terminated, truncated))."
            )
        state, step = result
        if not isinstance(step.info, Mapping):
            raise TroupeError(f"{self.name}: a step's info must be a dict, not {type(step.info).__name__}.")
        return state, PureStep(
            self._observe(step.observation, "a PureStep starts with the observation"),
            self._scalar("reward", step.reward, jnp.float32),
            self._scalar("terminated", step.terminated, bool),
            self._scalar("truncated", step.truncated, bool),
            dict(step.info),
        )

    def _observe(self, raw: Any, reminder: str) -> Nest:
        def part(space: Space, path: str, value: Any) -> jax.Array:
            if not isinstance(value, jax.Array) or value.shape != space.shape:
                found = f"has shape {value.shape}" if isinstance(value, jax.Array) else f"is a {type(value).__name__}"
                raise TroupeError(f"{self.name}: {path} {found}, but its space is {space}. Note that {reminder}.")
            if space.observed_dtype.kind == "u" and value.dtype.kind == "f":
                raise TroupeError(f"{self.name}: {path} has {value.dtype} values, but its space is {space}.")
            return space.observe(value, jnp)

        spaces = self.spec.observation
        try:
            return map_spaces(part, spaces, paths_of(spaces, "observation"), raw)
        except (KeyError, IndexError, TypeError, ValueError):
            expected = ", ".join(by_path(spaces, "observation"))
            raise TroupeError(f"{self.name}: the observation does not consist of {expected}.") from None

    def _scalar(self, name: str, value: Any, dtype: Any) -> jax.Array:
        if not isinstance(value, jax.Array) or value.size != 1:
            found = f"has shape {value.shape}" if isinstance(value, jax.Array) else f"is {value!r:.60}"
            raise TroupeError(f"{self.name}: {name} {found}, but must be one number.")
        return value.reshape(()).astype(dtype)

    def _widen_types(self, key: jax.ShapeDtypeStruct) -> bool:
        """Give the state the types that a step leaves, as where `reset` wrote 0 for 0.0. Return whether any changed."""
        before = jax.tree.unflatten(self._structure, self._types)
        after, _ = jax.eval_shape(self._checked_step, key, before, self.spec.blank_action())
        if jax.tree.structure(after) != self._structure:  # type: ignore[operator]
            raise TroupeError(
                f"{self.name}: the state must keep its structure, but reset gives {self._structure} and "
                f"step {jax.tree.structure(after)}."
            )
        widened = []
        for (path, old), new in zip(jax.tree.leaves_with_path(before), jax.tree.leaves(after), strict=True):
            if old.shape != new.shape:
                raise TroupeError(
                    f"{self.name}: the state must keep its shapes, but state{jax.tree_util.keystr(path)} is "
                    f"{old.shape} after reset and {new.shape} after step."
                )
            dtype = old.dtype if _is_key(old) else jnp.result_type(old.dtype, new.dtype)
            widened.append(jax.ShapeDtypeStruct(old.shape, dtype))
        has_changed, self._types = widened != self._types, widened
        return has_changed

    def _pack(self, state: Any) -> Leaves:
        pairs = zip(jax.tree.leaves(state), self._types, strict=True)
        return tuple(jax.random.key_data(leaf) if _is_key(like) else leaf.astype(like.dtype) for leaf, like in pairs)

    def _unpack(self, leaves: Leaves) -> Any:
        pairs = zip(leaves, self._types, strict=True)
        parts = [jax.random.wrap_key_data(leaf, dtype=like.dtype) if _is_key(like) else leaf for leaf, like in pairs]
        return jax.tree.unflatten(self._structure, parts)

    @contextlib.contextmanager
    def _naming_failures(self, call: str) -> Iterator[None]:
        """Other errors in the user's code keep their traceback."""
        try:
            yield
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            frames = [each for each in traceback.extract_tb(error.__traceback__) if "/jax/" not in each.filename]
            cause = str(error).splitlines()[0].rstrip(".")
            raise TroupeError(
                f"{self.name} cannot be traced: its {call} fails at {frames[-1].filename}:{frames[-1].lineno}, "
                f"`{frames[-1].line}`. {cause}. Write it with jax.numpy, and with jnp.where or jax.lax.cond in the "
                "place of `if`; or write a gymnasium environment, which need not be traced."
            ) from None


def declared_spec(env: Any, name: str) -> EnvironmentSpec:
    if isinstance(spec := getattr(env, "spec", None), EnvironmentSpec):
        return spec
    if hasattr(env, "observation_space") and hasattr(env, "action_space"):
        return make_spec(env.observation_space, env.action_space, name)
    raise TroupeError(f"{name} needs gymnasium's observation_space and action_space, or an EnvironmentSpec as `spec`.")


def _raw_action(space: Space, action: jax.Array) -> jax.Array:
    space = dataclasses.replace(space, dtype=jax.dtypes.canonicalize_dtype(space.dtype))
    return space.to_raw_action(action[None], jnp)[0]


def _is_key(value: jax.ShapeDtypeStruct) -> bool:
    return jnp.issubdtype(value.dtype, jax.dtypes.prng_key)

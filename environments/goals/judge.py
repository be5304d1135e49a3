"""Asks an environment with goals, by gymnasium-robotics' convention, what a step would earn under another goal."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from ...configs.run import RunConfig
from ...runtime.errors import TroupeError
from ...runtime.interrupts import release
from ...runtime.user_instances import is_instance_name, require_user_instance
from ..host.calls import Call
from ..host.vector_instances import one_instance
from ..host.wrappers import declared, layers_of, method_of
from ..pure.libraries import is_pure_id
from ..pure.opening import LIMIT
from ..specs.checks import one_number
from ..specs.spaces import Nest, Space, by_path, describe, map_spaces, split_rows
from ..specs.spec import EnvironmentSpec
from ..suites.sources import EnvironmentSource

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
_ROUNDING = 1e-5  # a relative error that is well above what float32 loses


class Verdicts(NamedTuple):
    reward: Any
    terminated: Any  # all false without `compute_terminated`


class Goals:
    """Calls `compute_reward` and `compute_terminated`. They must not depend on the state of an episode."""

    def __init__(self, env: Any, spec: EnvironmentSpec, name: str) -> None:
        """`env` is the user's own environment, or an `EnvironmentSource` to make one from."""
        self.name, self._env, self._spaces, self._calls_made = name, env, spec.observation, 0
        with _open_judge(env) as judge:
            self._use(judge)

    @classmethod
    def open(cls, run: RunConfig, spec: EnvironmentSpec) -> "Goals":
        """Makes an instance of the run's environment to ask, unless the run was given one."""
        assert run.env
        if is_instance_name(run.env):
            return cls(require_user_instance(run.env), spec, run.env)
        if run.env.startswith("envpool/"):
            raise TroupeError(f"hindsight needs compute_reward, which {run.env} lacks. Use gymnasium's own id.")
        if is_pure_id(run.env):
            raise _lacks_method(run.env)
        source = EnvironmentSource(run.env, run.env_args)
        if source.factory and not source.takes(LIMIT):  # then Troupe keeps the time, as for an environment in JAX
            source = EnvironmentSource(run.env, {key: value for key, value in run.env_args.items() if key != LIMIT})
        return cls(source.with_count(1), spec, run.env)

    def follow(self, calls: Sequence[Call], closing: contextlib.ExitStack) -> None:
        """Makes the calls that the run's environments have had. From the first call on, an instance stays open."""
        if len(calls) <= self._calls_made:
            return
        if not (isinstance(self._env, EnvironmentSource) or isinstance(_batch_in(self._env), AsyncVectorEnv)):
            return  # the run steps this very instance, so it has had them
        if not self._calls_made:
            self._use(closing.enter_context(_open_judge(self._env)))
        for call in calls[self._calls_made :]:
            if method_of(self._judge, call.method):  # otherwise it was for a batch as a whole
                call.make_on(self._judge)
        self._calls_made = len(calls)

    def judge(self, count: int, achieved: Nest, desired: Nest, info: Mapping[str, np.ndarray]) -> Verdicts:
        """Judges `count` steps in the agent's form. They go one by one, since some methods mix up a batch's rows."""
        achieved, desired = self._raw(ACHIEVED, achieved), self._raw(DESIRED, desired)
        if isinstance(jax.tree.leaves(achieved)[0], jax.Array):
            reward, terminated = jax.vmap(self._judge_one)(achieved, desired, dict(info))
            return Verdicts(reward.astype(jnp.float32), terminated)
        spaces, columns = self._spaces[ACHIEVED], info.items()
        infos = [{key: values[row] for key, values in columns} for row in range(count)] if info else [{}] * count
        judged = map(self._judge_one, split_rows(spaces, achieved), split_rows(spaces, desired), infos)
        reward, terminated = np.array(list(judged), np.float32).reshape(count, 2).T
        return Verdicts(reward, terminated != 0)

    def can_be_traced(self, observation: Nest, info_keys: Sequence[str]) -> bool:
        """Whether JAX can trace the methods. `observation` is a batch of one."""
        info = dict.fromkeys(info_keys, np.zeros(1, np.float32))
        try:
            jax.eval_shape(functools.partial(self.judge, 1), observation[ACHIEVED], observation[DESIRED], info)
        except (TypeError, AttributeError, IndexError):  # JAX's errors are these; a true fault comes again on the host
            return False
        return True

    def nudged(self, achieved: Nest, desired: Nest, direction: int) -> Nest:
        """Moves achieved goals towards the desired ones, or with -1 away, by more than rounding can have."""

        def nudge(space: Space, own: np.ndarray, goal: np.ndarray) -> np.ndarray:
            if space.dtype.kind != "f":
                return own
            xp: Any = own.__array_namespace__()
            return own + direction * _ROUNDING * xp.sign(goal - own) * xp.maximum(abs(own), abs(goal))

        return map_spaces(nudge, self._spaces[ACHIEVED], achieved, desired)

    def _use(self, judge: Any) -> None:
        if not (compute_reward := method_of(judge, "compute_reward")):
            raise _lacks_method(self.name)
        self._judge, self._takes_batches, self._compute_reward = judge, declared(judge, "batched_goals"), compute_reward
        self._compute_terminated = method_of(judge, "compute_terminated") or _parking_rule(judge)

    def _judge_one(self, achieved: Nest, desired: Nest, info: Mapping[str, Any]) -> tuple[Any, Any]:
        arguments: tuple[Any, ...] = (achieved, desired, _Info(info))
        if self._takes_batches:
            arguments = (*jax.tree.map(lambda part: part[None], (achieved, desired)), np.array([_Info(info)], object))
        reward = self._ask(self._compute_reward, "compute_reward", arguments)
        if self._compute_terminated:
            try:
                return reward, self._ask(self._compute_terminated, "compute_terminated", arguments) != 0
            except NotImplementedError:  # as gymnasium-robotics' GoalEnv leaves it
                self._compute_terminated = None
        return reward, False

    def _ask(self, method: Callable[..., Any], name: str, arguments: tuple[Any, ...]) -> Any:
        try:
            result = method(*arguments)
        except (LookupError, TypeError, ValueError) as error:
            if not self._takes_batches:
                error.add_note(f"If {name} takes only batches, set the environment's metadata['batched_goals'] = True.")
            raise
        if type(result) not in (float, bool) and isinstance(result, jax.core.Tracer):  # The first test is for speed.
            return result.reshape(())
        if (number := one_number(result)) is None or not math.isfinite(number):
            raise TroupeError(f"{self.name}: {name} gave {result!r:.60} for one pair of goals, not a finite number.")
        return number

    def _raw(self, key: str, goals: Nest) -> Nest:
        def raw(space: Space, values: np.ndarray) -> np.ndarray:
            dtype = space.dtype if isinstance(values, np.ndarray) else jax.dtypes.canonicalize_dtype(space.dtype)
            return (values if space.is_continuous else values + space.low).astype(dtype)

        return map_spaces(raw, self._spaces[key], goals)


class _Info(dict[str, Any]):
    """Holds the keys that the run names. Asking for another is refused, since a default would stand in for it."""

    def __init__(self, named: Mapping[str, Any], prefix: str = "") -> None:
        super().__init__(named)
        self._prefix = prefix

    def __missing__(self, key: Any) -> "_Info":
        if inner := {name.removeprefix(f"{key}/"): self[name] for name in self if name.startswith(f"{key}/")}:
            return _Info(inner, f"{self._prefix}{key}/")
        if not isinstance(key, str):  # the method wants a batch of dicts
            raise KeyError(key)
        raise TroupeError(
            f"compute_reward or compute_terminated reads info['{key}'], and hindsight has only the keys that the run "
            f"names. Add --info {self._prefix}{key}, or do not read a key that step never gives."
        )

    def __bool__(self) -> bool:
        return True

    def __contains__(self, key: Any) -> bool:
        return self[key] is not None

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key]


def check_has_goals(spec: EnvironmentSpec, name: str) -> None:
    """Refuses an observation whose achieved goal is missing, or cannot stand in for its desired goal."""
    parts = spec.observation if isinstance(spec.observation, dict) else {}
    if missing := [key for key in (ACHIEVED, DESIRED) if key not in parts]:
        raise TroupeError(
            f"hindsight needs a Dict observation with {' and '.join(missing)}, "
            f"but what the run observes of {name} is {describe(spec.declared().observation)}."
        )
    if _form(parts[ACHIEVED]) != _form(parts[DESIRED]):
        raise TroupeError(
            f"hindsight puts {ACHIEVED} in the place of {DESIRED}, but in {name} the one is "
            f"{describe(parts[ACHIEVED])} and the other {describe(parts[DESIRED])}."
        )


@contextlib.contextmanager
def _open_judge(env: Any) -> Iterator[Any]:
    """Yields what has the methods: the environment, or an instance of a batch that lacks them itself."""
    with contextlib.ExitStack() as closing:
        if isinstance(env, EnvironmentSource):
            closing.callback(release, env := env.instantiate(seed=0))  # an environment in JAX always gets this seed
        judge = closing.enter_context(one_instance(batch)) if (batch := _batch_in(env)) else env
        yield judge[0] if isinstance(judge, tuple) else judge  # gymnax's come with their parameters


def _batch_in(env: Any) -> SyncVectorEnv | AsyncVectorEnv | None:
    batch = getattr(env, "unwrapped", env)
    return batch if isinstance(batch, SyncVectorEnv | AsyncVectorEnv) and not method_of(env, "compute_reward") else None


def _parking_rule(env: Any) -> Callable[..., Any] | None:
    """Supplies `compute_terminated` for highway-env's parking tasks, which end at the goal and lack it."""
    *_, core = layers_of(env)
    if not any(kind.__module__ == "highway_env.envs.parking_env" for kind in type(core).__mro__):
        return None
    return lambda *arguments: core.compute_reward(*arguments) > -core.config["success_goal_reward"]


def _lacks_method(name: str) -> TroupeError:
    return TroupeError(f"hindsight needs the method compute_reward({ACHIEVED}, {DESIRED}, info), which {name} lacks.")


def _form(spaces: Nest) -> dict[str, Any]:
    """Returns what must agree between two goals' spaces. A Box's bounds may differ."""
    return {
        path: (space.shape, space.observed_dtype) if space.is_continuous else str(space)
        for path, space in by_path(spaces, "").items()
    }

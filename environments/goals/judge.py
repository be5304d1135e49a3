"""An environment's goals, by gymnasium-robotics' convention, and its own judgement of any other goal."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from ...configs.run import RunConfig
from ...runtime.closing import release
from ...runtime.errors import TroupeError
from ...runtime.lending import borrow, is_lent
from ..host.calls import Call
from ..host.vector_instances import one_instance
from ..host.wrappers import layers_of, method_of
from ..pure.libraries import is_pure_id
from ..pure.opening import LIMIT
from ..specs.spaces import Nest, Space, by_path, describe, map_spaces
from ..specs.spec import EnvironmentSpec
from ..suites.sources import EnvironmentSource
from .methods import GoalMethod

_ROUNDING = 1e-5  # relative; well above what float32 loses
ACHIEVED, DESIRED = "achieved_goal", "desired_goal"


class Verdicts(NamedTuple):
    reward: Any
    terminated: Any  # all false without `compute_terminated`


class Goals:
    """It never steps an environment, so the two methods must depend on their arguments and on calls alone."""

    def __init__(self, env: Any, spec: EnvironmentSpec, name: str) -> None:
        """`env` is the user's own environment, or an `EnvironmentSource` to make one from."""
        self.name, self._spaces, self._calls_made = name, spec.observation, 0
        self._open = functools.partial(_new_judge if isinstance(env, EnvironmentSource) else _judge_in, env)
        # An environment that the run steps gets its calls from there.
        self._needs_calls = isinstance(env, EnvironmentSource) or isinstance(_batch_in(env), AsyncVectorEnv)
        with self._open() as judge:
            self._use(judge)

    @classmethod
    def open(cls, run: RunConfig, spec: EnvironmentSpec) -> "Goals":
        """From an instance of its own, unless the run was lent one."""
        assert run.env
        if is_lent(run.env):
            return cls(borrow(run.env), spec, run.env)
        if run.env.startswith("envpool/"):
            raise TroupeError(f"hindsight needs compute_reward, which {run.env} lacks. Use gymnasium's own id.")
        if is_pure_id(run.env):
            raise _lacks_method(run.env)
        source = EnvironmentSource(run.env, run.env_args)
        if source.factory and not source.takes(LIMIT):  # then Troupe keeps the time, as for one in JAX
            source = EnvironmentSource(run.env, {key: value for key, value in run.env_args.items() if key != LIMIT})
        return cls(source.with_count(1), spec, run.env)

    def follow(self, calls: Sequence[Call], closing: contextlib.ExitStack) -> None:
        """Make the calls that the run's environments have had. From the first on, an instance stays open."""
        if not self._needs_calls or len(calls) <= self._calls_made:
            return
        if not self._calls_made:
            self._use(closing.enter_context(self._open()))
        for call in calls[self._calls_made :]:
            if call.fits(self._judge):  # otherwise it was for a batch as a whole
                call.make_on(self._judge)
        self._calls_made = len(calls)

    def judge(self, count: int, achieved: Nest, desired: Nest, info: Mapping[str, np.ndarray]) -> Verdicts:
        """Of `count` steps in the agent's form. They go one by one: given a batch, some methods mix up its rows."""
        achieved, desired = self._raw(ACHIEVED, achieved), self._raw(DESIRED, desired)

        def judge_one(*arguments: Any) -> tuple[Any, Any]:
            return self._compute_reward(*arguments), self._terminates(arguments)

        if isinstance(jax.tree.leaves(achieved)[0], jax.Array):
            reward, terminated = jax.vmap(judge_one)(achieved, desired, dict(info))
            return Verdicts(reward.astype(jnp.float32), terminated)
        verdicts = Verdicts(np.zeros(count, np.float32), np.zeros(count, bool))
        for row in range(count):
            arguments = (self._row(achieved, row), self._row(desired, row), {k: v[row] for k, v in info.items()})
            verdicts.reward[row], verdicts.terminated[row] = judge_one(*arguments)
        return verdicts

    def can_be_traced(self, observation: Nest, info_keys: Sequence[str]) -> bool:
        """`observation` is a batch of one."""
        info = dict.fromkeys(info_keys, np.zeros(1, np.float32))
        try:
            jax.eval_shape(functools.partial(self.judge, 1), observation[ACHIEVED], observation[DESIRED], info)
        except (TypeError, AttributeError, IndexError):  # JAX's own are these; a true fault comes again on the host
            return False
        return True

    def nudged(self, achieved: Nest, desired: Nest, direction: int) -> Nest:
        """Moved towards the desired goals, or with -1 away from them, by more than rounding can have moved them."""

        def nudge(space: Space, own: np.ndarray, goal: np.ndarray) -> np.ndarray:
            if space.dtype.kind != "f":
                return own
            xp: Any = own.__array_namespace__()
            return own + direction * _ROUNDING * xp.sign(goal - own) * xp.maximum(abs(own), abs(goal))

        return map_spaces(nudge, self._spaces[ACHIEVED], achieved, desired)

    def _use(self, judge: Any) -> None:
        if not (compute_reward := method_of(judge, "compute_reward")):
            raise _lacks_method(self.name)
        ends = method_of(judge, "compute_terminated") or _parking_rule(judge)
        self._judge, self._compute_reward = judge, GoalMethod(compute_reward, f"{self.name}: compute_reward")
        self._compute_terminated = GoalMethod(ends, f"{self.name}: compute_terminated") if ends else None

    def _terminates(self, arguments: tuple[Any, ...]) -> Any:
        if self._compute_terminated:
            try:
                return self._compute_terminated(*arguments) != 0
            except NotImplementedError:  # as GoalEnv leaves it
                self._compute_terminated = None
        return False

    def _raw(self, key: str, goals: Nest) -> Nest:
        def raw(space: Space, values: np.ndarray) -> np.ndarray:
            dtype = space.dtype if isinstance(values, np.ndarray) else jax.dtypes.canonicalize_dtype(space.dtype)
            return (values if space.is_continuous else values + space.low).astype(dtype)

        return map_spaces(raw, self._spaces[key], goals)

    def _row(self, goals: Nest, row: int) -> Nest:
        return map_spaces(lambda _, values: values[row], self._spaces[ACHIEVED], goals)


def check_has_goals(spec: EnvironmentSpec, name: str) -> None:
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
def _new_judge(source: EnvironmentSource) -> Iterator[Any]:
    env = source.instantiate(seed=0)  # as an environment in JAX is always made
    try:
        with _judge_in(env) as judge:
            yield judge
    finally:
        release(env)


@contextlib.contextmanager
def _judge_in(env: Any) -> Iterator[Any]:
    """What has the methods: the environment, or any instance of a batch that lacks them itself."""
    with one_instance(batch) if (batch := _batch_in(env)) else contextlib.nullcontext(env) as judge:
        yield judge[0] if isinstance(judge, tuple) else judge  # gymnax's come with their parameters


def _batch_in(env: Any) -> SyncVectorEnv | AsyncVectorEnv | None:
    batch = getattr(env, "unwrapped", env)
    is_batch = isinstance(batch, SyncVectorEnv | AsyncVectorEnv)
    return batch if is_batch and not method_of(env, "compute_reward") else None


def _parking_rule(env: Any) -> Callable[..., Any] | None:
    """highway-env's parking tasks end at the goal, and have no `compute_terminated` that says so."""
    *_, core = layers_of(env)
    if not any(kind.__module__ == "highway_env.envs.parking_env" for kind in type(core).__mro__):
        return None
    return lambda *arguments: core.compute_reward(*arguments) > -core.config["success_goal_reward"]


def _lacks_method(name: str) -> TroupeError:
    return TroupeError(f"hindsight needs the method compute_reward({ACHIEVED}, {DESIRED}, info), which {name} lacks.")


def _form(spaces: Nest) -> dict[str, Any]:
    """A Box's bounds may differ."""
    return {
        path: (space.shape, space.observed_dtype) if space.is_continuous else str(space)
        for path, space in by_path(spaces, "").items()
    }

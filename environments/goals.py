"""An environment's goals, by gymnasium-robotics' convention, and its own judgement of any other goal."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ..configs.run import RunConfig
from ..runtime.closing import release
from ..runtime.errors import TroupeError
from ..runtime.lending import borrow, is_lent
from .spaces import Nest, Space, by_path, describe, map_spaces
from .spec import EnvironmentSpec
from .suites import EnvironmentSource
from .wrappers import layers_of

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"


class Verdicts(NamedTuple):
    reward: np.ndarray
    terminated: np.ndarray  # all false without `compute_terminated`


class Goals:
    """It never steps `env`, so the two methods must depend on their arguments alone."""

    def __init__(self, env: Any, spec: EnvironmentSpec, name: str) -> None:
        self.name, self._spaces = name, spec.observation
        env = getattr(getattr(env, "unwrapped", env), "envs", [env])[0]  # of a vector environment, any one will do
        self._compute_terminated = _method(env, "compute_terminated")
        if not (compute_reward := _method(env, "compute_reward")):
            raise TroupeError(
                f"hindsight needs the method compute_reward({ACHIEVED}, {DESIRED}, info), which {name} lacks."
            )
        self._compute_reward = compute_reward

    @classmethod
    def open(cls, run: RunConfig, spec: EnvironmentSpec) -> "Goals":
        """From an instance of its own, unless the run was lent one."""
        assert run.env
        if is_lent(run.env):
            return cls(borrow(run.env), spec, run.env)
        if run.env.startswith("envpool/"):
            raise TroupeError(f"hindsight needs compute_reward, which {run.env} lacks. Use gymnasium's own id.")
        env = EnvironmentSource(run.env, run.env_args).with_count(1).instantiate(run.seed)
        try:
            return cls(env, spec, run.env)
        finally:
            release(env)

    def judge(self, count: int, achieved: Nest, desired: Nest, info: Mapping[str, np.ndarray]) -> Verdicts:
        """Of `count` steps in the agent's form. They go one by one: given a batch, some methods mix up its rows."""
        achieved, desired = self._raw(ACHIEVED, achieved), self._raw(DESIRED, desired)
        verdicts = Verdicts(np.zeros(count, np.float32), np.zeros(count, bool))
        for row in range(count):
            arguments = (self._row(achieved, row), self._row(desired, row), _Info({k: v[row] for k, v in info.items()}))
            verdicts.reward[row] = self._number("compute_reward", self._compute_reward(*arguments))
            verdicts.terminated[row] = self._terminates(arguments)
        return verdicts

    def _terminates(self, arguments: tuple[Any, ...]) -> bool:
        if self._compute_terminated:
            try:
                return bool(self._number("compute_terminated", self._compute_terminated(*arguments)))
            except NotImplementedError:  # as GoalEnv leaves it
                self._compute_terminated = None
        return False

    def _raw(self, key: str, goals: Nest) -> Nest:
        def raw(space: Space, values: np.ndarray) -> np.ndarray:
            return (values if space.is_continuous else values + space.low).astype(space.dtype)

        return map_spaces(raw, self._spaces[key], goals)

    def _row(self, goals: Nest, row: int) -> Nest:
        return map_spaces(lambda _, values: values[row], self._spaces[ACHIEVED], goals)

    def _number(self, method: str, result: Any) -> float:
        value = np.asarray(result)
        if value.size != 1 or value.dtype.kind not in "biuf" or not np.isfinite(value):
            raise TroupeError(f"{self.name}: {method} gave {result!r:.60} for one pair of goals, not a finite number.")
        return value.item()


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


class _Info(dict[str, Any]):
    def __missing__(self, key: str) -> NoReturn:
        raise TroupeError(
            f"compute_reward or compute_terminated reads info['{key}'], and hindsight has only the keys that the run "
            f"names. Add --info {key}."
        )


def _method(env: Any, name: str) -> Callable[..., Any] | None:
    return next(filter(callable, (getattr(layer, name, None) for layer in layers_of(env))), None)


def _form(spaces: Nest) -> dict[str, Any]:
    """A Box's bounds may differ."""
    return {
        path: (space.shape, space.observed_dtype) if space.is_continuous else str(space)
        for path, space in by_path(spaces, "").items()
    }

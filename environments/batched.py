"""A batch of environments that start their next episode by themselves."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import dm_env
import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import VectorEnv

from ..runtime.closing import releasing
from ..runtime.errors import TroupeError
from ..runtime.lending import is_lent
from .atari import is_atari_id
from .atari_scores import with_true_score
from .calls import Call
from .cartpoles import CartPoles
from .envpool_suite import EnvPool
from .info import EpisodeInfo, EpisodeTally, by_key
from .pools import BadOutputError, LocalPool, Pool, check_count
from .pure.libraries import NotOnHostError
from .pure.opening import LIMIT, make_pure
from .pure.pool import PurePool
from .spaces import Nest, Space, by_path, flatten, map_spaces
from .suites import EnvironmentSource
from .vector_pool import VectorPool
from .workers import WorkerPool
from .wrappers import is_atari

_LONGEST_REBUILT_EPISODE = 20_000
_STEP_TYPES = np.array([dm_env.StepType.MID, dm_env.StepType.LAST], np.int8)  # by whether the episode ended


class Finished(NamedTuple):
    row: int
    score: float
    length: int
    info: EpisodeInfo
    is_cut: bool = False  # by max_episode_steps, before it had ended by itself


class BatchedEnvironment:
    """`step` returns each environment's true next observation, also where the episode ended.

    `observation` is what to act on next: in those rows it is already the first of a new episode, so no
    step is spent on a reset. Termination has discount 0; a time limit ends the episode and keeps it.
    `info` holds the latest step's value of each key that the run names. `calls` lists those made so far, and what
    is added to `closing` is closed with the environments.
    """

    def __init__(
        self,
        source: EnvironmentSource,
        count: int,
        seed: Sequence[int],
        *,
        workers: int = 0,
        timeout: float = 300.0,
        max_episode_steps: int | None = None,
        calls: Sequence[Call] = (),
    ) -> None:
        """`calls` are made before the first reset."""
        self.name, self.count = source.name, count
        self._max_episode_steps = max_episode_steps
        # Hashed, so that runs with adjacent seeds share no episodes.
        self._random = np.random.default_rng(list(seed))
        self.pool = make_pool(source, self._draw_seeds(count), workers, timeout)
        self.spec = self.pool.spec
        self.calls: list[Call] = []
        self.closing = contextlib.ExitStack()
        self.closing.callback(self.pool.close)
        self._everyone = list(range(count))
        self._float_paths = [
            path if space.observed_dtype.kind == "f" else None
            for path, space in by_path(self.spec.observation, "observation").items()
        ]
        self._steps = 0
        self._seeds = np.zeros(count, np.int64)
        self._returns, self._lengths = np.zeros(count), np.zeros(count, np.int64)
        self._actions: list[Nest] = []  # enough of the latest to replay every unfinished episode
        self._finished: list[Finished] = []
        self._info_keys, self._tally = source.reading.info, EpisodeTally(source.reading.info, count)
        self.info: dict[str, np.ndarray] = {}
        self.observation = self.spec.blank_observation(count)
        try:
            for call in calls:
                self.call(call)
            self._reset(self._everyone)
        except BaseException:
            self.close()
            raise

    def step(self, actions: Nest) -> dm_env.TimeStep:
        self._steps += 1
        raw_actions = map_spaces(Space.to_raw_action, self.spec.action, actions)
        observation, reward, discount, last, score, info = self._checked(self.pool.step, self._everyone, raw_actions)
        reward = reward.astype(np.float32)  # before the check, since it may overflow
        self._check_finite(self._everyone, observation, reward)
        self._returns += score
        self._lengths += 1
        if info is not None:
            self._tally.add(info)
            self.info = by_key(self._info_keys, info)
        self._actions.append(actions)
        has_ended = last
        if self._max_episode_steps:
            last = last | (self._lengths >= self._max_episode_steps)
        self.observation = observation
        if ended := last.nonzero()[0].tolist():
            self._finished += [
                Finished(
                    row, float(self._returns[row]), int(self._lengths[row]), self._tally.of(row), not has_ended[row]
                )
                for row in ended
            ]
            self._reset(ended)
        if self._steps % 256 == 0:
            del self._actions[: -min(int(self._lengths.max()) + 1, _LONGEST_REBUILT_EPISODE)]
        return dm_env.TimeStep(_STEP_TYPES.take(last), reward, discount, observation)

    def call(self, call: Call) -> None:
        self.pool.call(call)
        self.calls.append(call)

    def take_finished(self) -> list[Finished]:
        """The episodes that have ended since the last call."""
        finished, self._finished = self._finished, []
        return finished

    def close(self) -> None:
        with releasing():
            self.closing.close()

    def state(self) -> dict[str, Any]:
        """Each unfinished episode as its seed and actions, from which `restore` plays it again."""
        actions = self._actions or [self.spec.blank_action(self.count)]
        return {
            "random": self._random.bit_generator.state,
            "steps": self._steps,
            "seeds": self._seeds,
            "returns": self._returns,
            "lengths": self._lengths,
            "actions": map_spaces(lambda _, *rows: np.array(rows), self.spec.action, *actions),
            "observation": self.observation,
        }

    def restore(self, state: dict[str, Any]) -> bool:
        """Return whether the saved episodes were rebuilt. If they were not, new ones have begun."""
        self._random.bit_generator.state = state["random"]
        self._steps = state["steps"]
        recorded = len(flatten(self.spec.action, state["actions"])[0])
        self._actions = [
            map_spaces(lambda _, actions, time=time: actions[time], self.spec.action, state["actions"])
            for time in range(recorded)
        ]
        self._seeds, self._returns, self._lengths = (np.array(state[key]) for key in ("seeds", "returns", "lengths"))
        can_replay = self._lengths.max() <= recorded and (self.pool.steps_rows_alone or not np.ptp(self._lengths))
        if can_replay and self._replay_episodes(state["observation"]):
            return True
        self._reset(self._everyone)
        return False

    def _replay_episodes(self, expected: Nest) -> bool:
        self._place(self._everyone, self._checked(self.pool.reset, self._everyone, self._seeds.tolist()))
        returns = np.zeros(self.count)
        self._tally.clear(self._everyone)
        for remaining in range(self._lengths.max(), 0, -1):
            rows = np.flatnonzero(self._lengths >= remaining).tolist()
            actions = map_spaces(
                lambda space, batch, rows=rows: space.to_raw_action(batch[rows]),
                self.spec.action,
                self._actions[-remaining],
            )
            outcome = self._checked(self.pool.step, rows, actions)
            if outcome.last.any():
                return False
            returns[rows] += outcome.score
            if outcome.info is not None:
                self._tally.add(outcome.info, rows)
            self._place(rows, outcome.observation)
        same = map_spaces(lambda _, *pair: np.array_equal(*pair), self.spec.observation, self.observation, expected)
        return all(flatten(self.spec.observation, same)) and np.array_equal(returns, self._returns)

    def _reset(self, rows: list[int]) -> None:
        self._seeds[rows] = seeds = self._draw_seeds(len(rows))
        self._returns[rows] = self._lengths[rows] = 0
        self._tally.clear(rows)
        observation = self._checked(self.pool.reset, rows, seeds)
        self._check_finite(rows, observation, np.zeros(len(rows)))
        self._place(rows, observation)

    def _place(self, rows: list[int], observation: Nest) -> None:
        def placed(_: Space, current: np.ndarray, new: np.ndarray) -> np.ndarray:
            current = current.copy()  # the caller keeps the one that `step` returned
            current[rows] = new
            return current

        self.observation = map_spaces(placed, self.spec.observation, self.observation, observation)

    def _draw_seeds(self, count: int) -> list[int]:
        return self._random.integers(2**31, size=count).tolist()

    def _checked(self, method: Any, rows: list[int], argument: Any) -> Any:
        try:
            return method(rows, argument)
        except BadOutputError as error:
            raise self._error(*error.args) from None

    def _check_finite(self, rows: list[int], observation: Nest, reward: np.ndarray) -> None:
        leaves = zip(self._float_paths, flatten(self.spec.observation, observation), strict=True)
        for name, values in (*leaves, ("the reward", reward)):
            if name and np.count_nonzero(np.isfinite(values)) < values.size:  # quicker than `all`
                where = np.argwhere(~np.isfinite(values))[0]
                found = "NaN" if np.isnan(values[tuple(where)]) else "infinite"
                raise self._error(rows[where[0]], f"{name} is {found}")

    def _error(self, row: int, problem: str) -> TroupeError:
        return TroupeError(f"{self.name} (environment {row}, step {self._steps}): {problem}.")


def make_pool(source: EnvironmentSource, seeds: list[int], workers: int, timeout: float) -> Pool:
    if workers or source.name.startswith("envpool/") or is_atari_id(source.name):
        check_count(source.name, len(seeds))
    if source.name.startswith("envpool/"):
        return EnvPool(source, seeds)
    if workers and source.needs_count:
        raise TroupeError(f"{source.name} makes a batch of num_envs, which cannot have env_workers. Leave those out.")
    if workers:
        return WorkerPool(source, seeds, workers, timeout)
    if (vector := source.make_vector(seeds)) is not None:
        return _vector_pool(vector, source)
    if LIMIT not in source.arguments:  # which a pure environment's factory need not take
        with contextlib.suppress(NotOnHostError):
            return LocalPool(source, seeds)
    pure = make_pure(source)
    return PurePool(pure, len(seeds), source.render) if pure else LocalPool(source, seeds)


def _vector_pool(env: VectorEnv, source: EnvironmentSource) -> Pool:
    is_borrowed = is_lent(source.name)
    try:
        if type(env) is CartPoleVectorEnv and not (source.reading.info or source.render):
            return CartPoles(env, source.name, source.reading)
        rules = None
        if is_atari(env) and (is_borrowed or source.factory):
            env, rules = with_true_score(env, source.name, is_borrowed)
        return VectorPool(env, source.name, source.reading, is_borrowed, rules)
    except BaseException:
        if not is_borrowed:
            with releasing():
                env.close()
        raise

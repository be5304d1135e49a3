"""A batch of environments that start their next episodes by themselves, on top of any pool."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import dm_env
import numpy as np

from ...runtime.errors import TroupeError
from ...runtime.interrupts import releasing
from ..episodes.info import by_key
from ..episodes.tally import EpisodeLog, Finished, Tally
from ..games.joint import agents_rewards, explain_bad_action, find_bad_action
from ..games.rules import BrokenRuleError, Rules
from ..pure.libraries import NotOnHostError
from ..pure.opening import LIMIT, make_pure
from ..pure.pool import PurePool
from ..specs.checks import explain, find_problem
from ..specs.spaces import Nest, Space, by_path, flatten, map_spaces, stack_rows, take_rows
from ..suites.atari import is_atari_id
from ..suites.envpool_suite import EnvPool
from ..suites.sources import EnvironmentSource
from .calls import Call
from .pools import BadOutputError, LocalPool, Pool, check_count, time_step
from .vector_pool import VectorPool
from .workers import WorkerPool

_LONGEST_REPLAYED_EPISODE = 20_000


class Numbered(tuple[int]):
    """A seed under which episode i starts from `reset(seed=1_000_000 * seed + i)`, whatever policy plays it."""

    def __new__(cls, seed: int) -> "Numbered":
        return super().__new__(cls, (seed,))

    def of_episodes(self, numbers: np.ndarray) -> list[int]:
        return [(1_000_000 * self[0] + number) % 2**31 for number in numbers.tolist()]


class BatchedEnvironment:
    """`step` returns each environment's true next observation, also where the episode ended.

    `observation` is what to act on next. Where an episode ended, it is already the first of a new one, so no step is
    spent on a reset. A termination has discount 0, and a time limit keeps the discount. `info` holds the latest step's
    value of each key that the run names. `calls` lists the calls made so far; the first are made before any reset.
    What is added to `closing` is closed with the environments.

    `unknown_rows` marks where the latest step met a time limit, and did not show the observation to bootstrap from.
    It is None for environments that always give an episode's last observation.
    """

    def __init__(
        self,
        source: EnvironmentSource,
        count: int,
        seed: Sequence[int],
        workers: int = 0,
        timeout: float = 300.0,
        max_episode_steps: int | None = None,
        calls: Sequence[Call] = (),
    ) -> None:
        self.name, self.count, self._max_episode_steps = source.name, count, max_episode_steps
        self._random = np.random.default_rng(list(seed))  # so that runs with adjacent seeds share no episodes
        self._seed, self._episode_numbers = seed, np.arange(count)  # of each environment's next episode
        self.pool = make_pool(source, self._draw_seeds(count), workers, timeout)
        self.closing = contextlib.ExitStack()
        self.closing.callback(self.pool.close)
        self.spec, self.is_simulator = self.pool.spec, is_simulated(self.pool)
        self.observation = self.spec.blank_observation(count)
        self.info: dict[str, np.ndarray] = {}
        self.unknown_rows: np.ndarray | None = None
        self.calls: list[Call] = []
        self.call_under_way: int | None = None  # a number for each call of the pool, for whoever watches for a hang
        self._call_numbers, self._everyone = itertools.count(), list(range(count))
        spaces = by_path(self.spec.observation, "observation")
        float_paths = (path if space.observed_dtype.kind == "f" else None for path, space in spaces.items())
        self._checked_names = [*float_paths, "the reward"]
        self._steps = self._restarted_at = self._longest = 0
        self._seeds = np.zeros(count, np.int64)
        self._actions: list[Nest] = []  # enough of the latest to replay every unfinished episode
        self._info_keys = keys = source.reading.info
        self._tally, self._episodes = Tally.start(keys, self.spec.game, count), EpisodeLog(keys, self.spec.game)
        self._rules = Rules(self.spec.game, source.reading) if self.spec.game else None
        try:
            for call in calls:
                self.call(call)
            self._reset(self._everyone)
        except BaseException:
            self.close()
            raise

    def step(self, actions: Nest) -> dm_env.TimeStep:
        self._steps += 1
        if self.spec.game and (code := find_bad_action(self.spec, actions)):
            raise BrokenRuleError(f"{self.name} (step {self._steps}): {explain_bad_action(self.spec, code)}.")
        raw_actions = map_spaces(Space.to_raw_action, self.spec.action, actions)
        outcome = self._checked(self.pool.step, self._everyone, raw_actions)
        observation, reward, discount, ended, score, info, self.unknown_rows = outcome
        reward = reward.astype(np.float32)  # before the check, since it may overflow
        self._check_finite(self._everyone, observation, reward)
        if self._rules and (broken := self._rules.find(self.observation, observation, ended)).any():
            row = np.flatnonzero(broken)[0]
            raise self._error(row, self._rules.explain(broken[row]), BrokenRuleError)
        self._tally = self._tally.add(score, info, agents_rewards(self.spec, observation))
        if info is not None:
            self.info = by_key(self._info_keys, info)
        self._actions.append(actions)
        self.observation = observation
        last = ended | (self._tally.length >= self._max_episode_steps) if self._max_episode_steps else ended
        if rows := last.nonzero()[0].tolist():
            self._longest = max(self._longest, self._tally.length.max())
            for row in rows:
                self._episodes.add(self._tally, row, is_cut=not ended[row])
            self._reset(rows)
        if self._steps % 256 == 0:
            del self._actions[: -min(int(self._tally.length.max()) + 1, _LONGEST_REPLAYED_EPISODE)]
        return time_step(last, reward, discount, observation)

    def call(self, call: Call) -> None:
        self._checked(self.pool.call, call)
        self.calls.append(call)

    def restart(self) -> None:
        """Gives up the unfinished episodes, and begins new ones."""
        self._reset(self._everyone)
        self._restarted_at = self._steps

    @property
    def episodes_since_restart(self) -> float:
        """How often the longest episode so far, ended or not, would fit into the steps since the last restart."""
        return (self._steps - self._restarted_at) / max(self._longest, self._tally.length.max(), 1)

    def take_finished(self) -> list[Finished]:
        """Returns the episodes that have ended since the last call."""
        return self._episodes.take()

    def close(self) -> None:
        with releasing():
            self.closing.close()

    def state(self) -> dict[str, Any]:
        """Returns each unfinished episode as its seed and actions, from which `restore` plays it again."""
        return {
            "random": self._random.bit_generator.state,
            "steps": self._steps,
            "seeds": self._seeds,
            "returns": self._tally.score,
            "lengths": self._tally.length,
            "actions": stack_rows(self.spec.action, self._actions or [self.spec.blank_action(self.count)]),
            "observation": self.observation,
        }

    def restore(self, state: dict[str, Any]) -> bool:
        """Returns whether the saved episodes were played again. If they were not, new ones have begun."""
        self._random.bit_generator.state = state["random"]
        self._steps = self._restarted_at = state["steps"]
        recorded = len(flatten(self.spec.action, state["actions"])[0])
        self._actions = [take_rows(self.spec.action, state["actions"], time) for time in range(recorded)]
        self._seeds, lengths = np.array(state["seeds"]), state["lengths"]
        can_replay = lengths.max() <= recorded and (self.pool.steps_rows_alone or not np.ptp(lengths))
        if can_replay and self._replay_episodes(lengths, state["observation"], state["returns"]):
            return True
        self._reset(self._everyone)
        return False

    def _replay_episodes(self, lengths: np.ndarray, expected: Nest, returns: np.ndarray) -> bool:
        self._place(self._everyone, self._checked(self.pool.reset, self._everyone, self._seeds.tolist()))
        self._tally.clear(self._everyone)
        for remaining in range(lengths.max(), 0, -1):
            rows = np.flatnonzero(lengths >= remaining).tolist()
            actions = take_rows(self.spec.action, self._actions[-remaining], rows)
            outcome = self._checked(self.pool.step, rows, map_spaces(Space.to_raw_action, self.spec.action, actions))
            if outcome.last.any():
                return False
            columns = [column for column in self._tally if column is not None]
            rewards = agents_rewards(self.spec, outcome.observation)
            added = Tally(*(column[rows] for column in columns)).add(outcome.score, outcome.info, rewards)
            for column, values in zip(columns, added, strict=False):
                column[rows] = values
            self._place(rows, outcome.observation)
        same = map_spaces(lambda _, *pair: np.array_equal(*pair), self.spec.observation, self.observation, expected)
        return all(flatten(self.spec.observation, same)) and np.array_equal(returns, self._tally.score)

    def _reset(self, rows: list[int]) -> None:
        if isinstance(self._seed, Numbered):
            self._seeds[rows] = seeds = self._seed.of_episodes(self._episode_numbers[rows])
            self._episode_numbers[rows] += self.count
        else:
            self._seeds[rows] = seeds = self._draw_seeds(len(rows))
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

    def _checked(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Calls a method of the pool, and names the environment and the step in its errors."""
        self.call_under_way = next(self._call_numbers)
        try:
            return method(*arguments)
        except BadOutputError as error:
            raise self._error(*error.args) from None
        except SystemExit as error:  # which would pass for the run's own end
            raise TroupeError(f"{self.name} called sys.exit({error.code!r}) at step {self._steps}.") from None
        finally:
            self.call_under_way = None

    def _check_finite(self, rows: list[int], observation: Nest, reward: np.ndarray) -> None:
        for name, values in zip(
            self._checked_names, (*flatten(self.spec.observation, observation), reward), strict=True
        ):
            if name and np.count_nonzero(np.isfinite(values)) < values.size:  # this is quicker than `all`
                place = np.argwhere(~np.isfinite(values))[0, 0]
                raise self._error(rows[place], explain(find_problem(values[place]), name))

    def _error(self, row: int, problem: str, kind: type[TroupeError] = TroupeError) -> TroupeError:
        return kind(f"{self.name} (environment {row}, step {self._steps}): {problem}.")


def make_pool(source: EnvironmentSource, seeds: list[int], workers: int, timeout: float) -> Pool:
    """Makes the kind of pool that suits the source, with an environment for each seed."""
    if source.reading.randomize:
        if workers or not (pure := make_pure(source)):
            raise TroupeError(f"randomize needs an environment in JAX. Let {source.name} draw its own in reset.")
        return PurePool(pure, len(seeds), source.render)
    if workers or source.name.startswith("envpool/") or is_atari_id(source.name):
        check_count(source.name, len(seeds))
    if source.name.startswith("envpool/"):
        return EnvPool(source, seeds)
    if workers and source.needs_count:
        raise TroupeError(f"{source.name} makes a batch of num_envs, which cannot have env_workers. Leave those out.")
    if workers:
        return WorkerPool(source, seeds, workers, timeout)
    if (vector := source.make_vector(seeds)) is not None:
        return VectorPool(vector, source)
    if LIMIT not in source.arguments:  # the factory of an environment in JAX need not take that argument
        with contextlib.suppress(NotOnHostError):
            return LocalPool(source, seeds)
    pure = make_pure(source)
    return PurePool(pure, len(seeds), source.render) if pure else LocalPool(source, seeds)


def is_simulated(pool: Pool) -> bool:
    return isinstance(pool, VectorPool) and pool.is_simulator

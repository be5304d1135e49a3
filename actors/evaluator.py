"""Plays whole episodes with the evaluation policy, on the host or in compiled code."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import dm_env
import jax
import jax.numpy as jnp
import numpy as np

from ..configs.run import RunConfig
from ..environments.episodes.info import EpisodeInfo, mean_info
from ..environments.episodes.tally import EpisodeLog, Finished, Tally
from ..environments.host.batched import BatchedEnvironment
from ..environments.opening import may_be_a_simulator, open_environment
from ..environments.pure.batch import PureBatch
from ..environments.pure.opening import open_pure
from ..environments.pure.pool import PurePool
from ..environments.specs.spec import EnvironmentSpec
from ..learners.debugging.eager import eagerly
from ..learners.layout import Layout, Vectors, unflatten_all
from ..replay.items import Trajectory
from ..runtime.fixed_loops import Flag
from ..runtime.user_instances import is_batch, user_instance, width_of
from ..runtime.xla.compiling import RUN_ONCE, compile_for_cpu
from .compiled_policy import CompiledPolicy
from .function_policy import FunctionPolicy
from .scanned import ScannedActor, StepCount, Streams

_MOST_ENVIRONMENTS = 20
_STEPS_PER_CALL = 250  # of compiled code. A signal is handled only between calls.


@dataclass(frozen=True)
class Evaluation:
    returns: tuple[float, ...]
    lengths: tuple[int, ...]
    episode_info: tuple[EpisodeInfo, ...] = field(default=(), repr=False, compare=False)
    cut_episodes: int = 0  # that had not ended when they reached `eval_max_steps`
    checkpoint: str | int | None = field(default=None, compare=False)  # "last", "best" or a step, from `evaluate`
    checkpoint_steps: int | None = field(default=None, compare=False)  # when its parameters were taken, if known

    @property
    def mean_return(self) -> float:
        return float(np.mean(self.returns))

    @property
    def std_return(self) -> float:
        return float(np.std(self.returns))

    @property
    def episodes(self) -> int:
        return len(self.returns)

    @property
    def info(self) -> dict[str, float]:
        """Means over the episodes: `success_rate`, and `info/KEY` and `info_last/KEY` for each key of the run."""
        return mean_info(self.episode_info)

    @property
    def success_rate(self) -> float | None:
        """None if the environment reported no `is_success`."""
        return self.info.get("success_rate")

    @classmethod
    def of(cls, episodes: Sequence[Finished]) -> "Evaluation":
        """Sums up the episodes that a batch of environments reports."""
        _, returns, lengths, info, are_cut = zip(*episodes, strict=True)
        return cls(returns, tuple(map(int, lengths)), info, int(sum(are_cut)))


class Evaluator:
    """Evaluates parameters on new environments of its own."""

    def __init__(
        self,
        run: RunConfig,
        spec: EnvironmentSpec,
        make_policy: Callable[[int], CompiledPolicy],
        layouts: Mapping[str, Layout],
        episodes: int,
        environments: int | None = None,
    ) -> None:
        self._run, self._spec, self._layouts, self._episodes = run, spec, layouts, episodes
        lent = user_instance(run.env)
        self._count = width_of(lent) if is_batch(lent) else min(episodes, environments or _MOST_ENVIRONMENTS)
        self._policy = make_policy(self._count)
        self._may_be_a_simulator = may_be_a_simulator(run)

    def __call__(
        self,
        vectors: Vectors,
        seed: Sequence[int],
        watch: Callable[..., Any] | None = None,
        render: bool = False,
        on_host: bool = False,
    ) -> Evaluation:
        """Calls `watch(environment, observation, action, result)` after each step, or `watch()` in compiled play."""
        params = unflatten_all(self._layouts, vectors)
        # Asking whether the environment is written in JAX makes one, and a simulator may not be made twice.
        on_host |= render
        if on_host or self._may_be_a_simulator or not self._compiled:
            environment = open_environment(self._run, self._count, seed, self._spec, render=render, limited=True)
            with contextlib.closing(environment):
                if on_host or not (isinstance(environment.pool, PurePool) and self._compiled):
                    self._policy.use(params)
                    watcher = functools.partial(watch, environment) if watch else None
                    return play_episodes(environment, self._policy, self._episodes, seed, watcher)
        self._may_be_a_simulator = False
        return self._compiled.play(params, self._episodes, seed, watch or (lambda: None))

    @functools.cached_property
    def _compiled(self) -> "_ScannedEpisodes | None":
        if not (pure := open_pure(self._run, self._spec, needs_info=False)):
            return None
        return _ScannedEpisodes(PureBatch(pure, self._count, restarts=False), self._policy, self._run.eval_max_steps)


def limit_notice(evaluation: Evaluation, limit: int) -> str | None:
    if cut := evaluation.cut_episodes:
        return f"{cut} of {evaluation.episodes} episodes reached the limit of {limit:,} steps (eval_max_steps)."
    return None


def play_episodes(
    environment: BatchedEnvironment,
    policy: CompiledPolicy | FunctionPolicy,
    episodes: int,
    seed: Sequence[int],
    watch: Callable[[Any, Any, dm_env.TimeStep], None] | None = None,
) -> Evaluation:
    """Gives each environment a fixed share of the episodes, since taking the first to finish would favour short ones.

    A simulator cannot reset a single environment whose episode was cut, so all play one episode and then restart.
    The result lists every environment's first episode, then every environment's second, and so on.
    """
    policy.seed(seed)
    counted: list[Finished] = []
    by_row: list[list[Finished]] = [[] for _ in range(environment.count)]
    while missing := episodes - len(counted):
        if counted:
            environment.restart()
        wanted = min(missing, environment.count) if environment.is_simulator else missing
        shares = np.bincount(np.arange(wanted) % environment.count, minlength=environment.count)
        policy.state = policy.initial_state
        while shares.any():
            action, _ = policy(observation := environment.observation)
            result = environment.step(action)
            policy.start_episodes(result.last())
            if watch:
                watch(observation, action, result)
            for episode in environment.take_finished():
                if shares[episode.row]:
                    shares[episode.row] -= 1
                    counted.append(episode)
                    by_row[episode.row].append(episode)
    return Evaluation.of([episode for turn in itertools.zip_longest(*by_row) for episode in turn if episode])


class _ScannedEpisodes:
    """Plays environments in JAX, one episode in each at a time. It carries each row's `(ended, is_cut, tally)`."""

    def __init__(self, batch: PureBatch, policy: CompiledPolicy, max_steps: int) -> None:
        self._batch, self._actor, self._max_steps = batch, ScannedActor(batch, policy), min(max_steps, 2**31 - 1)
        self._start = compile_for_cpu(jax.jit(self._actor.start).lower(Streams.of([0]), StepCount.of(0)), RUN_ONCE)
        self._go_on = (eagerly if policy.debug else jax.jit)(self._take_steps)

    def play(self, params: Any, episodes: int, seed: Sequence[int], between_calls: Callable[[], None]) -> Evaluation:
        batch = self._batch
        log = EpisodeLog(batch.env.info_keys, batch.spec.game)
        for played in range(0, episodes, batch.count):
            streams, unwanted = Streams.of([*seed, played]), np.arange(batch.count) >= episodes - played
            acting = self._start(streams, StepCount.of(0))
            ended, is_cut, tally = unwanted, unwanted, acting.environments.tally
            while not np.asarray(ended).all():
                acting, (ended, is_cut, tally) = self._go_on(params, streams, (acting, (ended, is_cut, tally)))
                batch.check(acting.environments.fault, acting.environments.steps)
                between_calls()
            is_cut, tally = jax.device_get((is_cut, tally))
            for row in np.flatnonzero(~unwanted).tolist():
                log.add(tally, row, bool(is_cut[row]))
        return Evaluation.of(log.take())

    def _take_steps(self, params: Any, streams: Streams, start: Any) -> Any:
        def keep(_: jax.Array, kept: Any, step: Trajectory, tally: Tally, due: Flag) -> Any:
            """A row stays as it is once its episode has ended."""
            is_cut = ~step.last & (tally.length >= self._max_steps)
            latest = (step.last | is_cut, is_cut, tally)
            return jax.tree.map(lambda old, new: jax.vmap(jnp.where)(kept[0], old, new), kept, latest)

        return self._actor.play(
            params, streams, start, most=_STEPS_PER_CALL, is_due=lambda _, kept: ~kept[0].all(), keep=keep
        )

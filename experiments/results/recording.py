"""Records the episodes of a run's policy, or of a function, as a dataset."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import dm_env
import gymnasium
import numpy as np

from ...actors.compiled_policy import CompiledPolicy
from ...actors.evaluator import Evaluation
from ...actors.exploration import random_action_on_host
from ...actors.function_policy import FunctionPolicy
from ...agents.building.plan import Plan
from ...configs.run import Which
from ...configs.settings import Setting, whole_number
from ...environments.episodes.tally import Finished
from ...environments.host.batched import BatchedEnvironment
from ...environments.opening import may_be_a_simulator, open_environment, probe_spec
from ...environments.specs.spaces import Nest, map_spaces
from ...environments.specs.spec import EnvironmentSpec
from ...environments.suites.atari import is_atari_id
from ...replay.datasets.episodes import Dataset, Episode
from ...replay.datasets.loading import is_npz, unused_destination
from ...replay.datasets.minari_format import write_minari
from ...replay.datasets.npz import write_npz
from ...runtime.errors import TroupeError
from ...runtime.files import PathLike
from ...runtime.interrupts import Interrupts
from ...runtime.references import is_scripted
from ...runtime.seeds import Stream
from ...runtime.users_code import showing_users_frames
from .loading import load
from .players import name_of_player, run_for_function

_MOST_ENVIRONMENTS = 20  # as in evaluation


class _Step(NamedTuple):
    """One step of all the environments."""

    observation: Nest
    action: Nest
    result: dm_env.TimeStep


@showing_users_frames
def record(
    folder: Any,
    dataset: PathLike,
    *,
    episodes: int = 50,
    seed: int = 0,
    checkpoint: Which = "last",
    env: str | None = None,
    env_args: Mapping[str, Any] | None = None,
    random_fraction: float = 0.0,
) -> Evaluation:
    """Write episodes to an `.npz` file, or to a Minari id or folder, and return their returns.

    In the place of a run, `folder` may be a function from one observation to an action, which then needs `env`.
    The last `random_fraction` of the episodes are played with uniformly random actions.
    """
    name, episodes, seed = str(dataset), whole_number(episodes, "episodes", 1), whole_number(seed, "seed", 0)
    bounds = {"at_least": 0, "at_most": 1}
    random_fraction = Setting("random_fraction", float, 0.0, bounds).convert(random_fraction, "random_fraction")
    destination = unused_destination(name)
    random, changes = np.random.default_rng([seed, Stream.POLICY]), {"env": env, "env_args": env_args}
    policy: CompiledPolicy | FunctionPolicy
    if is_scripted(folder):
        run, count = run_for_function(player := name_of_player(folder), changes), 1
        spec = probe_spec(run)
    else:
        plan, vectors = load(folder, checkpoint, changes)
        run, spec, player = plan.run.for_evaluation(), plan.spec, plan.run.agent
        count = 1 if env else min(episodes, _instances_known_to_fit(plan))
    if spec.game:
        raise TroupeError("a dataset holds the episodes of one agent, so a game cannot be recorded.")
    if is_scripted(folder):
        policy = FunctionPolicy(player, spec)
        policy.seed([seed, Stream.RECORDING])
    else:
        policy = plan.policy(np.zeros(count), [0], evaluating=True)
        policy.use(plan.unflatten(vectors))

    def by_policy(observation: Nest, first: np.ndarray) -> Nest:
        policy.start_episodes(first)
        return policy(observation)[0]

    at_random = round(random_fraction * episodes)
    with (
        Interrupts(),  # so that SIGTERM too closes the environment
        contextlib.closing(open_environment(run, count, (seed, Stream.RECORDING), spec, limited=True)) as environment,
    ):
        played = _play(environment, by_policy, episodes - at_random)
        if at_random and count > 1:
            environment.restart()
        played += _play(environment, lambda seen, _: random_action_on_host(spec, seen, count, random), at_random)
    recorded = Dataset(f"{player} on {run.env}, recorded by Troupe", spec, [each for _, each in played if each])
    if is_npz(name):
        write_npz(destination, recorded)
    else:
        is_altered = run.env_args or run.observation_keys or is_atari_id(str(run.env))
        write_minari(name, recorded, run.env if run.env in gymnasium.registry and not is_altered else None)
    return Evaluation.of([finished for finished, _ in played])


def _instances_known_to_fit(plan: Plan) -> int:
    """Returns no more environments than the run has had at once, since a robot or a licence may allow no more."""
    most = max(getattr(plan.config, "num_envs", 1) if not plan.run.dataset else 1, plan.run.eval_episodes)
    return 1 if may_be_a_simulator(plan.run) else min(most, _MOST_ENVIRONMENTS)


def _play(
    environment: BatchedEnvironment, act: Callable[[Nest, np.ndarray], Nest], episodes: int
) -> list[tuple[Finished, Episode | None]]:
    """Gives each environment a fixed share of the episodes, as evaluation does. `act` is told where one starts."""
    count, played = environment.count, []
    shares, first = np.bincount(np.arange(episodes) % count, minlength=count), np.ones(count, bool)
    under_way: dict[int, list[_Step]] = {row: [] for row in np.flatnonzero(shares).tolist()}
    while under_way:
        action = act(observation := environment.observation, first)
        result = environment.step(action)
        step, first, unknown = _Step(observation, action, result), result.last(), environment.unknown_rows
        for row, steps in under_way.items():
            if unknown is None or not unknown[row]:  # Otherwise there is no next observation to record.
                steps.append(step)
        for finished in environment.take_finished():
            if (row := finished.row) in under_way:
                played.append((finished, _episode(environment.spec, under_way.pop(row), row)))
                shares[row] -= 1
                under_way |= {row: []} if shares[row] else {}
    return played


def _episode(spec: EnvironmentSpec, steps: Sequence[_Step], row: int) -> Episode | None:
    """Takes one environment's episode out of the batch's steps, in the environment's own form."""
    if not steps:
        return None

    def own(batches: Sequence[np.ndarray]) -> np.ndarray:
        return np.array([batch[row] for batch in batches])

    observations = [steps[0].observation, *(step.result.observation for step in steps)]
    return Episode(
        map_spaces(lambda space, *each: space.to_raw_observation(own(each)), spec.observation, *observations),
        map_spaces(lambda space, *each: space.to_raw_action(own(each)), spec.action, *(step.action for step in steps)),
        own([step.result.reward for step in steps]).astype(np.float64),
        terminated=bool(steps[-1].result.discount[row] == 0),
    )

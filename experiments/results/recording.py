"""Records a trained policy's episodes as a dataset."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np

from ...actors.evaluator import Evaluation
from ...configs.run import Which
from ...configs.settings import Setting, whole_number
from ...environments.host.batched import BatchedEnvironment
from ...environments.opening import open_environment
from ...environments.specs.masks import allowed_actions
from ...environments.specs.spaces import Nest, Space, map_spaces
from ...environments.specs.spec import EnvironmentSpec
from ...environments.suites.atari import is_atari_id
from ...replay.datasets.episodes import Dataset, Episode
from ...replay.datasets.loading import is_npz, unused_destination
from ...replay.datasets.minari_format import write_minari
from ...replay.datasets.npz import write_npz
from ...runtime.errors import TroupeError
from ...runtime.files import PathLike
from ...runtime.interrupts import Interrupts
from ...runtime.seeds import Stream
from ...runtime.users_code import showing_users_frames
from .loading import load


@showing_users_frames
def record(
    folder: PathLike,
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

    The last `random_fraction` of the episodes are played with uniformly random actions.
    """
    name, episodes, seed = str(dataset), whole_number(episodes, "episodes", 1), whole_number(seed, "seed", 0)
    bounds = {"at_least": 0, "at_most": 1}
    random_fraction = Setting("random_fraction", float, 0.0, bounds).convert(random_fraction, "random_fraction")
    destination = unused_destination(name)
    plan, vectors = load(folder, checkpoint, {"env": env, "env_args": env_args})
    run, spec = plan.run.for_evaluation(), plan.spec
    if spec.game:
        raise TroupeError("a dataset holds the episodes of one agent, so a game cannot be recorded.")
    policy, random = plan.policy(np.zeros(1), [0], evaluating=True), np.random.default_rng([seed, Stream.POLICY])
    policy.use(plan.unflatten(vectors))
    played = []
    with (
        Interrupts(),  # so that SIGTERM too closes the environment
        contextlib.closing(open_environment(run, 1, (seed, Stream.RECORDING), spec, limited=True)) as environment,
    ):
        for _ in range(episodes - round(random_fraction * episodes)):
            policy.start_episodes(np.array([True]))
            played.append(_play(environment, lambda observation: policy(observation)[0]))
        while len(played) < episodes:
            played.append(_play(environment, lambda observation: _random_action(spec, observation, random)))
    recorded = Dataset(f"{run.agent} on {run.env}, recorded by Troupe", spec, [each for each in played if each])
    if is_npz(name):
        write_npz(destination, recorded)
    else:
        is_altered = run.env_args or run.observation_keys or is_atari_id(str(run.env))
        write_minari(name, recorded, run.env if run.env in gymnasium.registry and not is_altered else None)
    return Evaluation.of(environment.take_finished())


def _random_action(spec: EnvironmentSpec, observation: Nest, random: np.random.Generator) -> Nest:
    def draw(space: Space, blank: np.ndarray, allowed: np.ndarray | None) -> np.ndarray:
        if space.is_continuous:
            return random.uniform(-1, 1, blank.shape)
        if allowed is None:
            return random.integers(space.categories.reshape(blank.shape))
        return (random.random(allowed.shape) + allowed).argmax(axis=-1).reshape(blank.shape)

    return map_spaces(draw, spec.action, spec.blank_action(1), allowed_actions(spec, observation))


def _play(environment: BatchedEnvironment, act: Callable[[Nest], Nest]) -> Episode | None:
    """Plays one episode. A last step whose next observation is unknown is left out, which may leave none."""
    spec, observations, actions, rewards = environment.spec, [environment.observation], [], []
    while True:
        result = environment.step(action := act(environment.observation))
        if (unknown := environment.unknown_rows) is not None and unknown[0]:
            break
        actions.append(action)
        observations.append(result.observation)
        rewards.append(result.reward[0])
        if result.last()[0]:
            break
    if not actions:
        return None

    def raw_observations(space: Space, *rows: np.ndarray) -> np.ndarray:
        return (np.concatenate(rows) + (0 if space.is_continuous else space.low)).astype(space.dtype)

    return Episode(
        map_spaces(raw_observations, spec.observation, *observations),
        map_spaces(lambda space, *rows: space.to_raw_action(np.concatenate(rows)), spec.action, *actions),
        np.array(rewards, np.float64),
        terminated=bool(result.discount[0] == 0),
    )

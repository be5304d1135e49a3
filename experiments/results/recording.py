"""Record a trained policy's episodes as a dataset."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from ...actors.evaluator import Evaluation
from ...configs.settings import Setting, whole_number
from ...environments.batched import BatchedEnvironment
from ...environments.opening import open_environment
from ...environments.spaces import EnvironmentSpec, Nest, Space, map_spaces
from ...replay.datasets.episodes import Dataset, Episode
from ...replay.datasets.loading import is_npz
from ...replay.datasets.minari_format import minari_folder, write_minari
from ...replay.datasets.npz import write_npz
from ...runtime.errors import TroupeError
from ...runtime.files import PathLike
from ...runtime.seeds import Stream
from .loading import Loaded, Which, load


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
    if (destination := Path(name) if is_npz(name) else minari_folder(name)).exists():
        raise TroupeError(f"{destination} already exists, and is never overwritten. Choose another --dataset.")
    loaded = load(folder, checkpoint, {"env": env, "env_args": env_args})
    run, spec = loaded.blueprint.run, loaded.blueprint.spec
    by_policy = episodes - round(random_fraction * episodes)
    with contextlib.closing(open_environment(run, 1, (seed, Stream.RECORDING), limited=True)) as environment:
        policies = (_policy_actions(loaded), _random_actions(spec, seed))
        played = [_play(environment, policies[index >= by_policy]) for index in range(episodes)]
    recorded = Dataset(f"{run.agent} on {run.env}, recorded by Troupe", spec, played)
    if is_npz(name):
        write_npz(destination, recorded)
    else:
        is_plain = run.env in gymnasium.registry and not run.env_args and not str(run.env).startswith("ALE/")
        write_minari(name, recorded, run.env if is_plain else None)
    return Evaluation(tuple(float(each.rewards.sum()) for each in played), tuple(len(each.rewards) for each in played))


def _policy_actions(loaded: Loaded) -> Any:
    policy = loaded.blueprint.policy(np.zeros(1), [0], evaluating=True)
    policy.use(loaded.blueprint.unflatten(loaded.vectors))

    def act(observation: Nest, is_first: bool) -> Nest:
        policy.start_episodes(np.array([is_first]))
        return policy(observation)[0]

    return act


def _random_actions(spec: EnvironmentSpec, seed: int) -> Any:
    random = np.random.default_rng([seed, Stream.POLICY])

    def draw(space: Space, blank: np.ndarray) -> np.ndarray:
        if space.is_continuous:
            return random.uniform(-1, 1, blank.shape)
        return random.integers(space.categories.reshape(blank.shape))

    def act(observation: Nest, is_first: bool) -> Nest:
        if spec.has_mask:
            return (random.random(spec.num_actions) + observation["action_mask"]).argmax(axis=-1)
        return map_spaces(draw, spec.action, spec.blank_action(1))

    return act


def _play(environment: BatchedEnvironment, act: Any) -> Episode:
    spec, observations, rewards = environment.spec, [environment.observation], []
    actions: list[Nest] = []
    while True:
        actions.append(act(observations[-1], not actions))
        result = environment.step(actions[-1])
        observations.append(result.observation)
        rewards.append(result.reward[0])
        if result.last()[0]:
            break

    def raw_observations(space: Space, *rows: np.ndarray) -> np.ndarray:
        return (np.concatenate(rows) + (0 if space.is_continuous else space.low)).astype(space.dtype)

    return Episode(
        map_spaces(raw_observations, spec.observation, *observations),
        map_spaces(lambda space, *rows: space.to_raw_action(np.concatenate(rows)), spec.action, *actions),
        np.array(rewards, np.float64),
        terminated=bool(result.discount[0] == 0),
    )

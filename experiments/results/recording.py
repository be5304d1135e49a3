"""Record a trained policy's episodes as a dataset."""

import contextlib
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

from ...actors.evaluator import Evaluation
from ...actors.stepped import play_steps
from ...configs.run import Which
from ...configs.settings import Setting, whole_number
from ...environments.host.batched import BatchedEnvironment
from ...environments.host.vector_pool import unknown_next_observations
from ...environments.opening import open_environment
from ...environments.specs.masks import allowed_choices, mask_places
from ...environments.specs.spaces import MASK, Nest, Space, map_spaces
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
from .loading import Loaded, load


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
    loaded = load(folder, checkpoint, {"env": env, "env_args": env_args})
    run, spec = loaded.plan.run.for_evaluation(), loaded.plan.spec
    if spec.game:
        raise TroupeError("a dataset holds the episodes of one agent, so a game cannot be recorded.")
    by_policy = episodes - round(random_fraction * episodes)
    with (
        Interrupts(),  # so that SIGTERM too closes the environment
        contextlib.closing(open_environment(run, 1, (seed, Stream.RECORDING), spec, limited=True)) as environment,
    ):
        policies = (_policy_actions(loaded), _random_actions(spec, seed))
        played = [_play(environment, policies[index >= by_policy]) for index in range(episodes)]
    recorded = Dataset(f"{run.agent} on {run.env}, recorded by Troupe", spec, [each for each in played if each])
    if is_npz(name):
        write_npz(destination, recorded)
    else:
        is_plain = run.env in gymnasium.registry and not (
            run.env_args or run.observation_keys or is_atari_id(str(run.env))
        )
        write_minari(name, recorded, run.env if is_plain else None)
    return Evaluation.of(environment.take_finished())


def _policy_actions(loaded: Loaded) -> Any:
    policy = loaded.plan.policy(np.zeros(1), [0], evaluating=True)
    policy.use(loaded.plan.unflatten(loaded.vectors))

    def act(observation: Nest, is_first: bool) -> Nest:
        policy.start_episodes(np.array([is_first]))
        return policy(observation)[0]

    return act


def _random_actions(spec: EnvironmentSpec, seed: int) -> Any:
    random = np.random.default_rng([seed, Stream.POLICY])

    no_mask = map_spaces(lambda _: None, spec.action)
    all_places = mask_places(spec.action, spec.observation[MASK]) if spec.has_mask else no_mask

    def act(observation: Nest, is_first: bool) -> Nest:
        def draw(space: Space, blank: np.ndarray, places: np.ndarray | None) -> np.ndarray:
            if space.is_continuous:
                return random.uniform(-1, 1, blank.shape)
            if places is None:
                return random.integers(space.categories.reshape(blank.shape))
            allowed = allowed_choices(places, spec.observation[MASK], observation[MASK])
            return (random.random(places.shape) + allowed).argmax(axis=-1).reshape(blank.shape)

        return map_spaces(draw, spec.action, spec.blank_action(1), all_places)

    return act


def _play(environment: BatchedEnvironment, act: Any) -> Episode | None:
    """Plays one episode. A last step whose next observation is unknown is left out, which may leave none."""
    spec, observations, rewards = environment.spec, [environment.observation], []
    actions: list[Nest] = []
    for _, action, result in play_steps(environment, lambda observation: act(observation, not actions)):
        if (unknown := unknown_next_observations(environment.pool)) is not None and unknown[0]:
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

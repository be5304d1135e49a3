"""Guards against demonstrations whose rewards are not the environment's, by playing their actions for a moment.

No exact check can do this, since an environment cannot be put into a recorded state and its rewards may be random.
An expert earns more than others do, so only like steps are compared: the first few of an episode, and those that
repeat a demonstration exactly.
"""

import contextlib
import dataclasses
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from ...configs.run import RunConfig
from ...environments.opening import open_environment
from ...environments.specs.spaces import Nest, Space, flatten, map_spaces
from ...runtime.errors import TroupeError
from ...runtime.user_instances import id_in_name, user_instance, width_of
from ..items import concatenate, select
from .episodes import Dataset, are_allowed

_EPISODES, _FIRST_STEPS, _MOST_STEPS = 20, 10, 2000
_FEWEST_DEMONSTRATIONS, _MOST_DEMONSTRATIONS = 5, 100  # The starts of fewer may all be unusual.
_FEWEST_REPEATS = 8  # A reward that has not varied in this many is taken to be certain.
_OTHER_SCALE = 10
_ZERO = 1e-6
_CURE = (
    "The agent would learn from two kinds of reward at once. Give the dataset the rewards of the environment as this "
    "run makes it, or make the environment with the same arguments and wrappers as the dataset's."
)


class _Step(NamedTuple):
    episode: int
    time: int
    recorded: float
    paid: float
    is_repeat: bool  # whether all observations so far were the demonstration's


def check_rewards(data: Dataset, run: RunConfig) -> None:
    steps, env = _play(data, run, _FIRST_STEPS), id_in_name(str(run.env))
    if any(step.is_repeat and step.time == _FIRST_STEPS - 1 for step in steps):
        steps += [step for step in _play(data, run, _MOST_STEPS) if step.is_repeat and step.time >= _FIRST_STEPS]
    steps = [step for step in steps if step.is_repeat or len(data.episodes) >= _FEWEST_DEMONSTRATIONS]
    recorded = np.concatenate([episode.rewards for episode in data.episodes]).astype(float)

    # The scales differ if the ratio is large, steady from step to step, and found between the largest rewards too.
    if ratios := [abs(step.recorded / step.paid) for step in steps if min(abs(step.recorded), abs(step.paid)) > _ZERO]:
        low, middle, high = np.percentile(ratios, [25, 50, 75])
        of_largest = np.abs(recorded).max() / max(abs(step.paid) for step in steps)
        is_far = min(low, of_largest) > _OTHER_SCALE or max(high, of_largest) < 1 / _OTHER_SCALE
        if is_far and high < _OTHER_SCALE * low:
            raise TroupeError(f"the rewards in {data.name} are about {middle:.3g} times those of {env}. {_CURE}")

    # Repeated steps contradict the dataset if most certain rewards differ, and one of them occurs nowhere in it.
    repeats = defaultdict(list)
    for step in steps:
        if step.is_repeat:
            repeats[step.episode, step.time].append(step)
    certain = [same[0] for same in repeats.values() if len(same) >= _FEWEST_REPEATS and len(set(same)) == 1]
    certain = [step for step in certain if abs(step.paid) > _ZERO]
    wrong = [step for step in certain if not _is_close(step.recorded, step.paid)]
    for step in wrong if 2 * len(wrong) > len(certain) else ():
        if not _is_close(recorded, step.paid).any():
            raise TroupeError(
                f"dataset {data.name}, episode {step.episode}: step {step.time} has the reward {step.recorded:g}, "
                f"but {env} pays {step.paid:g} for the same steps. {_CURE}"
            )


def _play(data: Dataset, run: RunConfig, longest: int) -> list[_Step]:
    """Plays episodes of up to `longest` steps, each with the actions of the demonstration whose start is nearest."""
    spec, episodes, width = data.spec, data.episodes[:_MOST_DEMONSTRATIONS], width_of(user_instance(run.env))

    def as_vector(observations: Nest, row: int) -> np.ndarray:
        return np.concatenate([part[row].ravel() for part in flatten(spec.observation, observations)], dtype="f")

    def recorded(episode: int, time: int) -> np.ndarray:
        return as_vector(map_spaces(Space.observe, spec.observation, select(episodes[episode].observations, [time])), 0)

    starts = np.stack([recorded(episode, 0) for episode in range(len(episodes))])
    scale = np.where(np.ptp(starts, axis=0) > 0, starts.std(axis=0) + _ZERO, np.inf)
    lengths = np.array([len(episode.rewards) for episode in episodes])
    followed, times, is_repeat = np.zeros(width, int), np.zeros(width, int), np.zeros(width, bool)
    steps, ended, limited = list[_Step](), 0, dataclasses.replace(run, eval_max_steps=longest)
    with contextlib.closing(open_environment(limited, width, [0], spec, limited=True)) as environment:
        for _ in range(0, _MOST_STEPS, width):
            for row in np.flatnonzero(times == 0).tolist():
                start = as_vector(environment.observation, row)
                followed[row] = np.square((starts - start) / scale).sum(axis=1).argmin()
                is_repeat[row] = _is_close(starts[followed[row]], start).all()
            places = zip(followed, np.minimum(times, lengths[followed] - 1), strict=True)
            actions = concatenate([select(episodes[episode].actions, [time]) for episode, time in places])
            actions = map_spaces(Space.from_raw_action, spec.action, actions)
            if ended >= _EPISODES or not np.all(are_allowed(spec, environment.observation, actions)):
                break
            result = environment.step(actions)
            for row in np.flatnonzero(times < lengths[followed]).tolist():
                episode, time = int(followed[row]), int(times[row])
                is_repeat[row] &= _is_close(recorded(episode, time + 1), as_vector(result.observation, row)).all()
                rewards = float(episodes[episode].rewards[time]), float(result.reward[row])
                steps.append(_Step(episode, time, *rewards, is_repeat[row]))
            times, ended = np.where(result.last(), 0, times + 1), ended + result.last().sum()
    return steps


def _is_close(one: np.ndarray | float, other: np.ndarray | float) -> np.ndarray:
    return np.isclose(one, other, rtol=1e-3, atol=_ZERO)

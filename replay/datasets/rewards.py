"""Check that demonstrations hold the environment's rewards, by imitating them in it for a moment.

An expert earns more than others do, so only like steps are compared: a step that repeats a demonstration from its
start, or one of the first few of an episode, which takes the action of the demonstration that is nearest.
"""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...configs.run import RunConfig
from ...environments.opening import open_environment
from ...environments.specs.spaces import MASK, Nest, Space, flatten, map_spaces
from ...runtime.errors import TroupeError
from ...runtime.lending import lender_id, lent_instance, width_of
from ..items import concatenate, select
from .episodes import Dataset

_EPISODES, _FIRST_STEPS, _MOST_STEPS = 20, 10, 2000
_MOST_CANDIDATES = 100
_FEWEST_CANDIDATES = 5  # the starts of fewer may all be unusual
_FEWEST_REPEATS = 8  # after which a reward that never varied is taken to be certain
_OTHER_SCALE = 10
_ZERO = 1e-6
_CURE = (
    "The agent would learn from two kinds of reward at once. Give the dataset the rewards of the environment as this "
    "run makes it, or make the environment with the same arguments and wrappers as the dataset's."
)


class _Pair(NamedTuple):
    episode: int
    step: int
    shown: float
    paid: float
    is_exact: bool  # all observations and actions so far were the demonstration's


def check_rewards(demonstrations: Dataset, run: RunConfig) -> None:
    pairs = _imitate(demonstrations, run, _FIRST_STEPS)
    if any(pair.is_exact and pair.step == _FIRST_STEPS - 1 for pair in pairs):
        pairs += [pair for pair in _imitate(demonstrations, run, _MOST_STEPS) if pair.step >= _FIRST_STEPS]
    has_enough = len(demonstrations.episodes) >= _FEWEST_CANDIDATES
    alike = [pair for pair in pairs if pair.is_exact or (has_enough and pair.step < _FIRST_STEPS)]
    shown = np.concatenate([episode.rewards for episode in demonstrations.episodes]).astype(float)
    env = lender_id(str(run.env))
    if factor := _other_scale(alike, shown):
        raise TroupeError(f"the rewards in {demonstrations.name} are about {factor:.3g} times those of {env}. {_CURE}")
    if pair := _contradiction(alike, shown):
        raise TroupeError(
            f"dataset {demonstrations.name}, episode {pair.episode}: step {pair.step} has the reward {pair.shown:g}, "
            f"but {env} pays {pair.paid:g} for the same steps. {_CURE}"
        )


def _other_scale(pairs: Sequence[_Pair], shown: np.ndarray) -> float | None:
    """The factor between the rewards, if it is large, steady from step to step, and there between the largest too."""
    ratios = [abs(pair.shown / pair.paid) for pair in pairs if min(abs(pair.shown), abs(pair.paid)) > _ZERO]
    if not ratios:
        return None
    low, middle, high = np.percentile(ratios, [25, 50, 75])
    of_largest = np.abs(shown).max() / max(abs(pair.paid) for pair in pairs)
    is_far = min(low, of_largest) > _OTHER_SCALE or max(high, of_largest) < 1 / _OTHER_SCALE
    return float(middle) if is_far and high < _OTHER_SCALE * low else None


def _contradiction(pairs: Sequence[_Pair], shown: np.ndarray) -> _Pair | None:
    """A step that always pays what no demonstration ever got, if most steps with a certain reward disagree."""
    visits = defaultdict(list)
    for pair in pairs:
        if pair.is_exact:
            visits[pair.episode, pair.step].append(pair)
    repeated = [same for same in visits.values() if len(same) >= _FEWEST_REPEATS]
    certain = [same[0] for same in repeated if abs(same[0].paid) > _ZERO and len({each.paid for each in same}) == 1]
    wrong = [pair for pair in certain if not _is_close(pair.shown, pair.paid)]
    unseen = (pair for pair in wrong if not _is_close(shown, pair.paid).any())
    return next(unseen, None) if 2 * len(wrong) > len(certain) else None


def _imitate(demonstrations: Dataset, run: RunConfig, longest: int) -> list[_Pair]:
    """It stops early where no demonstration has the environment's mask, and so an action that is sure to be allowed."""
    spec, count, pairs = demonstrations.spec, width_of(lent_instance(run.env)), list[_Pair]()
    limited = dataclasses.replace(run, eval_max_steps=longest)
    with contextlib.closing(open_environment(limited, count, [0], spec, limited=True)) as environment:
        imitators, ended = [_Imitator(demonstrations) for _ in range(count)], 0
        while ended < _EPISODES and len(pairs) < _MOST_STEPS:
            actions = [each.act(select(environment.observation, row)) for row, each in enumerate(imitators)]
            if any(action is None for action in actions):
                break
            result = environment.step(concatenate(actions))
            for row, imitator in enumerate(imitators):
                pairs.append(imitator.observe(select(result.observation, row), float(result.reward[row])))
                if result.last()[row]:
                    imitators[row], ended = _Imitator(demonstrations), ended + 1
    return [pair for pair in pairs if pair.step < len(demonstrations.episodes[pair.episode].rewards)]


class _Imitator:
    """For one episode, it takes the action of the demonstration that was nearest at the same step."""

    def __init__(self, demonstrations: Dataset) -> None:
        self._spec, self._episodes = demonstrations.spec, demonstrations.episodes[:_MOST_CANDIDATES]
        self._step, self._followed, self._is_exact = 0, 0, True

    def act(self, observation: Nest) -> Nest | None:
        if not self._step or not self._is_exact:
            if (nearest := self._nearest(observation)) is None:
                return None
            self._followed = nearest
        self._is_exact = self._is_exact and self._is_shown(observation)
        actions = select(self._episodes[self._followed].actions, [self._place(self._followed)])
        return map_spaces(Space.from_raw_action, self._spec.action, actions)

    def observe(self, observation: Nest, reward: float) -> _Pair:
        rewards, step = self._episodes[self._followed].rewards, self._step
        shown = float(rewards[self._place(self._followed)])
        self._step += 1
        is_exact = self._is_exact and self._is_shown(observation)
        self._is_exact = is_exact and self._step < len(rewards)
        return _Pair(self._followed, step, shown, reward, is_exact)

    def _place(self, episode: int) -> int:
        return min(self._step, len(self._episodes[episode].rewards) - 1)

    def _seen(self, episode: int, step: int) -> Nest:
        return map_spaces(Space.observe, self._spec.observation, select(self._episodes[episode].observations, step))

    def _is_shown(self, observation: Nest) -> bool:
        spaces, seen = self._spec.observation, self._seen(self._followed, self._step)
        return bool(_is_close(_as_vector(spaces, seen), _as_vector(spaces, observation)).all())

    def _nearest(self, observation: Nest) -> int | None:
        spaces = self._spec.observation
        seen = {episode: self._seen(episode, self._place(episode)) for episode in range(len(self._episodes))}
        if self._spec.has_mask:
            mask = _as_vector(spaces[MASK], observation[MASK])
            seen = {key: each for key, each in seen.items() if (_as_vector(spaces[MASK], each[MASK]) == mask).all()}
        if not seen:
            return None
        vectors = np.stack([_as_vector(spaces, each) for each in seen.values()])
        offsets = (vectors - _as_vector(spaces, observation)) / (vectors.std(axis=0) + _ZERO)
        return list(seen)[np.square(offsets[:, np.ptp(vectors, axis=0) > 0]).sum(axis=1).argmin()]


def _as_vector(spaces: Nest, values: Nest) -> np.ndarray:
    return np.concatenate([np.ravel(part) for part in flatten(spaces, values)], dtype=np.float32)


def _is_close(one: np.ndarray | float, other: np.ndarray | float) -> np.ndarray:
    return np.isclose(one, other, rtol=1e-3, atol=_ZERO)

"""Measures how far a policy strays from a dataset, by the actions that were logged in similar situations."""

from collections.abc import Callable

import jax
import numpy as np

from ...environments.specs.spaces import Nest, Space, flatten
from ...environments.specs.spec import EnvironmentSpec
from ...replay.items import Transition, select

_CHECKED_STEPS, _SEARCHED_STEPS, _NEIGHBOURS, _MOST_ENTRIES = 1000, 20_000, 40, 64
_NEAR, _FAR = 0.1, 0.5  # in half ranges: an action so near a logged one always counts as tried, and so far never


class Support:
    """Holds some of a dataset's observations, each with the actions of the steps whose observations are nearest."""

    def __init__(self, steps: Transition, spec: EnvironmentSpec) -> None:
        from scipy.spatial import KDTree  # importing it at the top would slow the start of every run

        rows = np.random.default_rng(0).permutation(steps.size)[:_SEARCHED_STEPS]
        places = _coordinates(spec.observation, steps.observation, rows)
        count = min(_NEIGHBOURS, max(len(rows) // 10, 1))
        _, nearest = KDTree(places).query(places[:_CHECKED_STEPS], list(range(1, count + 2)))
        checked, neighbours = rows[:_CHECKED_STEPS], rows[np.minimum(nearest, len(rows) - 1)]
        self._spaces, self._observations = spec.action, select(steps.observation, checked)
        self._tried = select(steps.action, np.column_stack([checked, neighbours]))
        # The logged actions themselves show how large a gap is usual, where the data is thin.
        is_other = np.column_stack([checked, neighbours]) != checked[:, None]
        gaps = np.where(is_other, self._gaps(select(steps.action, checked)), _FAR).min(axis=1)
        self._usual_gap = np.clip(np.quantile(gaps, 0.95), _NEAR, _FAR)

    def untried_share(self, act: Callable[[Nest], Nest]) -> float:
        """Returns the share of observations at which the policy's action is unlike all that were logged nearby."""
        return float(np.mean(self._gaps(act(self._observations)).min(axis=1) > self._usual_gap))

    def _gaps(self, actions: Nest) -> np.ndarray:
        """Returns the distance [observations, neighbours] to each logged action. Another choice has distance 1."""

        def gap(space: Space, own: np.ndarray, tried: np.ndarray) -> np.ndarray:
            difference = (tried - own[:, None]).reshape(*tried.shape[:2], -1)
            if not space.is_continuous:
                return difference.any(axis=-1)
            return np.sqrt(np.square(difference / (1 if space.is_bounded else tried.std() or 1)).mean(axis=-1))

        parts = (flatten(self._spaces, each) for each in (self._spaces, actions, self._tried))
        return np.max(list(map(gap, *parts)), axis=0)


def _coordinates(spaces: Nest, observations: Nest, rows: np.ndarray) -> np.ndarray:
    """Returns standardised entries. Of a large observation, such as a picture, it takes some that are evenly spaced."""
    parts = [leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(observations)]
    parts = [part[:, :: -(-part.shape[1] // _MOST_ENTRIES)][rows].astype(float) for part in parts]
    spreads = [
        np.where((std := part.std(axis=0)) > 0, std, 1) if space.is_continuous else 0.1  # Other categories lie far off.
        for space, part in zip(flatten(spaces, spaces), parts, strict=True)
    ]
    return np.hstack([part / spread for part, spread in zip(parts, spreads, strict=True)])

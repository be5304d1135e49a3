"""Notices when what is given as an episode's last observation is really the next episode's first."""

import numpy as np

from ..specs.spaces import Nest, flatten
from ..specs.spec import EnvironmentSpec

# An episode may end where the next one begins by chance, but not this often in a row, nor in this many places.
_MOST_DOUBTS, _MOST_PLACES = 16, 4


class EndingCheck:
    """Counts suspicious endings, until one that differs from the next beginning shows that endings are true."""

    def __init__(self, spec: EnvironmentSpec) -> None:
        self._spec = spec
        self.is_settled, self.doubts = False, 0
        self._places: set[bytes] = set()

    def moved(self, before: Nest, after: Nest) -> np.ndarray:
        """Returns the rows in which the environment's own observation differs."""
        return (self._rows(before) != self._rows(after)).any(axis=1)

    def is_false(self, ended: np.ndarray, moved: np.ndarray, last: Nest, first: Nest) -> bool:
        """Whether the endings so far cannot be chance. `moved` marks rows whose last step changed the observation."""
        if self.is_settled or not ended.any():
            return False
        if self.moved(last, first)[ended].any():
            self.is_settled, self.doubts = True, 0
            return False
        if self.doubts or moved[ended].any():  # an observation that never changes is no sign
            self.doubts += int(ended.sum())
            self._places |= {row.tobytes() for row in self._rows(last)[ended & moved]}
        return self.doubts >= _MOST_DOUBTS or len(self._places) >= _MOST_PLACES

    def _rows(self, observation: Nest) -> np.ndarray:
        parts = flatten(self._spec.declared().observation, self._spec.without_mask(observation))
        return np.concatenate([part.reshape(len(part), -1) for part in parts], axis=1)

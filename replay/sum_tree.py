"""A sum tree on the host, which samples in proportion to weights that keep changing."""

import numpy as np


class SumTree:
    """A binary heap whose every node is the sum of its children. Each operation takes a whole batch."""

    def __init__(self, capacity: int) -> None:
        self._depth = (capacity - 1).bit_length()
        self._first_leaf = 2**self._depth
        self._nodes = np.zeros(2 * self._first_leaf)

    @property
    def total(self) -> float:
        return float(self._nodes[1])

    def get(self, slots: np.ndarray) -> np.ndarray:
        return self._nodes[self._first_leaf + slots]

    def set(self, slots: np.ndarray, weights: np.ndarray | float) -> None:
        nodes = self._first_leaf + slots
        self._nodes[nodes] = weights
        for _ in range(self._depth):
            nodes = nodes >> 1
            self._nodes[nodes] = self._nodes[2 * nodes] + self._nodes[2 * nodes + 1]

    def find(self, fractions: np.ndarray) -> np.ndarray:
        """Returns the slots at these fractions of the total weight."""
        remaining, nodes = fractions * self.total, np.ones(len(fractions), np.int64)
        for _ in range(self._depth):
            left = self._nodes[2 * nodes]
            # Rounding must not lead into an empty branch.
            right = (remaining >= left) & (self._nodes[2 * nodes + 1] > 0)
            remaining -= left * right
            nodes = 2 * nodes + right
        return nodes - self._first_leaf

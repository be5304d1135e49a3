"""How much may be learned from what has been inserted. Every table and loop, and Reverb's limiter, follow this."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Pace:
    """Each insert beyond the first `min_size` allows `samples_per_insert` samples."""

    min_size: int
    samples_per_insert: float
    consumes: bool = False  # a sampled item leaves the table

    def inserts_needed(self, samples: int) -> int:
        return self.min_size + math.ceil(samples / self.samples_per_insert - 1e-9)

    def samples_settled(self, size: int) -> int:
        """The samples to count as taken from `size` items of unknown history: none is owed, and none taken ahead."""
        if self.consumes or math.isinf(self.samples_per_insert):
            return 0
        return int(max(size - self.min_size, 0) * self.samples_per_insert)

    def slack(self, items_per_call: int) -> float:
        """The samples by which either side may run ahead. With less, both could wait for each other."""
        return 2 * items_per_call if self.consumes else 2 * (items_per_call + self.samples_per_insert)

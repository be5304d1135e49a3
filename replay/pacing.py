"""The pace says how many samples the inserts allow. Every table and loop follows it, as does Reverb's limiter."""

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
        """Returns the samples to count for `size` items of unknown history, so that neither side is ahead."""
        if self.consumes or math.isinf(self.samples_per_insert):
            return 0
        return int(max(size - self.min_size, 0) * self.samples_per_insert)

    def slack(self, items_per_call: int) -> float:
        """Returns the samples by which either side may run ahead. With less, both could wait for each other."""
        return 2 * items_per_call if self.consumes else 2 * (items_per_call + self.samples_per_insert)

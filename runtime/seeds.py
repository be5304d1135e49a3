"""Names the independent streams of random numbers that one seed gives."""

import enum

KEY_KIND = "threefry2x32"  # whatever the caller's default, since checkpoints hold keys as raw data


class Stream(enum.IntEnum):
    """A use of random numbers. With the run's seed, each gives numbers that are unrelated to the others'."""

    ENVIRONMENT, POLICY, LEARNER, REPLAY, EVALUATION, SPLIT, RECORDING, HINDSIGHT = range(1, 9)

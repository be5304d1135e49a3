"""The streams of random numbers that one seed gives."""

import enum

KEY_KIND = "threefry2x32"  # whatever the caller's default, since checkpoints hold keys as raw data


class Stream(enum.IntEnum):
    """What a seed is for. Joined to the run's seed, each gives numbers unrelated to the others'."""

    ENVIRONMENT, POLICY, LEARNER, REPLAY, EVALUATION, SPLIT, RECORDING, HINDSIGHT = range(1, 9)

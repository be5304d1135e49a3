"""Has moved."""

from .store import Sampler  # noqa: F401

"""Has moved."""

from .xla.process import collecting_rarely  # noqa: F401

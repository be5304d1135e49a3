"""Has moved."""

from .clocks import Stopwatch, Work  # noqa: F401

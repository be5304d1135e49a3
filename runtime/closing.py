"""Has moved."""

from .interrupts import is_closing, release, releasing  # noqa: F401

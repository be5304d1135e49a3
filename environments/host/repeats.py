"""Has moved."""

from ..specs.reading import REPEAT, check_repeatable  # noqa: F401

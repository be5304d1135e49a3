"""Has moved."""

from .errors import import_extra  # noqa: F401

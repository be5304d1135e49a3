"""Has moved."""

from .files import cache_folder  # noqa: F401

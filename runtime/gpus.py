"""Has moved."""

from .xla.joining import own_gpus, view_of_gpus  # noqa: F401

"""Has moved."""

from ..opening import spec_of_instance  # noqa: F401

"""Has moved."""

from .processes import environment_variables  # noqa: F401

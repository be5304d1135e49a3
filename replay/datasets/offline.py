"""Has moved."""

from .episodes import OfflineData  # noqa: F401

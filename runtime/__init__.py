"""What every other package stands on: errors, extras, users' modules and child processes."""

from .errors import TroupeError

__all__ = ["TroupeError"]

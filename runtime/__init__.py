"""Holds what every other package needs: errors, files, references to users' code, signals and child processes."""

from .errors import TroupeError

__all__ = ["TroupeError"]

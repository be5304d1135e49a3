"""Modules of Flax and Equinox, as Haiku functions."""

"""Environments with goals, which hindsight asks about other goals."""

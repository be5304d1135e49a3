"""Asks environments with goals about other goals, for hindsight."""

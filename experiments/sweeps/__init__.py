"""Trains many runs, over seeds and settings: searches, and population-based training."""

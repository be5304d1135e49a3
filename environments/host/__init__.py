"""Environments that Python steps: one at a time, in batches, or in worker processes."""

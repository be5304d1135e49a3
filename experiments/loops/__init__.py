"""Ways to alternate acting and learning: in one process, compiled, on a dataset, or with remote actors."""

"""Ways to alternate acting and learning: in one process, on a dataset, or with remote actors."""

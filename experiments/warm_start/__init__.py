"""`init_from`: start a run from all that fits of another."""

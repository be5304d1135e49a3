"""`check` and `diagnose` say why a task may not be learned. What they find is advice, and never changes a run."""

"""With `init_from`, a new run starts from those parameters of another run that fit its networks."""

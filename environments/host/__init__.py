"""Steps environments from Python, one call at a time."""

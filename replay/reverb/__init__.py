"""The real Reverb server, run in an environment of its own, and a thin client for it."""

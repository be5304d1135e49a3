"""Replay for the compiled loop: pure functions on arrays that stay on the device."""

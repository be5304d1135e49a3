"""Describes what an environment observes and accepts, and checks what it gives."""

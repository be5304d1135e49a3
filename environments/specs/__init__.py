"""What an environment observes and accepts, and the checks of what it gives."""

"""Many runs, over seeds and settings."""

"""From a config to a finished run: settle it, assemble its parts, and drive its loop."""

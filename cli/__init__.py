"""The command line, a thin layer over `troupe.experiments`."""

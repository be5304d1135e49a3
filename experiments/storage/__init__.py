"""Reads and writes what a run keeps on disk: its folder, checkpoints and logs."""

"""Writes a report on runs, sweeps or populations, as one HTML file."""

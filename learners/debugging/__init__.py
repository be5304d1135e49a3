"""Finds mistakes in losses, `prepare` steps and policies, and names the lines that make them."""

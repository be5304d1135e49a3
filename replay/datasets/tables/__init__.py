"""Turns a table of logs, with one row for each step, into a dataset. It needs the `tables` extra."""

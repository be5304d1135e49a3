"""Add-ons: functions that take an agent and return one with a further feature."""

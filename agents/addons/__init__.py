"""Add-ons: functions that take an agent and return one with a further feature.

`--add NAME` applies the function NAME in the file of that name. The other files' add-ons have flags of their own.
"""

"""Trains any agent in a game. Each team gets an agent of its own, whose batches have a row for each member."""

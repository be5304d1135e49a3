"""Reads what an environment says of its episodes: their info, their sums and their endings."""

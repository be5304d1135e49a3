"""Works from logged steps alone: it imports a table of them, and estimates a policy's return."""

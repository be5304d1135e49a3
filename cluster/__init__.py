"""Runs the actor and the learner as roles in several processes, which meet at the Reverb server."""

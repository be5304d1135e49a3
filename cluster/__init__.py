"""The same actor and learner as roles in several processes, which meet only at the Reverb server."""

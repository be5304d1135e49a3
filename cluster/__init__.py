"""The same actor and learner as roles in several processes, which meet at the Reverb server."""

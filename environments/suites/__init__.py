"""From the text of `--env` to an environment of gymnasium or another suite."""

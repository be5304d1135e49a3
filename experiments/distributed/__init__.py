"""The other processes of a run: its servers, and its learners if it has several."""

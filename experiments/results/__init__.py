"""What can be done with a run afterwards: evaluate, export, record and plot."""

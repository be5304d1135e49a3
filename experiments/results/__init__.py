"""What can be done with a run afterwards: load, evaluate, export, record, plot and compare."""

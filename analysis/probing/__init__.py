"""Linear probes: folds, designs, solvers and fitted probes."""

"""What is read from each pass, one readout in each file. `base.py` says what a new one must do."""

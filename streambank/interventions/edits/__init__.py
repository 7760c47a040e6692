"""The public edits, one in each file. `base.py` says what a new one must do."""

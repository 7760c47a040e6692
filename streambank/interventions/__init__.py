"""Sweeps and generation, with their edits and readouts."""

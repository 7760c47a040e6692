"""Vectors, means, probes, metrics and plots: xarray in, xarray out. Knows no Ray."""

"""The Zarr layout: create, write, commit, open and verify. Knows no model."""

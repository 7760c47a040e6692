"""The repeatable jobs that a worker runs."""

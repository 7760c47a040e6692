"""Where jobs run, and their order, retry and progress."""

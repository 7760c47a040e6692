"""The command line."""

from streambank.cli.commands import main

__all__ = ["main"]

"""The command line."""

import gc

from streambank.workers.executors import collector


def main() -> None:
    """Run a command as the whole of this process."""
    collector.pause()  # until the first jobs run
    from streambank.cli.commands import run_command

    try:
        run_command()
    finally:
        gc.freeze()  # or Python searches every object for cycles, several times over, as it exits

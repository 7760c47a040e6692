import sys

import pytest

from streambank.cli.commands import run_command


def invoke(*arguments):
    """The exit code of a command, run in this process."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ended:
        patch.setattr(sys, "argv", ["streambank", *map(str, arguments)])
        run_command()
    return ended.value.code

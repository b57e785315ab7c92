"""The command line, run in this process."""

import shlex

from click.testing import CliRunner

from attngen.cli import main


def attngen(command, status=0):
    result = CliRunner().invoke(main, shlex.split(command), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result

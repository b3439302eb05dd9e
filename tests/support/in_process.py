"""Run a command in this process, which has already paid for importing torch."""

from typer.testing import CliRunner

from outrider.cli.main import app


def invoke(*arguments, input=None):
    """Return standard output. A user's mistake is raised as `OutriderError`."""
    result = CliRunner().invoke(app, [*map(str, arguments)], input=input, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout

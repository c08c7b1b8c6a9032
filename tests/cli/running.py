import json
import subprocess
import sys

from typer.testing import CliRunner

from voxfeed.cli.app import app


def run(*words, code=0):
    """Runs a command in this process."""
    result = CliRunner().invoke(app, [str(word) for word in words], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def run_json(*words, code=0):
    return json.loads(run(*words, "--json", code=code).stdout)


def spawn(*words, code=0, **options):
    """Runs a command as a user would."""
    command = [sys.executable, "-m", "voxfeed", *map(str, words)]
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == code, result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    return result

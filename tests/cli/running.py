import importlib
import inspect
import json
import re
import subprocess
import sys

from typer.testing import CliRunner

from voxfeed.cli.app import app


def _runner():
    """Before Click 8.2, it mixes the two streams unless it is told not to."""
    return CliRunner(**{"mix_stderr": False} if "mix_stderr" in inspect.signature(CliRunner).parameters else {})


def run(*words, code=0):
    """Runs a command in this process."""
    result = _runner().invoke(app, [str(word) for word in words], catch_exceptions=False)
    if (
        missing := re.search(r"this format needs (\w+)", result.output + result.stderr)
        if result.exit_code != code
        else None
    ):
        importlib.import_module(missing[1])  # so that the library is named as the cause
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

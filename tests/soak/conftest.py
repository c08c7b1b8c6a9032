from pathlib import Path

import pytest

from tests.soak.length import SECONDS
from tests.soak.pipelines import write_files


def pytest_collection_modifyitems(items):
    for item in items if SECONDS else ():
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.timeout(SECONDS + 600))


def pytest_terminal_summary(terminalreporter):
    reports = [report for outcome in ("passed", "failed") for report in terminalreporter.getreports(outcome)]
    rows = [row for report in reports for name, row in getattr(report, "user_properties", ()) if name == "soak"]
    if SECONDS and rows:
        terminalreporter.section(f"{SECONDS:g} seconds of each pipeline, early > late")
        table = [list(rows[0]), *[list(row.values()) for row in rows]]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        for row in table:
            terminalreporter.line("  ".join(map(str.ljust, row, widths)).rstrip())


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """What the pipelines read. No test changes it."""
    return write_files(tmp_path_factory.mktemp("soak"))

"""Everything that the commands print. All of it is text: never markup, never an escape code from a name or header."""

import contextlib
import enum
import json
import logging
import signal
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from voxfeed.datasets.wording import printable
from voxfeed.errors import MemoryBudgetError, MissingFileError, UsageError, VoxfeedError, WriteError


class Exit(enum.IntEnum):
    BAD_DATA = 1
    USAGE = 2
    NO_MEMORY = 3
    CANNOT_WRITE = 4
    INTERRUPTED = 130


_EXITS = {
    MemoryBudgetError: Exit.NO_MEMORY,
    WriteError: Exit.CANNOT_WRITE,
    UsageError: Exit.USAGE,
    MissingFileError: Exit.USAGE,
}


def console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def _text(content: object, style: str = "") -> Text:
    encoding = sys.stdout.encoding or "utf-8"
    return Text(printable(str(content)).encode(encoding, "backslashreplace").decode(encoding), style)


def say(message: str = "", style: str = "", stderr: bool = False) -> None:
    """Further lines are indented, so that a name with a newline in it cannot pass for a line of the report."""
    for number, line in enumerate(message.split("\n")):
        console(stderr).print(_text("    " * bool(number) + line, style), soft_wrap=True)


def heading(title: str) -> None:
    say()
    say(title, "bold")


def table(rows: Iterable[Sequence[object]], titles: Sequence[str] = ()) -> None:
    grid = Table(box=None, show_header=bool(titles), header_style="dim", padding=(0, 0, 0, 2))
    rows = list(rows)
    for title in titles or [""] * len(rows[0]):
        grid.add_column(title, overflow="fold")
    for row in rows:
        grid.add_row(*map(_text, row))
    out = console()
    if not out.is_terminal:  # a file or a pipe has no width to fold at
        out.width = 10_000
    with out.capture() as captured:
        out.print(grid)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()), flush=True)


def print_json(data: Any) -> None:
    print(json.dumps(data, indent=2, allow_nan=False))


class _TextHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"Warning: {record.getMessage()}", "yellow", stderr=True)


@contextlib.contextmanager
def reporting(as_json: bool = False) -> Iterator[None]:
    """Around a command: errors become a message and an exit code, and what libraries warn of stays text."""
    handler, code = _TextHandler(logging.WARNING), None
    logging.root.addHandler(handler)
    try:
        with warnings.catch_warnings(), _terminating_as_interrupt():
            warnings.showwarning = lambda message, *_, **__: say(f"Warning: {message}", "yellow", stderr=True)
            yield
    except VoxfeedError as error:
        code = next((code for kind, code in _EXITS.items() if isinstance(error, kind)), Exit.BAD_DATA)
        say(f"Error: {error}", "red", stderr=True)
        if as_json:
            print_json({"error": str(error)})
    except KeyboardInterrupt:
        code = Exit.INTERRUPTED
        say("Interrupted.", stderr=True)
    finally:
        logging.root.removeHandler(handler)
    if code is not None:
        raise typer.Exit(int(code))


@contextlib.contextmanager
def _terminating_as_interrupt() -> Iterator[None]:
    """So that `kill` and `timeout` leave no temporary files either."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


@contextlib.contextmanager
def writing(path: object) -> Iterator[None]:
    try:
        yield
    except VoxfeedError:
        raise
    except OSError as error:
        cause = error.strerror or error
        raise WriteError(f"{path}: cannot be written ({cause}). Check the path, its permissions and space.") from error

"""The report in a terminal."""

from collections.abc import Iterator

from voxfeed.cli.inspection.report import Report, headline, overview, shape_text, spacing_text
from voxfeed.cli.terminal import heading, say, table
from voxfeed.datasets.wording import printable

_MOST_ROWS = 12


def _first(entries: list) -> Iterator:
    yield from entries[:_MOST_ROWS]
    if len(entries) > _MOST_ROWS:
        say(f"  and {len(entries) - _MOST_ROWS:,} more; --json lists all", "dim")


def some(names: list[str], most: int = 5) -> str:
    return ", ".join(map(printable, names[:most])) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def print_report(report: Report) -> None:
    images = report["images"]
    say(f"{printable(report['target'])}: {headline(report)}", "bold")
    if images:
        meta = images[0]["meta"] if len(images) == 1 else {}
        table([*overview(report), *((key, str(value)[:200]) for key, value in meta.items() if key != "format")])
    if 1 < len(images) <= _MOST_ROWS:
        heading("Images")
        rows = ((i["name"], shape_text(i["shape"]), i["dtype"], spacing_text(i["spacing"])) for i in images)
        table(rows, ("name", "shape", "dtype", "spacing"))
    elif len(report["shapes"]) > 1:
        heading(f"Shapes ({len(report['shapes']):,} different)")
        for entry in _first(report["shapes"]):
            say(f"  {entry['count']:6,}  {shape_text(entry['shape'])}")
    if report["odd"]:
        heading("Odd ones out")
        for entry in _first(report["odd"]):
            say(f"  {entry['text']}, where most have {entry['usual']}: {some(entry['names'])}", "yellow")
    if report["failed"]:
        heading("Failed")
        for entry in _first(report["failed"]):
            say(f"  {printable(entry['name'])}: {cause_of(entry)}", "red")
    if report["notes"]:
        heading("Notes")
        for note in _first(report["notes"]):
            say(f"  {note}")
    if report["python"]:
        heading("To load it")
        for line in report["python"].split("\n"):
            say(line, "cyan")


def cause_of(failure: Report) -> str:
    return failure["error"].removeprefix(f"{failure['path']}: ")

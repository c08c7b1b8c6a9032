"""voxfeed inspect: what is in a file or a set of files, and how to load it."""

from pathlib import Path
from typing import Any

from voxfeed.cli import terminal
from voxfeed.errors import UsageError
from voxfeed.io.paths import without_secrets


def run(
    targets: list[str],
    label: str | None,
    options: dict[str, Any],
    each: bool,
    check: bool | None,
    html: str | None,
    previews: int,
    as_json: bool,
) -> bool:
    """Returns whether everything could be read."""
    from voxfeed.cli.inspection.facts import read_through, survey
    from voxfeed.cli.inspection.finding import find
    from voxfeed.cli.inspection.page import draw_previews, page
    from voxfeed.cli.inspection.printing import print_report
    from voxfeed.cli.inspection.recipe import recipe
    from voxfeed.cli.inspection.report import report_of

    if html is not None and not html.lower().endswith((".html", ".htm")):
        raise UsageError(f"--html {html} must end in .html. It names the page to write.")
    found = find(targets, label, options, each)
    survey(found, options)
    is_checked = read_through(found.items, check)
    drawn = draw_previews(found.items, previews) if html else {}
    report = report_of(
        without_secrets(" ".join(targets[:3])) + " ..." * (len(targets) > 3), found, is_checked, recipe(found, options)
    )
    if html:
        with terminal.writing(html):
            path = Path(html).expanduser()
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(page(report, drawn), encoding="utf-8")
    if as_json:
        terminal.print_json(report)
    else:
        print_report(report)
        if html:
            terminal.say()
            terminal.say(f"Wrote {html}")
    return not report["failed"]

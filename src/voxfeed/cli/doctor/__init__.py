"""voxfeed doctor: samples a dataset, and says what will go wrong in training."""

import contextlib
import os
import sys
from collections.abc import Iterator

from voxfeed.cli import terminal
from voxfeed.datasets.wording import counted, printable
from voxfeed.memory.sizes import format_size


def run(target: str, samples: int, seconds: float, as_json: bool) -> bool:
    """Returns whether the dataset has no problem. Advice does not count as one."""
    from voxfeed.cli.doctor.script import load

    with _output_to_stderr():
        dataset = load(target)
        from voxfeed.cli.doctor.examination import examine
        from voxfeed.cli.doctor.findings import findings_of

        exam = examine(dataset, samples, seconds)
    findings = findings_of(exam)
    is_healthy = not any(finding.is_problem for finding in findings)
    fields = {
        name: {"shapes": [list(shape) for shape in field.shapes], "types": list(field.types)}
        for name, field in exam.fields.items()
    }
    if as_json:
        terminal.print_json(
            {
                "target": target,
                "length": exam.length,
                "samples": len(exam.seconds),
                "seconds_per_sample": exam.usual_seconds,
                "growth_bytes_per_sample": exam.growth,
                "sample_bytes": exam.largest_bytes,
                "fields": fields,
                "findings": [finding._asdict() for finding in findings],
                "healthy": is_healthy,
            }
        )
        return is_healthy
    of_length = "" if exam.length is None else f" from a dataset of {exam.length:,}"
    terminal.say(f"{printable(target)}: took {counted(len(exam.seconds), 'sample')}{of_length}", "bold")
    if fields:
        rows = [
            (
                name,
                " or ".join(field.types),
                " ".join(map(str, list(field.shapes)[:3])) + " ..." * (len(field.shapes) > 3),
            )
            for name, field in list(exam.fields.items())[:40]
        ]
        terminal.table(rows, ("field", "type", "shape"))
    terminal.say()
    terminal.table(
        [
            ("time a sample", f"{1000 * exam.usual_seconds:.3g} ms"),
            ("largest sample", format_size(exam.largest_bytes)),
            ("memory growth a sample", "too few samples to tell" if exam.growth is None else format_size(exam.growth)),
        ]
    )
    for finding in findings:
        terminal.say()
        kind, colour = ("Problem", "red") if finding.is_problem else ("Advice", "yellow")
        terminal.say(f"{kind}: {finding.text}", colour)
        terminal.say(f"  Fix: {finding.fix}")
    if is_healthy:
        terminal.say()
        terminal.say("No problems found in these samples.", "green")
    return is_healthy


@contextlib.contextmanager
def _output_to_stderr() -> Iterator[None]:
    """What the user's script prints, also from C or a child process, must not end up inside the report."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)

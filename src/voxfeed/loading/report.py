"""A loader's account of its time and memory."""

import html
import io
from collections.abc import Iterator
from typing import Any

from voxfeed.datasets.cache.stage import CacheStage
from voxfeed.datasets.dataset import Dataset
from voxfeed.datasets.wording import SHOWN, counted, printable
from voxfeed.loading.report_advice import bottleneck_of
from voxfeed.loading.runtime import Runtime
from voxfeed.memory.sizes import format_size

_PLACES = {"processes": "in worker processes", "threads": "on the loader's threads", "caller": "in the caller's thread"}
_WIDTH = 100

Row = tuple[str, str, str]  # the section, what is told, and its value


class Report(dict[str, Any]):
    """Plain data for loggers, which shows as a table in a terminal or a notebook."""

    def __rich__(self) -> Any:
        from rich.console import Group
        from rich.table import Table
        from rich.text import Text

        table = Table(box=None, show_header=False, padding=(0, 2, 0, 0))
        for style in ("bold", "", ""):
            table.add_column(style=style, overflow="fold")
        for row in self._rows():
            table.add_row(*map(Text, row))
        return Group(table, Text(), Text(printable(self["advice"]), "bold"))

    def __repr__(self) -> str:
        """Without colour, since it may go to a log."""
        from rich.console import Console

        text = io.StringIO()
        Console(file=text, width=_WIDTH, color_system=None, force_jupyter=False).print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))

    def _repr_html_(self) -> str:
        rows = "".join(
            f"<tr>{_element('th', section)}{_element('td', what)}{_element('td', value)}</tr>"
            for section, what, value in self._rows()
        )
        # The classes keep a notebook from reading a $ in a file name as mathematics.
        advice = _element("p", printable(self["advice"]))
        return f'<div class="tex2jax_ignore mathjax_ignore"><table>{rows}</table>{advice}</div>'

    def _rows(self) -> Iterator[Row]:
        sections = {
            "Time": self._time(),
            "Steps": self._steps(),
            "Memory": self._memory(),
            "Caches": self._caches(),
            "Your code": self._code(),
            "Skipped": self._skipped(),
        }
        for section, entries in sections.items():
            for number, (what, value) in enumerate(entries):
                yield "" if number else section, printable(what), printable(value)

    def _time(self) -> Iterator[tuple[str, str]]:
        yield (
            "delivered",
            f"{counted(self['samples'], 'sample')} in {self['batches']:,} batch{'es' * (self['batches'] != 1)}",
        )
        yield "the trainer waited", f"{_seconds(self['waited_seconds'])} ({self['waited_share']:.0%})"
        yield "  for the first batch", _seconds(self["first_batch_seconds"])
        yield "the trainer worked", _seconds(self["trainer_seconds"])

    def _steps(self) -> Iterator[tuple[str, str]]:
        for step, seconds in sorted(self["step_seconds"].items(), key=lambda item: -item[1]):
            each = f" ({_seconds(seconds / self['samples'])} a sample)" if self["samples"] else ""
            yield step, _seconds(seconds) + each

    def _memory(self) -> Iterator[tuple[str, str]]:
        yield "peak", f"{format_size(self['peak_bytes'])} of {format_size(self['budget_bytes'])}"
        for use, nbytes in self["peak_bytes_by_use"].items():
            yield f"  {use}", format_size(nbytes)
        if self["overshoot_bytes"]:
            yield "over the budget by", format_size(self["overshoot_bytes"])
        yield "spills to disk", f"{self['spills']:,} ({format_size(self['spilled_bytes'])})" if self["spills"] else "0"
        if self["cut_volumes"]:
            yield "volumes kept as patches only", f"{self['cut_volumes']:,}"

    def _caches(self) -> Iterator[tuple[str, str]]:
        if self["chunk_hits"] or self["chunk_decodes"]:
            yield "decoded chunks", f"{counted(self['chunk_hits'], 'hit')}, {self['chunk_decodes']:,} decoded"
        if self["cache_hits"] or self["cache_misses"]:
            yield ".cache()", f"{counted(self['cache_hits'], 'hit')}, {self['cache_misses']:,} computed"

    def _code(self) -> Iterator[tuple[str, str]]:
        if self["code_runs_in"]:
            reason = self["code_runs_there_because"]
            yield "runs", _PLACES[self["code_runs_in"]] + (f", since {reason}" if reason else "")
        if self["workers_replaced"]:
            yield "growing workers replaced", f"{self['workers_replaced']:,}"

    def _skipped(self) -> Iterator[tuple[str, str]]:
        if self["skips"]:
            yield "in all", counted(self["skips"], "time")
        for index, reason in list(self["skipped"].items())[:SHOWN]:
            yield f"sample {index}", reason
        if len(self["skipped"]) > SHOWN:
            yield f"and {len(self['skipped']) - SHOWN:,} more", 'see report["skipped"]'


def _element(tag: str, text: str) -> str:
    return f'<{tag} style="text-align: left; white-space: pre-wrap">{html.escape(text)}</{tag}>'


def _seconds(seconds: float) -> str:
    return f"{seconds:,.1f} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"


def report_of(runtime: Runtime) -> Report:
    if runtime.engine is not None:
        runtime.engine.note_peak()
    tally, executor, dataset = runtime.tally, runtime.executor, runtime.config.dataset
    stages = dict.fromkeys(dataset._stage.walk()) if isinstance(dataset, Dataset) else {}
    caches = [stage.counts for stage in stages if isinstance(stage, CacheStage)]
    steps = tally.seconds_by_step()
    bottleneck, advice = bottleneck_of(runtime, steps)
    return Report(
        batches=tally.batches,
        samples=tally.samples,
        waited_seconds=tally.waited,
        waited_share=tally.waited / (tally.waited + tally.away or 1),
        first_batch_seconds=tally.first_wait,
        trainer_seconds=tally.away,
        step_seconds=steps,
        budget_bytes=runtime.config.memory,
        peak_bytes=int(tally.peak),
        peak_bytes_by_use={use: int(nbytes) for use, nbytes in tally.peak_by_use.items() if nbytes},
        overshoot_bytes=int(max(0, tally.peak - runtime.config.memory, tally.largest_call - runtime.config.memory)),
        chunk_hits=tally.chunks["hits"],
        chunk_decodes=tally.chunks["decodes"],
        cache_hits=sum(counts["hits"] for counts in caches),
        cache_misses=sum(counts["misses"] for counts in caches),
        spills=tally.chunks["spills"],
        spilled_bytes=int(tally.chunks["spilled bytes"]),
        cut_volumes=tally.cut_volumes,
        skips=tally.skips,
        skipped={str(index): reason for index, reason in tally.skipped.items()},
        code_runs_in=executor.place if executor else None,
        code_runs_there_because=_why_there(runtime),
        workers_replaced=executor.workers_replaced if executor else 0,
        bottleneck=bottleneck,
        advice=advice,
    )


def _why_there(runtime: Runtime) -> str:
    """Empty where the user's code runs where it would by choice."""
    if runtime.executor is None or runtime.executor.place == "processes":
        return ""
    return runtime.executor.reason or ('workers="threads"' if runtime.config.num_workers else "num_workers=0")

"""A loader's account of its time and memory: what it counts, how that is shown, and what to change."""

import contextlib
import html
import io
import threading
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from voxfeed.datasets.cache.stage import CacheStage
from voxfeed.datasets.dataset import Dataset
from voxfeed.datasets.stages.user_code import READ_LESS
from voxfeed.datasets.wording import SHOWN, counted, printable
from voxfeed.memory.budget import Budget
from voxfeed.memory.limits import usable_cores
from voxfeed.memory.sizes import KIB, format_size

if TYPE_CHECKING:
    from voxfeed.loading.runtime import Runtime

BATCHES, SCRATCH, USER_CODE = "batches", "reads under way", "the user's code"  # uses of memory
READING = "reading and built-in steps"  # a step

_PLACES = {"processes": "in worker processes", "threads": "on the loader's threads", "caller": "in the caller's thread"}
_WIDTH = 100
_WORTH_ADVICE = 256 * KIB
_NEGLIGIBLE = 0.1  # of the trainer's time

Row = tuple[str, str, str]  # the section, what is told, and its value


@dataclass
class Stats:
    """What a loader counts as it runs."""

    batches: int = 0
    samples: int = 0
    waited: float = 0.0  # seconds that the caller spent inside next()
    first_wait: float = 0.0  # of that, for the very first batch
    restart_waits: float = 0.0  # and for the first batch of each later pass
    away: float = 0.0  # seconds that it spent between one batch and asking for the next
    seconds: dict[str, float] = field(default_factory=dict)  # by step, summed over threads
    laps: dict[str, dict[str, float]] = field(default_factory=dict)  # by step that joins several calls: each one's
    chunks: Counter[str] = field(default_factory=Counter)  # hits, decodes, repeats, wanted bytes, spills, spilled bytes
    peak: int = 0
    peak_by_use: dict[str, int] = field(default_factory=dict)
    largest_call: int = 0  # the most bytes that one call of the user's code took
    whole_reads: dict[str, tuple[int, int]] = field(default_factory=dict)  # by function: bytes in all, and the most
    batch_bytes: int = 0
    cut_volumes: int = 0  # open volumes of which only the patches were kept
    skipped: dict[Any, str] = field(default_factory=dict)  # by sample: why
    skips: int = 0
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def add_time(self, step: str, seconds: float) -> None:
        with self._lock:
            self.seconds[step] = self.seconds.get(step, 0.0) + seconds

    def add_call(self, step: str, seconds: float, peak_bytes: int) -> None:
        self.add_time(step, seconds)
        self.largest_call = max(self.largest_call, peak_bytes)

    def add_whole_read(self, step: str, nbytes: int) -> None:
        with self._lock:
            total, most = self.whole_reads.get(step, (0, 0))
            self.whole_reads[step] = total + nbytes, max(most, nbytes)

    def add_wait(self, seconds: float, is_first: bool) -> None:
        self.waited += seconds
        if is_first and self.first_wait:
            self.restart_waits += seconds
        elif is_first:
            self.first_wait = seconds

    def note_peak(self, budget: Budget) -> None:
        if budget.peak > self.peak:
            self.peak, self.peak_by_use = budget.peak, budget.peak_by_use

    def add_laps(self, step: str, laps: dict[str, float]) -> None:
        with self._lock:
            known = self.laps.setdefault(step, {})
            for name, seconds in laps.items():
                known[name] = known.get(name, 0.0) + seconds

    def seconds_by_step(self) -> dict[str, float]:
        """With the calls that ran together told apart."""
        found: dict[str, float] = {}
        with self._lock:
            for step, total in self.seconds.items():
                for name, seconds in self.laps.get(step, {step: total}).items():
                    found[name] = found.get(name, 0.0) + seconds
        return found

    @contextlib.contextmanager
    def timing(self, step: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self.add_time(step, time.perf_counter() - started)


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


def report_of(runtime: "Runtime") -> Report:
    if runtime.pipeline is not None:
        runtime.stats.note_peak(runtime.pipeline.scheduler.budget)
    stats, executor, dataset = runtime.stats, runtime.executor, runtime.config.dataset
    stages = dict.fromkeys(dataset._stage.walk()) if isinstance(dataset, Dataset) else {}
    caches = [stage.counts for stage in stages if isinstance(stage, CacheStage)]
    steps = stats.seconds_by_step()
    bottleneck, advice = _bottleneck(runtime, steps)
    return Report(
        batches=stats.batches,
        samples=stats.samples,
        waited_seconds=stats.waited,
        waited_share=stats.waited / (stats.waited + stats.away or 1),
        first_batch_seconds=stats.first_wait,
        trainer_seconds=stats.away,
        step_seconds=steps,
        budget_bytes=runtime.config.memory,
        peak_bytes=int(stats.peak),
        peak_bytes_by_use={use: int(nbytes) for use, nbytes in stats.peak_by_use.items() if nbytes},
        overshoot_bytes=int(max(0, stats.peak - runtime.config.memory, stats.largest_call - runtime.config.memory)),
        chunk_hits=stats.chunks["hits"],
        chunk_decodes=stats.chunks["decodes"],
        cache_hits=sum(counts["hits"] for counts in caches),
        cache_misses=sum(counts["misses"] for counts in caches),
        spills=stats.chunks["spills"],
        spilled_bytes=int(stats.chunks["spilled bytes"]),
        cut_volumes=stats.cut_volumes,
        skips=stats.skips,
        skipped={str(index): reason for index, reason in stats.skipped.items()},
        code_runs_in=executor.place if executor else None,
        code_runs_there_because=_why_there(runtime),
        workers_replaced=executor.workers_replaced if executor else 0,
        bottleneck=bottleneck,
        advice=advice + _on_whole_reads(runtime),
    )


def _on_whole_reads(runtime: "Runtime") -> str:
    """Advice for a function whose input is large beside the budget, or beside what batches take of it."""
    stats, memory = runtime.stats, runtime.config.memory
    for step, (total, most) in sorted(stats.whole_reads.copy().items(), key=lambda item: -item[1][0]):
        if 4 * most > memory:
            return f" {step} is given {format_size(most)} at once, of a budget of {format_size(memory)}. {READ_LESS}"
        if most >= _WORTH_ADVICE and total > 4 * stats.batch_bytes > 0:
            return f" {step} is given {total / stats.batch_bytes:,.0f} times the bytes that batches hold. {READ_LESS}"
    return ""


def _why_there(runtime: "Runtime") -> str:
    """Empty where the user's code runs where it would by choice."""
    if runtime.executor is None or runtime.executor.place == "processes":
        return ""
    return runtime.executor.reason or ('workers="threads"' if runtime.config.num_workers else "num_workers=0")


def _bottleneck(runtime: "Runtime", steps: dict[str, float]) -> tuple[str | None, str]:
    """A step, "trainer", "starting epochs", "memory" or "handing over", and one sentence of advice."""
    stats = runtime.stats
    if not stats.batches:
        return None, "No batch has been delivered yet, so there is nothing to advise."
    # The very first batch pays once for starting workers and compiling, so it counts only while it is the only one.
    waited = stats.waited - (stats.first_wait if stats.batches > 1 else 0)
    share = waited / max(waited + stats.away, 1e-9)
    if share < _NEGLIGIBLE:
        return "trainer", (
            f"The trainer is the bottleneck: after the first batch it waited only {share:.0%} of the time, so speed "
            "up the training step and leave the loader as it is."
        )
    opening = f"The trainer waited {share:.0%} of the time"
    delays = {step: seconds / _at_once(step, runtime) for step, seconds in steps.items()}
    if sum(delays.values()) >= waited / 2:
        step = max(delays, key=delays.__getitem__)
        return step, f"{opening}, and the bottleneck is {step}: {_remedy(step, runtime)}."
    restarts = (
        runtime.executor is not None and runtime.executor.place == "processes" and not runtime.config.persistent_workers
    )
    if restarts and stats.restart_waits > waited / 2:
        return "starting epochs", f"{opening}, mostly while workers started for an epoch: set persistent_workers=True."
    if _is_short_of_memory(runtime):
        return "memory", f"{opening}, and the bottleneck is memory, which lets little be done ahead: raise memory=."
    return (
        "handing over",
        f"{opening}, though every step is quick, so handing batches over is what costs: raise batch_size.",
    )


def _at_once(step: str, runtime: "Runtime") -> int:
    """How many calls of a step can run at once."""
    is_hosted = (
        step.startswith(("Dataset(", "map(")) and runtime.executor is not None and runtime.executor.place != "caller"
    )
    return max(1, runtime.config.num_workers) if is_hosted or step == READING or step.endswith("lazy=True)") else 1


def _decodes_again(stats: Stats) -> bool:
    return 3 * stats.chunks["repeats"] > stats.chunks["decodes"]


def _enough_memory(runtime: "Runtime") -> int:
    """For the chunks of an epoch beside the work at the peak, rounded up."""
    stats = runtime.stats
    work = sum(stats.peak_by_use.get(use, 0) for use in (BATCHES, SCRATCH, USER_CODE))
    nbytes = max(stats.chunks["wanted bytes"] + 2 * work, runtime.config.memory * 5 // 4)
    step = 1 << max(nbytes.bit_length() - 4, 0)
    return -(-nbytes // step) * step


def _is_short_of_memory(runtime: "Runtime") -> bool:
    """A full cache is no sign of it; spills, chunks decoded again, and work that takes half of the budget are."""
    stats, executor = runtime.stats, runtime.executor
    calls = executor is not None and 2 * stats.largest_call > runtime.config.memory
    return (
        bool(stats.chunks["spills"])
        or _decodes_again(stats)
        or calls
        or 2 * stats.peak_by_use.get(BATCHES, 0) > runtime.config.memory
    )


def _remedy(step: str, runtime: "Runtime") -> str:
    if step == "batch_transform":
        return "it runs in the trainer's thread, so make it cheaper, or move it to a GPU with device="
    if step.startswith("map_batch("):
        return "put .cache(version=...) after it so that it runs once, or give it a GPU and a larger batch_size"
    if (
        step != READING
        and runtime.config.num_workers
        and runtime.executor is not None
        and runtime.executor.place == "caller"
    ):
        return "it cannot be sent to workers, so make CUDA state, locks and open files on first use, not ahead"
    remedies, chunks = [], runtime.stats.chunks
    if step == READING and _decodes_again(runtime.stats):
        times = chunks["decodes"] / (chunks["decodes"] - chunks["repeats"])
        return (
            f"each chunk was decoded {times:.1f} times an epoch, so raise memory= to about "
            f"{format_size(_enough_memory(runtime))}, which holds them all, or lower mix="
        )
    if _is_short_of_memory(runtime):
        remedies.append("raise memory= or lower mix=" if chunks["spills"] or chunks["repeats"] else "raise memory=")
    if step != READING and runtime.config.workers == "threads":
        remedies.append('use workers="processes"')
    if runtime.config.num_workers < usable_cores():
        remedies.append(f"raise num_workers from {runtime.config.num_workers} to {usable_cores()}")
    if step == READING:
        remedies.append("raise num_workers if storage is remote, or put .cache() before the first random step")
    else:
        remedies.append("make it faster, or keep its results with .cache(version=...)")
    return ", or ".join(remedies)

"""RSS, mapped files included, must not grow with the data."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from benchmarks.results import MIB
from benchmarks.targets import Target
from benchmarks.workload import Batch
from benchmarks.workloads import scroll


def voxfeed_16_slices(folder: Path) -> Iterable[Batch]:
    return scroll.patch_loader(scroll.slice_files(folder)[:16], folder / "inklabels.png")


def voxfeed_65_slices(folder: Path) -> Iterable[Batch]:
    return scroll.patch_loader(scroll.slice_files(folder), folder / "inklabels.png")


WORKLOAD = replace(
    scroll.WORKLOAD,
    name="scroll-growth",
    summary="The scroll workload over 16 slices (527 MiB) and over all 65 (2,140 MiB).",
    sides=[voxfeed_16_slices, voxfeed_65_slices],
    targets=[
        Target(
            "peak RSS added by four times the data",
            ("voxfeed-16-slices", "voxfeed-65-slices"),
            lambda quarter, whole: (whole.peak_rss - quarter.peak_rss) / MIB,
            "{:.0f} MiB",
            at_most=32,
        )
    ],
)

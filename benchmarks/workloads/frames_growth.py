"""RSS must not grow with the number of samples read."""

from dataclasses import replace

from benchmarks.results import MIB
from benchmarks.targets import Target
from benchmarks.workloads import frames

WORKLOAD = replace(
    frames.WORKLOAD,
    name="frames-growth",
    summary="The frames workload over 5,000 samples.",
    sides=[frames.voxfeed],
    targets=[
        Target(
            "RSS added between the second and last fifths of the run",
            ("voxfeed",),
            lambda ours: ours.rss_growth / MIB,
            "{:.0f} MiB",
            at_most=16,
        )
    ],
    min_samples=5000,
)

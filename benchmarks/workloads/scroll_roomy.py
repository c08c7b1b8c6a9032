"""The scroll workload with a budget that holds the whole stack, as the peer's maps do."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.results import MIB
from benchmarks.targets import aim, faster
from benchmarks.workload import Batch
from benchmarks.workloads import scroll

BUDGET = 3072 * MIB


def voxfeed(folder: Path, **options: Any) -> Iterable[Batch]:
    return scroll.voxfeed(folder, memory=BUDGET, **options)


WORKLOAD = replace(
    scroll.WORKLOAD,
    name="scroll-roomy",
    summary="The scroll workload, with room for the whole stack.",
    sides=[voxfeed, scroll.spdl_in_place, scroll.limit],
    targets=[faster(1.5, "spdl-in-place"), aim(faster(3, "spdl-in-place"))],
    budget=BUDGET,
)

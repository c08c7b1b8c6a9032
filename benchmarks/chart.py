"""The README's chart: speed and memory beside the peers."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.report import Results, show_rate
from benchmarks.results import MIB, Result
from benchmarks.targets import faster
from benchmarks.workload import LIMIT, is_ours
from benchmarks.workloads import WORKLOADS

OURS, PEER, INK, PALE = "#1565c0", "#7d8791", "#30363d", 0.3
TITLES = {
    "scroll-roomy": "Patches of a TIFF stack",
    "tiles": "Small tiles of .npy",
    "chunks": "Patches of a Zarr store",
    "photos": "Resized JPEGs",
    "volumes": "Rotated patches of .npy",
    "nifti": "Rotated patches of .nii.gz",
    "knees": "Resized DICOM series",
}


def draw(workloads: Mapping[str, Results], machine: str, path: Path) -> None:
    """Speed is scaled within each workload. Memory has one scale, and shows both Peak and Peak RSS."""
    figure = Figure(figsize=(10, 7), layout="constrained")
    speed, memory = figure.subplots(1, 2, sharey=True)
    row, labels = 0.0, {}
    for name, results in workloads.items():
        sides = {side: result for side, result in results.items() if isinstance(result, Result) and side != LIMIT}
        fastest = max((result.rate for result in sides.values()), default=1)
        peers = [side for side in WORKLOADS[name].named_sides if not is_ours(side) and side != LIMIT]
        ratio = faster(1, *peers).outcome(results).value  # None unless every peer ran
        speed.text(0, row, f"{TITLES[name]} ({name})", va="center", weight="bold", color=INK, size=9.5)
        for side, result in sorted(sides.items(), key=lambda item: (not is_ours(item[0]), -item[1].rate)):
            row += 1
            labels[row], colour = side, OURS if is_ours(side) else PEER
            style = {"va": "center", "size": 9, "color": OURS if is_ours(side) else INK}
            rate = f"  {show_rate(result.rate)}"
            if is_ours(side):
                rate += f" {WORKLOADS[name].unit}/s" + (f", {ratio:.1f}x" if ratio else "")
            speed.barh(row, result.rate / fastest, 0.75, color=colour)
            speed.text(result.rate / fastest, row, rate, **style)
            peak, rss = result.peak / MIB, result.peak_rss / MIB
            memory.barh(row, rss, 0.75, color=colour, alpha=PALE, linewidth=0)
            memory.barh(row, peak, 0.75, color=colour)
            memory.text(max(peak, rss), row, f"  {peak:,.0f} ({rss:,.0f})", **style)
        row += 1.4
    speed.set(xlim=(0, 1.5), ylim=(row - 0.8, -0.7))
    speed.set_yticks(list(labels), list(labels.values()), size=9, color=INK)
    memory.set_xlim(0, memory.get_xlim()[1] * 1.25)
    titles = "Speed, and its ratio to the best peer's", "Peak memory (peak RSS), in MiB above bare torch"
    for axes, title in zip((speed, memory), titles, strict=True):
        axes.set_title(title, loc="left", size=11, color=INK)
        axes.set(xticks=[], frame_on=False)
        axes.tick_params(length=0)
    keys = [
        Patch(color=PEER, label="Memory that the system cannot drop"),
        Patch(color=PEER, alpha=PALE, linewidth=0, label="RSS: adds mapped files, and shared pages for each process"),
    ]
    memory.legend(handles=keys, loc="upper left", bbox_to_anchor=(0, 0), frameon=False, fontsize=8.5, borderpad=0)
    speed.text(0, -0.015, f"{machine};\nfiles in the page cache", transform=speed.transAxes, va="top", size=8.5)
    figure.savefig(path, dpi=130, bbox_inches="tight", pad_inches=0.15)

"""Measures a window of a label map at two sizes, which should cost the same. Run `python -m benchmarks.labels`."""

import sys
import time
from collections.abc import Callable
from statistics import median

import numpy as np

import voxfeed as vf
from benchmarks.report import describe_machine
from benchmarks.workloads.slide import blob

SIDE, TIMES, WINDOW = 30_000, 10, 256
POLYGONS, RUNS, POINTS = 10_000, 500_000, 100_000
AT_MOST = 1.5


def polygons(rng: np.random.Generator, side: int, times: int) -> vf.Volume:
    return vf.rasterize([blob(rng, side, 60, 40) for _ in range(POLYGONS * times)], (side, side))


def outline(rng: np.random.Generator, side: int, times: int) -> vf.Volume:
    ring = blob(rng, 0, side / 3, round(20_000 * times**0.5))
    return vf.rasterize(ring + side / 2, (side, side))


def runs(order: str) -> Callable[[np.random.Generator, int, int], vf.Volume]:
    def make(rng: np.random.Generator, side: int, times: int) -> vf.Volume:
        edges = np.unique(rng.integers(side * side, size=2 * RUNS * times))
        starts, stops = edges[: len(edges) // 2 * 2].reshape(-1, 2).T
        return vf.from_rle(np.column_stack([starts + 1, stops - starts]), (side, side), order=order)

    return make


def heat_map(rng: np.random.Generator, side: int, times: int) -> vf.Volume:
    image, points = np.broadcast_to(np.uint8(0), (side, side)), rng.uniform(0, side - 1, (POINTS * times, 2))
    return vf.Heatmap("points", "image", 4, "heat")({"image": vf.open(image), "points": vf.Points(points)})["heat"]


CASES = {
    f"{POLYGONS:,} polygons": polygons,
    "One outline of 20,000 points": outline,
    f"{RUNS:,} runs, by rows": runs("rows"),
    f"{RUNS:,} runs, by columns": runs("columns"),
    "A heat map of 100,000 points": heat_map,
}


def seconds_a_window(volume: vf.Volume, rng: np.random.Generator) -> float:
    corners = rng.integers(volume.shape[-1] - WINDOW, size=(500, 2)).tolist()
    began = time.process_time()
    for y, x in corners:
        volume[0, y : y + WINDOW, x : x + WINDOW]
    return (time.process_time() - began) / len(corners)


def main() -> int:
    print(describe_machine(), end="\n\n")
    print(f"| A {WINDOW}² window of | In {SIDE:,}² | With {TIMES} times the area and labels | At most {AT_MOST}x |")
    print("|---|---:|---:|---:|")
    rng = np.random.default_rng(0)
    for name, make in CASES.items():
        volumes = [make(rng, round(SIDE * times**0.5), times) for times in (1, TIMES)]
        rounds = [[seconds_a_window(volume, rng) for volume in volumes] for _ in range(5)]
        small, large = (1e6 * median(each) for each in zip(*rounds, strict=True))
        verdict = f"{large / small:.2f}x, {'yes' if large <= AT_MOST * small else 'NO'}"
        print(f"| {name} | {small:.0f} µs | {large:.0f} µs | {verdict} |", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())

"""Measures the CPU time in which tables of a million rows are read and joined. Run `python -m benchmarks.tables`."""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import voxfeed as vf
from benchmarks.data import Data
from benchmarks.report import describe_machine

ROWS, AIM_SECONDS = 1_000_000, 3.0
BOXES_AN_IMAGE, FILES = 4, 1000


def write(folder: Path, rng: np.random.Generator) -> None:
    ids = rng.permutation(ROWS)
    grades = pd.DataFrame(
        {
            "id": ids,
            "name": [f"case_{number:07d}" for number in ids.tolist()],
            "grade": rng.integers(5, size=ROWS),
            "weight": rng.normal(75, 12, ROWS).round(1),
            "site": rng.choice(["Köln", "Oslo", "Kyoto"], ROWS),
            "scan": ids % FILES,
        }
    )
    grades.to_csv(folder / "grades.csv", index=False)
    grades.to_csv(folder / "semicolons.csv", index=False, sep=";", decimal=",")
    grades.to_parquet(folder / "grades.parquet")
    corners = dict(zip(["x", "y", "width", "height"], rng.uniform(2, 500, (4, ROWS)).round(1), strict=True))
    boxes = pd.DataFrame({"id": ids // BOXES_AN_IMAGE, **corners, "label": grades["grade"]})
    boxes.to_csv(folder / "boxes.csv", index=False)
    for number in range(FILES):
        np.save(folder / f"{number}.npy", np.zeros((4, 4), np.uint8))


def cases(folder: Path) -> dict[str, Callable[[], Any]]:
    samples = vf.Dataset([{"id": number} for number in range(ROWS)])
    named = vf.Dataset([{"name": f"case_{number:07d}"} for number in range(ROWS)])
    images = vf.Dataset([{"id": f"{number:06d}"} for number in range(ROWS // BOXES_AN_IMAGE)])
    frame = pd.read_parquet(folder / "grades.parquet")
    return {
        "CSV, on a number": lambda: samples.join(folder / "grades.csv", on="id"),
        "CSV, on a text": lambda: named.join(folder / "grades.csv", on="name"),
        "CSV with decimal commas": lambda: samples.join(folder / "semicolons.csv", on="id"),
        "Parquet": lambda: samples.join(folder / "grades.parquet", on="id"),
        "pandas": lambda: samples.join(frame, on="id"),
        "CSV of boxes": lambda: images.join(folder / "boxes.csv", on="id", boxes="boxes"),
        "from_table, which looks for each file": lambda: vf.from_table(
            folder / "grades.csv", {"image": "{scan}.npy"}, root=folder
        ),
    }


def main() -> int:
    print(describe_machine(), end="\n\n")
    print(f"| {ROWS:,} rows of six columns | CPU time | At most {AIM_SECONDS:g} s (aim) |\n|---|---:|---:|")
    for name, make in cases(Data("tables", write).folder()).items():
        began = time.process_time()
        make()
        seconds = time.process_time() - began
        print(f"| {name} | {seconds:.1f} s | {'yes' if seconds <= AIM_SECONDS else 'NO'} |", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())

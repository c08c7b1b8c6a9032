"""Measures `vf.Apply` beside the least that it could cost: reading each window, and calling the function on it."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from scipy import ndimage

import voxfeed as vf
from benchmarks.report import describe_machine

SIDE, COUNT, ROUNDS = 96, 24, 7
FUNCTIONS: dict[str, tuple[Callable[[np.ndarray], np.ndarray], int]] = {
    "np.tanh": (np.tanh, 0),
    "a signed logarithm": (lambda values: np.sign(values) * np.log1p(np.abs(values)), 0),
    "a box filter, with halo=2": (lambda values: ndimage.uniform_filter(values, (1, 5, 5, 5)), 2),
}


def _seconds(dataset: vf.Dataset, function: Callable[[np.ndarray], np.ndarray] | None = None) -> float:
    started = time.perf_counter()
    for batch in vf.DataLoader(dataset, batch_size=4, num_workers=0, seed=0, memory="512MiB"):
        for window in batch["image"].numpy() if function else ():
            window[...] = function(window)
    return time.perf_counter() - started


def main() -> None:
    print(describe_machine(), end="\n\n")
    with tempfile.TemporaryDirectory() as folder:
        np.save(path := Path(folder, "scan.npy"), np.random.default_rng(0).random((256, 256, 256), np.float32))
        scans = vf.Dataset([{"image": path}], volumes=["image"])
        for name, (function, halo) in FUNCTIONS.items():
            applied, plain = (
                scans.map(vf.Apply(function, halo)).patches(SIDE, COUNT),
                scans.patches(SIDE + 2 * halo, COUNT),
            )
            ours, by_hand = np.min([(_seconds(applied), _seconds(plain, function)) for _ in range(ROUNDS)], axis=0)
            print(f"{name}: {ours / COUNT * 1000:.2f} ms a patch, {ours / by_hand:.2f} times the time by hand")


if __name__ == "__main__":
    main()

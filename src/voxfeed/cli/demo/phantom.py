"""A noisy volume of bright balls (label 1) and dark rods (label 2), written a slice at a time."""

import os

import numpy as np

from voxfeed.memory.sizes import GIB

_SIDE = 1024
_TIMES_THE_BUDGET = 9
_LARGEST = 2 * GIB
_SHADES = np.array([2000, 2600, 1400], np.uint16)  # of each label
_NOISE = 400
_VOXELS_FOR_EACH_OBJECT = 60_000


def write_phantom(folder: str, budget: int, seed: int) -> tuple[str, str]:
    """Returns the paths of the image and its label map."""
    depth = max(32, min(_TIMES_THE_BUDGET * budget, _LARGEST) // (3 * _SIDE**2))
    shape = (depth, _SIDE, _SIDE)
    rng = np.random.default_rng(seed)
    count = depth * _SIDE**2 // _VOXELS_FOR_EACH_OBJECT
    centres = rng.integers((0, 40, 40), (depth, _SIDE - 40, _SIDE - 40), (count, 3))
    labels = rng.integers(1, 3, count)
    radii = np.where(labels[:, None] == 1, rng.uniform(6, 13, (count, 1)), rng.permuted([[5, 5, 32]] * count, axis=1))
    # Each slice takes another stretch of this, which is far quicker than drawing all afresh.
    noise = (rng.standard_normal(2 * _SIDE**2, np.float32) * _NOISE).clip(-1400, 1400).astype(np.int16).view(np.uint16)

    paths = os.path.join(folder, "image.npy"), os.path.join(folder, "label.npy")
    with open(paths[0], "wb") as image_file, open(paths[1], "wb") as label_file:
        for file, dtype in ((image_file, _SHADES.dtype), (label_file, np.dtype(np.uint8))):
            np.lib.format.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": shape})
        for z in range(depth):
            plane = np.zeros(shape[1:], np.uint8)
            left = 1 - ((z - centres[:, 0]) / radii[:, 0]) ** 2
            for at in np.flatnonzero(left > 0):
                (_, y, x), (_, high, wide) = centres[at], radii[at].astype(int)
                inside = np.add.outer(*[(np.arange(-r, r + 1) / r) ** 2 for r in (high, wide)]) < left[at]
                plane[y - high : y + high + 1, x - wide : x + wide + 1][inside] = labels[at]
            label_file.write(plane.data)
            image_file.write((_SHADES.take(plane.ravel()) + noise[rng.integers(_SIDE**2) :][: _SIDE**2]).data)
    return paths

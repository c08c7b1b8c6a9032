"""Counting the voxels of a mask, cell by cell."""

import numpy as np

from voxfeed.kernels.jit import Kernel, dense


@Kernel
def count_cells(mask: np.ndarray, origin: np.ndarray, cell: np.ndarray, counts: np.ndarray) -> None:
    """Adds a contiguous uint8 (Z, Y, X) block of 0 and 1, which starts at `origin`, to the counts of its cells."""
    depth, height, width = mask.shape
    for z in range(depth):
        for y in range(height):
            start = 0
            while start < width:
                column = (origin[2] + start) // cell[2]
                stop = min(width, (column + 1) * cell[2] - origin[2])
                run = dense(mask[z, y, start:stop])
                total = np.uint32(0)
                for x in range(len(run)):
                    total = np.uint32(total + run[x])
                counts[(origin[0] + z) // cell[0], (origin[1] + y) // cell[1], column] += total
                start = stop

"""Sums and histograms over one contiguous block of float32 or float64 values."""

import numpy as np

from voxfeed.kernels.jit import Kernel, dense, summing_kernel


@summing_kernel
def moments(block: np.ndarray, low: float, high: float) -> tuple[int, int, float, float]:
    """How many values lie below `low`; then the count, mean and summed squared deviation of those from low to high."""
    values = dense(block)
    below, count, total = 0, 0, 0.0
    for i in range(len(values)):
        value = np.float64(values[i])
        inside = (value >= low) & (value <= high)
        below += int(value < low)
        count += int(inside)
        total += value if inside else 0.0
    mean = total / max(count, 1)
    squares = 0.0
    for i in range(len(values)):
        value = np.float64(values[i])
        deviation = value - mean if (value >= low) & (value <= high) else 0.0
        squares += deviation * deviation
    return below, count, mean, squares


@Kernel
def count_whole_numbers(block: np.ndarray, lowest: float, counts: np.ndarray, times: int) -> bool:
    """Adds `times` to `counts[value - lowest]` for each finite value. Gives up, with False, at one that has no bin."""
    values, bins = dense(block), dense(counts)
    for i in range(len(values)):
        place = np.float64(values[i]) - lowest
        if place >= 0 and place < len(bins) and np.floor(values[i]) == values[i]:
            bins[np.uint32(place)] += times
        elif np.isfinite(values[i]):
            return False
    return True


@Kernel
def count_digits(block: np.ndarray, bits: np.ndarray, prefix: int, shift: int, counts: np.ndarray, times: int) -> None:
    """One pass of a radix selection over keys that sort as the values do. `bits` is `block` viewed as unsigned.

    Among the values, NaN aside, whose key above the digit is `prefix`, counts the 16-bit digit at `shift`.
    """
    values, patterns, bins = dense(block), dense(bits), dense(counts)
    sign = np.uint64(1) << np.uint64(8 * bits.itemsize - 1)
    every_bit = sign | (sign - np.uint64(1))
    for i in range(len(values)):
        pattern = np.uint64(patterns[i])
        key = (pattern ^ (every_bit if pattern & sign else sign)) >> np.uint64(shift)
        if key >> np.uint64(16) == np.uint64(prefix) and values[i] == values[i]:
            bins[key & np.uint64(0xFFFF)] += times

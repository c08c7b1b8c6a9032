"""NumPy's PCG64 generator and its seeding, for many streams in one call. Each gives the numbers that NumPy's would.

A stream is six words: its state and its increment, each as a high and a low half, then whether it has 32 bits left
over, and those. A request is the address of the streams, their count, the address of an int32 for each that says
whether it draws, and what is to be drawn.
"""

from typing import Any

import numpy as np

from voxfeed.kernels.jit import Operation, subroutine
from voxfeed.kernels.pointers import ints, local_words, reals, shift, words

STREAM_WORDS = 6
_LOW = 0xFFFFFFFF
_MULTIPLIER_HIGH, _MULTIPLIER_LOW = 2549297995355413924, 4865540595714422341


@subroutine
def _next(stream: Any) -> Any:
    """In signed words, whose sums and products wrap around as unsigned ones do."""
    a, b, c, d = stream[1] >> 32 & _LOW, stream[1] & _LOW, _MULTIPLIER_LOW >> 32, _MULTIPLIER_LOW & _LOW
    middle = (b * d >> 32 & _LOW) + (a * d & _LOW) + (b * c & _LOW)
    high = a * c + (a * d >> 32 & _LOW) + (b * c >> 32 & _LOW) + (middle >> 32)
    high += stream[0] * _MULTIPLIER_LOW + stream[1] * _MULTIPLIER_HIGH
    low = stream[1] * _MULTIPLIER_LOW + stream[3]
    stream[0], stream[1] = high + stream[2] + (np.uint64(low) < np.uint64(stream[3])), low
    mixed, turn = np.uint64(stream[0] ^ low), np.uint64(stream[0] >> 58 & 63)
    return np.int64(mixed >> turn | mixed << (np.uint64(64) - turn & np.uint64(63)))


@Operation
def seed(request: Any, seeds: Any) -> int:
    """As `PCG64(seed)`, which spreads a seed through a SeedSequence."""
    pool, made = local_words(4), local_words(4)
    for number in range(request[1]):
        key = 0x43B0D7E5
        for turn in range(20):
            source, target = turn // 4 - 1, turn % 4
            if source == target:
                continue
            value = pool[source] if source >= 0 else seeds[number] >> 32 * target & _LOW if target < 2 else 0
            value ^= key
            key = key * 0x931E8875 & _LOW
            value = value * key & _LOW
            value ^= value >> 16
            if source >= 0:
                value = 0xCA01F9DD * pool[target] - 0x4973F715 * value & _LOW
                value ^= value >> 16
            pool[target] = value
        key = 0x8B51F9DD
        for half in range(8):
            value = pool[half % 4] ^ key
            key = key * 0x58F38DED & _LOW
            value = value * key & _LOW
            value ^= value >> 16
            made[half // 2] = made[half // 2] | value << 32 if half % 2 else value
        stream = shift(words(request[0]), number * STREAM_WORDS)
        stream[2], stream[3] = made[2] << 1 | made[3] >> 63 & 1, made[3] << 1 | 1
        stream[1], stream[4], stream[5] = stream[3] + made[1], 0, 0
        stream[0] = stream[2] + made[0] + (np.uint64(stream[1]) < np.uint64(made[1]))
        _next(stream)
    return 0


@Operation
def draw(request: Any, out: Any) -> int:
    """`request[3]` floats from 0 to 1 for each stream, or else an int below `request[4]`, itself below 2**32."""
    count, limit = request[3], request[4]
    for number in range(request[1]):
        stream = shift(words(request[0]), number * STREAM_WORDS)
        if not ints(request[2])[number]:
            continue
        for entry in range(count):
            reals(out)[number * count + entry] = (_next(stream) >> 11 & (1 << 53) - 1) / 2.0**53
        while limit > 1:  # Lemire's method, on 32 bits at a time
            bits = stream[5] if stream[4] else _next(stream)
            stream[4], stream[5] = 1 - stream[4], stream[5] if stream[4] else bits >> 32 & _LOW
            product = (bits & _LOW) * limit
            if product & _LOW >= ((1 << 32) - limit) % limit:
                out[number] = product >> 32 & _LOW
                break
    return 0

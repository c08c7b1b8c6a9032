"""Powers of float32. NumPy's and the C library's go a voxel at a time; these vectorise."""

import math
from typing import Any

import numpy as np

from voxfeed.kernels.jit import Operation, helper
from voxfeed.kernels.pointers import address_of, floats, reals

_ONE, _ZERO = np.float32(1), np.float32(0)
_ROOT_OF_A_HALF = int(np.float32(0.5**0.5).view(np.int32))
# Series, from their last term: log2((1 + s) / (1 - s)) / s in powers of s², and 2 ** f in powers of f.
_LOG = tuple([np.float32(2 / (n * math.log(2))) for n in (9, 7, 5, 3, 1)])
_EXP = tuple([np.float32(math.log(2) ** n / math.factorial(n)) for n in range(7, -1, -1)])


@helper
def _power(base: np.float32, exponent: np.float32) -> np.float32:
    """Of a base above 0 and up to 1, by a positive exponent. The error is under 3e-7."""
    bits = np.float32(base).view(np.int32)
    octaves = np.int32(bits - _ROOT_OF_A_HALF) >> 23
    near_one = np.int32(bits - (octaves << 23)).view(np.float32)
    s = (near_one - _ONE) / (near_one + _ONE)
    square = s * s
    series = (((_LOG[0] * square + _LOG[1]) * square + _LOG[2]) * square + _LOG[3]) * square + _LOG[4]
    logarithm = max(exponent * (np.float32(np.int32(octaves)) + s * series), np.float32(-126))
    whole = np.rint(logarithm)
    f = logarithm - whole
    power = (((_EXP[0] * f + _EXP[1]) * f + _EXP[2]) * f + _EXP[3]) * f + _EXP[4]
    power = ((power * f + _EXP[5]) * f + _EXP[6]) * f + _EXP[7]
    return power * np.int32((np.int32(whole) + 127) << 23).view(np.float32)


@Operation
def gamma(request: Any, _: Any) -> int:
    """Edits float32 in place. The request is an address, three lengths and three strides.

    Three doubles follow: the value whose place is 0, the distance from there to place 1, and the exponent.
    """
    numbers, step = reals(address_of(request) + 56), request[6] // 4
    first, span, exponent = np.float32(numbers[0]), np.float32(numbers[1]), np.float32(numbers[2])
    scale = np.float32(1 / numbers[1])
    for z in range(request[1]):
        for y in range(request[2]):
            row = floats(request[0] + z * request[4] + y * request[5])
            for x in range(request[3]):
                place = (row[x * step] - first) * scale
                place = place if (place > _ZERO) & (place < _ONE) else _ONE  # which changes nothing, nor a NaN
                row[x * step] += (_power(place, exponent) - place) * span
    return 0

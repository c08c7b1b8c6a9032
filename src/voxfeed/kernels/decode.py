"""Reads and decompresses several small files in one call, through the C functions of their codec. Linux only."""

from typing import Any

import numpy as np

from voxfeed.kernels.jit import Operation, subroutine
from voxfeed.kernels.pointers import address_of, call_function, ints, octets, shift
from voxfeed.kernels.pread import is_as_it_was, read_all, string_length

_BLOSC, _ZSTD = range(2)
CODECS = {"blosc": (_BLOSC, "blosc_decompress_ctx"), "zstd": (_ZSTD, "ZSTD_decompress")}  # what Zarr writes by default
# A request. The witness's size and time follow the buffer for stored bytes, and then one address for each result.
_CODEC, _FUNCTION, _NBYTES, _BUFFER, _ROOM, _WITNESS, _RESULTS = 0, 1, 2, 3, 4, 5, 7
_BLOSC_HEADER = 16


@subroutine
def _decoded_bytes(request: Any, size: int, out: int) -> int:
    function, data, nbytes = request[_FUNCTION], request[_BUFFER], request[_NBYTES]
    if request[_CODEC] == _ZSTD:
        return call_function(function, out, nbytes, data, size)
    # Blosc trusts its header, and would read past the end of a truncated chunk.
    is_whole = size >= _BLOSC_HEADER and _BLOSC_HEADER <= ints(data)[3] <= size
    return int(np.int32(call_function(function, data, out, nbytes, 1))) if is_whole else -1


@Operation
def decode_files(request: Any, paths: Any) -> int:
    """Returns whether the witness is then as it was. The address of each result that is whole becomes 0.

    Each path ends in a zero byte. The first is the witness's, and an empty one ends them.
    """
    path, results = address_of(paths) + string_length(address_of(paths)) + 1, shift(request, _RESULTS)
    while octets(path)[0]:
        size = read_all(path, request[_BUFFER], request[_ROOM])
        if size >= 0 and _decoded_bytes(request, size, results[0]) == request[_NBYTES]:
            results[0] = 0
        path, results = path + string_length(path) + 1, shift(results, 1)
    return int(is_as_it_was(address_of(paths), request[_WITNESS], request[_WITNESS + 1]))

"""The one suite that every reader must pass."""

import os
import pickle
import shutil
import tempfile
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import voxfeed as vf
from voxfeed.errors import VoxfeedError
from voxfeed.formats.opening import open_reader
from voxfeed.formats.reader import Options
from voxfeed.formats.sources import is_path
from voxfeed.util.windows import cells, size_of, whole

# Python objects, offsets and stream buffers, which no reader counts.
SLACK = 96 * 1024


def fill(reader, window):
    out = np.full(size_of(window), 113, reader.header.dtype)
    reader.fill(window, out)
    return out


def read_all(reader):
    """The whole (C, Z, Y, X) array, unit by unit where there is a unit."""
    header = reader.header
    result = np.empty(header.shape, header.dtype)
    for window in cells(whole(header.shape), header.unit or header.shape):
        result[window] = fill(reader, window)
    return result


def check_reader(source, expected, **options):
    """Checks what `source` opens as against the (C, Z, Y, X) array `expected`, and returns the reader.

    Values must be equal; where the reader gives floats of another dtype than `expected`, within float32 rounding.
    """
    reader = open_reader(source, Options(**options))
    header = reader.header
    assert header.shape == expected.shape
    assert header.dtype.isnative and header.dtype.kind in "iuf"
    assert len(header.spacing) == 3 and header.meta["format"]
    assert header.shape[1] == 1 or not header.planar
    values = read_all(reader)
    if header.dtype.kind == "f" and header.dtype != expected.dtype.newbyteorder("="):
        largest = np.abs(expected[np.isfinite(expected)], dtype=float).max(initial=0)
        np.testing.assert_allclose(values, expected, rtol=1e-6, atol=1e-6 * largest)
    else:
        np.testing.assert_array_equal(values, expected)

    windows = _windows_to_fill(header)
    with ThreadPoolExecutor(4) as pool:
        for window, part in zip(windows, pool.map(lambda window: fill(reader, window), windows), strict=True):
            np.testing.assert_array_equal(part, values[window])
    _check_scratch(reader, windows[0])
    _check_volume(source, values, header.planar, options)
    if reader.files:
        pickled = pickle.dumps(reader)
        assert len(pickled) < 8192 + 512 * len(reader.files) + values.nbytes // 100
        np.testing.assert_array_equal(read_all(pickle.loads(pickled)), values)
        _check_truncation(source, reader, values, Options(**options))
    return reader


def random_windows(shape, count):
    rng = np.random.default_rng(0)
    return [tuple(slice(*sorted(rng.choice(n + 1, 2, replace=False).tolist())) for n in shape) for _ in range(count)]


def _windows_to_fill(header):
    if header.unit is None:
        return [whole(header.shape), *random_windows(header.shape, 16)]
    units = list(cells(whole(header.shape), header.unit))
    return [units[0], *(units[i] for i in np.random.default_rng(0).integers(len(units), size=8))]


def _check_scratch(reader, window):
    out = fill(reader, window)
    tracemalloc.start()
    try:
        reader.fill(window, out)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak <= reader.header.scratch + SLACK, f"a fill took {peak} bytes and declares {reader.header.scratch}"


def _check_volume(source, values, planar, options):
    volume = vf.open(source, **options)
    values = values[:, 0] if planar else values
    assert (volume.shape, volume.dtype) == (values.shape, values.dtype)
    for window in [whole(values.shape), *random_windows(values.shape, 4)]:
        np.testing.assert_array_equal(volume[window], values[window])


def _check_truncation(source, reader, values, options):
    """A file cut before or after opening gives an error that names it; never other values."""
    victim = Path(max(reader.files, key=lambda file: file.size).path)
    for cut_first in (True, False):
        with tempfile.TemporaryDirectory() as folder:
            moved = _copy(source, reader, folder)
            copy = moved(source) if is_path(source) else [moved(path) for path in source]
            opened = None if cut_first else open_reader(copy, options)
            os.truncate(moved(victim), victim.stat().st_size // 2)
            try:
                found = read_all(opened or open_reader(copy, options))
            except VoxfeedError as error:
                assert victim.name in str(error) or (is_path(copy) and Path(copy).name in str(error))
                continue
            # The half that was lost may have held something else, such as another dataset.
            if not np.array_equal(found, values, equal_nan=True):
                pytest.fail(f"{victim.name} was truncated and gave other values without an error")


def _copy(source, reader, folder):
    """Copies the source and the files that it refers to, and returns the function that maps their paths."""
    named = [os.path.abspath(path) for path in ([source] if is_path(source) else source)]
    paths = named + [file.path for file in reader.files]
    root = os.path.commonpath([os.path.dirname(path) for path in paths])

    def moved(path):
        return os.path.join(folder, os.path.relpath(path, root))

    for path in named:
        paths += [os.path.join(inner, name) for inner, _, names in os.walk(path) for name in names]
    for path in filter(os.path.isfile, set(paths)):
        os.makedirs(os.path.dirname(moved(path)), exist_ok=True)
        shutil.copyfile(path, moved(path))
    return moved

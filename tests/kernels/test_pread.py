import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import voxfeed as vf
from voxfeed import kernels
from voxfeed.io import files, raw

SHAPE = (5, 1100, 700)  # 15 MB, so that windows cross several maps and batches of pieces


@pytest.fixture(scope="module", params=["pread", "mapped", "portable"])
def way(request):
    """Forces one way of reading, with none to fall back on."""
    if request.param != "portable" and not kernels.pread.AVAILABLE:
        pytest.skip("the compiled reader needs Linux")
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "portable":
            patch.setattr(kernels.pread, "AVAILABLE", False)
        else:
            start = raw._FileTable.__init__

            def with_timings(table, files):
                start(table, files)
                table._memory[:24].view(np.int64)[:] = (1 << 50, 0, 1) if request.param == "mapped" else (0, 1 << 50, 1)

            patch.setattr(raw._FileTable, "__init__", with_timings)
        yield request.param


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    path = tmp_path_factory.mktemp("raw") / "volume.npy"
    np.save(path, np.arange(np.prod(SHAPE), dtype=">u4").reshape(SHAPE))
    return path, np.load(path)


spans = [
    st.lists(st.integers(0, n), min_size=2, max_size=2, unique=True).map(lambda e: slice(*sorted(e))) for n in SHAPE
]


@given(st.tuples(*spans))
def test_each_way_reads_the_window(way, stored, window):
    with pytest.MonkeyPatch.context() as patch:
        if way != "portable":
            patch.setattr(raw._FileTable, "_read_portably", None)
        assert np.array_equal(vf.open(stored[0])[(0, *window)], stored[1][window])


@pytest.mark.parametrize("fault", ["truncated", "changed", "no such file"])
def test_a_file_that_changes_is_an_error_and_not_a_crash(way, tmp_path, fault):
    path = tmp_path / "volume.npy"
    np.save(path, np.ones(SHAPE, np.uint16))
    volume = vf.open(path)
    if fault == "truncated":
        os.truncate(path, 5000)
    elif fault == "changed":
        np.save(path, np.zeros(SHAPE, np.uint16))
        os.utime(path, (1, 1))
    else:
        path.unlink()
    with pytest.raises(vf.VoxfeedError, match=f"volume.npy.*{fault}"):
        volume[0, 2:4, :, 10:20]


@pytest.mark.parametrize("place", [0, 63, 64, 150])
def test_paths_are_absent_only_if_every_one_is(way, tmp_path, place):
    paths = [str(tmp_path / f"é/{number}") for number in range(151)]
    assert files.are_absent(paths) and files.are_absent([])
    (tmp_path / "é").mkdir()
    (tmp_path / f"é/{place}").touch()
    assert not files.are_absent(paths) and files.are_absent(paths[:place] + paths[place + 1 :])

import json
import multiprocessing
import zlib

import h5py
import numpy as np
import psutil
import pytest

from tests.formats.conformance import check_reader, read_all
from tests.formats.samples import noise, opened, refusal

VOLUME = noise((20, 70, 90)) >> 6


def save(path, array=VOLUME, attrs=(), userblock_size=None, **storage):
    with h5py.File(path, "w", userblock_size=userblock_size) as file:
        file.create_dataset("scan/data", data=array, **storage).attrs.update(attrs)
    return path


@pytest.mark.parametrize("dtype", ["u1", ">i2", "f8"])
@pytest.mark.parametrize(
    "storage",
    [
        {},
        {"chunks": (7, 32, 32)},
        {"chunks": (7, 32, 32), "compression": "gzip", "shuffle": True, "fletcher32": True},
        {"chunks": (7, 32, 32), "compression": "lzf", "shuffle": True},
        {"chunks": (7, 32, 32), "compression": "szip"},
        {"chunks": (32, 64, 64), "compression": "gzip", "maxshape": (None, None, None)},
    ],
    ids=["contiguous", "chunked", "gzip", "lzf", "szip", "growing"],
)
def test_layouts_and_filters(tmp_path, dtype, storage):
    array = VOLUME.astype(dtype)
    header = check_reader(save(tmp_path / "a.h5", array, **storage), array[None]).header
    assert (header.unit is None) == (not storage)


@pytest.mark.parametrize("storage", [{}, {"compression": "gzip"}])
@pytest.mark.parametrize("block", [512, 8192])
def test_user_blocks_and_bool(tmp_path, block, storage):
    mask = VOLUME > 500
    check_reader(save(tmp_path / "a.bin", mask, userblock_size=block, **storage), mask[None].astype("u1"))


@pytest.mark.parametrize("chunks", [None, (4, 16, 16)])
def test_what_was_never_written_holds_the_fill_value(tmp_path, chunks):
    expected = np.full((1, 8, 40, 40), 9, "i2")
    with h5py.File(path := tmp_path / "a.h5", "w", userblock_size=512) as file:
        dataset = file.create_dataset("a", (8, 40, 40), "i2", chunks=chunks, fillvalue=9)
        if chunks:
            dataset[5, :3] = expected[0, 5, :3] = 1
    check_reader(path, expected)


def test_twelve_bit_integers_are_converted(tmp_path):
    kind = h5py.h5t.STD_I16LE.copy()
    kind.set_precision(12)
    kind.set_offset(2)
    array = noise((40, 50), "i1")
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        h5py.Dataset(h5py.h5d.create(file.id, b"a", kind, h5py.h5s.create_simple(array.shape)))[...] = array
    check_reader(path, array[None, None])


def test_one_image_among_other_things_needs_no_key(tmp_path):
    with h5py.File(path := save(tmp_path / "a.mat", userblock_size=512), "a") as file:
        file.update({"affine": np.eye(4), "times": np.ones((1, 99)), "name": "x", "#refs#/a": VOLUME})
        file.update({"alias": h5py.SoftLink("/scan/data"), "broken": h5py.SoftLink("/nothing")})
    with open(path, "r+b") as stream:
        stream.write(b"MATLAB 7.3 MAT-file")
    check_reader(path, VOLUME[None])
    check_reader(path, np.eye(4)[None, None], key="affine")


def test_two_images_need_a_key(tmp_path):
    with h5py.File(path := save(tmp_path / "a.h5"), "a") as file:
        file["label"], file["name"] = VOLUME // 2, np.full((3, 3), b"x")
    refusal(path, "'label', 'scan/data'.*key=")
    refusal(path, "'raw'.*'label', 'scan/data'", key="raw")
    refusal(path, "Only integers and floats", key="name")
    check_reader(path, VOLUME[None] // 2, key="/label")
    check_reader(path, VOLUME[None], key="scan")


@pytest.mark.parametrize("chunks", [None, (4, 32, 32, 2)])
@pytest.mark.parametrize(
    ("attrs", "axes"),
    [
        ({"axistags": json.dumps({"axes": [{"key": key} for key in "zyxc"]})}, None),
        ({"DIMENSION_LABELS": list("zyxc")}, None),
        ({}, "ZYXC"),
    ],
)
def test_named_axes_and_spacing(tmp_path, attrs, axes, chunks):
    array = noise((5, 40, 50, 3))
    path = save(tmp_path / "a.h5", array, attrs | {"element_size_um": np.float32([2, 0.15, 0.25])}, chunks=chunks)
    assert check_reader(path, np.moveaxis(array, -1, 0), axes=axes).header.spacing == (2, 0.15, 0.25)


def test_links_and_virtual_datasets(tmp_path):
    part = save(tmp_path / "part.h5")
    layout = h5py.VirtualLayout((2, *VOLUME.shape), VOLUME.dtype)
    layout[0] = layout[1] = h5py.VirtualSource("part.h5", "scan/data", VOLUME.shape)
    with h5py.File(path := tmp_path / "master.h5", "w") as file:
        file["linked"] = h5py.ExternalLink("part.h5", "scan/data")
        file.create_virtual_dataset("virtual", layout)
    check_reader(path, VOLUME[None], key="linked")
    check_reader(path, np.stack([VOLUME, VOLUME]), key="virtual")
    part.unlink()
    refusal(path, "part.h5.*missing", key="virtual")


@pytest.mark.parametrize(("size", "cause"), [(10**7, "past its declared size"), (10, "10 bytes where 256")])
def test_a_chunk_of_the_wrong_size_is_refused(tmp_path, size, cause):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("a", (16, 16), "u1", chunks=(16, 16), compression="gzip")
        dataset.id.write_direct_chunk((0, 0), zlib.compress(bytes(size)))
    refusal(path, cause)


def test_a_wrong_checksum_and_an_unknown_filter_are_refused(tmp_path):
    path = save(tmp_path / "flipped.h5", chunks=VOLUME.shape, fletcher32=True)
    path.write_bytes(path.read_bytes().replace(VOLUME[3, 3].tobytes(), VOLUME[4, 4].tobytes()))
    refusal(path, "checksum")
    with h5py.File(path := tmp_path / "plugin.h5", "w") as file:
        dataset = file.create_dataset(
            "a", (16, 16), "u1", chunks=(16, 16), compression=32001, allow_unknown_filter=True
        )
        dataset.id.write_direct_chunk((0, 0), b"not blosc")
    refusal(path, "hdf5plugin|cannot be read")


def test_nothing_is_held_between_reads(tmp_path):
    before = psutil.Process().num_fds()
    readers = [opened(save(tmp_path / f"{n}.h5", VOLUME[:2] + n, chunks=True)) for n in range(40)]
    assert [read_all(reader).min() for reader in readers] == list(range(40))
    assert psutil.Process().num_fds() <= before
    with h5py.File(path := tmp_path / "39.h5", "r"):
        assert read_all(opened(path)).min() == 39
    with h5py.File(path, "a"):
        refusal(path, "open for writing")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_reading_goes_on_after_a_fork(tmp_path):
    reader = opened(save(tmp_path / "a.h5", chunks=(4, 16, 16), compression="gzip"))
    read_all(reader)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        for values in pool.map(read_all, [reader] * 4):
            np.testing.assert_array_equal(values[0], VOLUME)


def test_minc_is_not_taken_for_its_unscaled_numbers():
    from nibabel.testing import data_path

    path = data_path / "small.mnc"
    refusal(path, "is a MINC file")
    with h5py.File(path) as handle:
        stored = handle["minc-2.0/image/0/image"][:]
    np.testing.assert_array_equal(read_all(opened(path, key="minc-2.0/image/0/image"))[0], stored)

import struct

import mrcfile
import numpy as np
import pytest

from tests.formats.conformance import check_reader
from tests.formats.samples import assert_geometry_is_itks, noise, opened, refusal

VOLUME = noise((6, 20, 30), "int16")


def save(path, array=VOLUME, compression=None, **fields):
    with mrcfile.new(path, array, compression=compression) as mrc:
        mrc.set_extended_header(np.arange(33, dtype=np.uint8))
        mrc.voxel_size = (1.5, 2.5, 3.5)
        for field, value in fields.items():
            mrc.header[field] = value
    return path


def overwrite(path, offset, data):
    with open(path, "r+b") as stream:
        stream.seek(offset)
        stream.write(data)


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("dtype", ["i1", "i2", ">i2", "u2", "f2", "f4", ">f4"])
def test_modes_and_byte_orders(tmp_path, dtype, compression):
    array = noise((6, 20, 30), dtype)
    header = check_reader(save(tmp_path / "a.mrc", array, compression), array[None]).header
    assert header.dtype == array.dtype.newbyteorder("=") and header.spacing == (3.5, 2.5, 1.5)


@pytest.mark.parametrize("shape", [(20, 30), (2, 6, 20, 30)])
def test_an_image_and_a_stack_of_volumes(tmp_path, shape):
    array = noise(shape)
    assert check_reader(save(tmp_path / "a.mrc", array), np.array(array, ndmin=4)).header.planar == (len(shape) == 2)


def test_geometry_agrees_with_itk(tmp_path):
    path = save(tmp_path / "a.mrc", origin=(10, -20, 30))
    assert_geometry_is_itks(opened(path).header, path)


def test_permuted_axes_in_an_oblique_cell(tmp_path):
    header = opened(save(tmp_path / "a.map", mapc=3, mapr=1, maps=2, cellb=(90, 120, 90))).header
    np.testing.assert_allclose(header.spacing, (2.5, 1.5, 3.5))
    steps = [[3.5 / 2, 0, 3.5 * 3**0.5 / 2], [-1.5, 0, 0], [0, -2.5, 0]]
    np.testing.assert_allclose(header.affine[:3, :3].T, steps, atol=1e-6)


@pytest.mark.parametrize(("flags", "dtype"), [(0, "u1"), (1, "i1")])
def test_imod_says_whether_bytes_are_signed(tmp_path, flags, dtype):
    array = noise((6, 20, 30), "i1")
    overwrite(path := save(tmp_path / "a.rec", array), 152, struct.pack("<2i", 1146047817, flags))
    check_reader(path, array.view(dtype)[None])


@pytest.mark.parametrize("dtype", ["<i2", ">i2"])
def test_an_old_file_without_mark_stamp_or_cell(tmp_path, dtype):
    overwrite(path := save(tmp_path / "old", VOLUME.astype(dtype), cella=(0, 0, 0)), 208, bytes(8))
    assert check_reader(path, VOLUME[None]).header.spacing == (1, 1, 1)


def test_rgb(tmp_path):
    array = noise((6, 20, 30), "i1")
    path = save(tmp_path / "a.mrc", array, nx=10, mode=16)
    check_reader(path, np.moveaxis(array.view("u1").reshape(6, 20, 10, 3), -1, 0))


def test_refusals(tmp_path):
    refusal(save(tmp_path / "waves.mrc", VOLUME.astype("c8")), "complex")
    refusal(save(tmp_path / "vast.mrc", nx=90000, ny=90000), "truncated")
    refusal(save(tmp_path / "vast.mrc.gz", compression="gzip", nx=90000, ny=90000), "could hold")
    refusal(save(tmp_path / "long.mrc.gz", compression="gzip", ny=2), "past the size")

"""Damage that would hang or fill memory without a check of its own. Random mutations meet these too seldom."""

import io
import math
import re
import struct

import nibabel
import numpy as np
import pytest
import tifffile

import voxfeed as vf
from tests.fuzz.samples import copy_of


def text(pattern, new):
    def edit(data):
        assert re.search(pattern, data)
        return re.sub(pattern, new, data, count=1)

    return edit


def card(name, value):
    return text(re.escape(f"{name:8}= ".encode()) + rb".{20}", f"{name:8}= {value:20}".encode())


def after(mark, skip, new):
    def edit(data):
        at = data.index(mark) + skip
        return data[:at] + new + data[at + len(new) :]

    return edit


def tag(name, value):
    def edit(data):
        with tifffile.TiffFile(stream := io.BytesIO(data)) as tiff:
            found = tiff.pages.first.tags[name]
            found.overwrite(value(found.value) if callable(value) else value, dtype=None if callable(value) else 4)
        return stream.getvalue()

    return edit


def described(old, new):
    return tag("ImageDescription", lambda description: description.replace(old, new))


SIDES = struct.pack(">HH", 20_000, 20_000)
LONG_SIDES = struct.pack(">II", 15_000, 15_000)
FOUND = {
    "vast TFIELDS": ("rice.fits", card("TFIELDS", 10**12)),
    "HCOMPRESS size": ("hcompress.fits", after(b"\xdd\x99", 2, LONG_SIDES)),
    "vast shape": ("raw.tif", described("[5,", "[500000000,")),
    "vast ImageJ": ("imagej.tif", described("=5", "=500000000")),
    "vast OME": ("one.ome.tif", described('SizeZ="5"', 'SizeZ="500000000"')),
    "vast OME count": ("one.ome.tif", described('PlaneCount="5"', 'PlaneCount="500000000"')),
    "Parquet levels": ("rows.parquet", text(rb"5(\x02\x18\x04rows)", rb"4\1")),
    "vast tile": ("tiles.tif", tag("TileWidth", 2**31)),
    "JPEG tile": ("jpeg.tif", after(b"\xff\xc0\0\x11", 5, SIDES)),
    "JPEG 2000 strip": ("jpeg2000.tif", after(b"\xff\x4f\xff\x51", 8, LONG_SIDES + bytes(8) + LONG_SIDES)),
}


@pytest.mark.parametrize("case", FOUND)
def test_is_refused(samples, child, tmp_path, case):
    name, edit = FOUND[case]
    path, _ = copy_of(samples, name, tmp_path / "copy")
    assert child.read(path, {}, trusted=True) == ("read", "")
    path.write_bytes(edit(path.read_bytes()))
    kind, detail = child.read(path, {})
    assert kind == "refused", detail


def test_a_volume_that_is_marked_as_planar_keeps_its_slices(samples, tmp_path):
    path, _ = copy_of(samples, "saved.ome.zarr", tmp_path / "copy")
    attributes = path / "0" / ".zattrs"
    attributes.write_bytes(text(rb'("planar": *)false', rb"\1true")(attributes.read_bytes()))
    assert vf.open(path).read().shape == (1, 2, 18, 20)


def test_geometry_that_is_not_finite_is_dropped(samples, tmp_path):
    path, _ = copy_of(samples, "one.nii", tmp_path / "copy")
    expected = nibabel.load(path).get_fdata().T[None]
    path.write_bytes(after(b"", 280, struct.pack("<f", math.nan))(path.read_bytes()))
    with pytest.warns(vf.VoxfeedWarning, match=r"one\.nii: its geometry is damaged"):
        volume = vf.open(path)
    assert (volume.affine, volume.spacing) == (None, (2.5, 0.75, 0.5))
    np.testing.assert_array_equal(volume.read(), expected)

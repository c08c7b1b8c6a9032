import zlib

import numpy as np
import pytest
import SimpleITK

from tests.formats.conformance import check_reader
from tests.formats.samples import assert_geometry_is_itks, noise, oblique_itk_image, opened, refusal

VOLUME = noise((6, 20, 30))


def save(path, lines, data=b"", sizes="30 20 6"):
    fields = ["Comment = made by hand", "NDims = 3", f"DimSize = {sizes}", "ElementType = MET_USHORT"]
    path.write_bytes("\r\n".join([*fields, *lines, ""]).encode() + data)
    return path


@pytest.mark.parametrize(("suffix", "compress"), [("mha", False), ("mha", True), ("mhd", False), ("mhd", True)])
@pytest.mark.parametrize(
    ("shape", "vector", "dtype"),
    [((6, 20, 30), 0, "i8"), ((20, 30), 0, "i1"), ((6, 20, 30, 3), 1, "f4"), ((2, 6, 20, 30), 0, "u4")],
)
def test_what_itk_writes(tmp_path, shape, vector, dtype, suffix, compress):
    array, path = noise(shape, dtype), tmp_path / f"a.{suffix}"
    SimpleITK.WriteImage(oblique_itk_image(array, bool(vector)), path, compress)
    header = check_reader(path, np.moveaxis(array, -1, 0) if vector else np.array(array, ndmin=4)).header
    assert header.dtype == array.dtype and header.planar == (len(shape) == 2)
    assert_geometry_is_itks(header, path)


@pytest.mark.parametrize(
    ("lines", "data"),
    [
        (["ElementByteOrderMSB = True"], VOLUME.astype(">u2").tobytes()),
        (["BinaryDataByteOrderMSB = True", "CompressedData = True"], zlib.compress(VOLUME.astype(">u2"))),
        (["HeaderSize = 7", "Position = 1 2 3", "ElementSize = 2 3 4"], b"1234567" + VOLUME.tobytes()),
        (["HeaderSize = -1", "Orientation = 0 1 0 -1 0 0 0 0 1"], b"12345" + VOLUME.tobytes()),
        (["BinaryData = False"], " ".join(map(str, VOLUME.ravel())).encode() + b"\n"),
    ],
    ids=["big-endian", "big-endian zlib", "header size", "from the end", "text"],
)
def test_headers_written_by_hand(tmp_path, lines, data):
    (tmp_path / "my data.raw").write_bytes(data)
    path = save(tmp_path / "a.mhd", [*lines, "ElementDataFile = my data.raw"])
    np.testing.assert_array_equal(SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(path)), VOLUME)
    assert_geometry_is_itks(check_reader(path, VOLUME[None]).header, path)


@pytest.mark.parametrize("names", ["s%02d.raw 1 6 1", "LIST 2D\n" + "\n".join(f"s0{n}.raw" for n in range(1, 7))])
def test_slices_in_their_own_files(tmp_path, names):
    for number, plane in enumerate(VOLUME, 1):
        (tmp_path / f"s{number:02d}.raw").write_bytes(b"abc" + plane.tobytes())
    check_reader(save(tmp_path / "a.mhd", ["HeaderSize = -1", f"ElementDataFile = {names}"]), VOLUME[None])


@pytest.mark.parametrize(
    ("lines", "data", "sizes", "cause"),
    [
        ([], b"x", "90000 90000 90000", "truncated"),
        (["HeaderSize = -1"], b"x" * 15, "2 2 2", "truncated"),
        (["CompressedData = True"], zlib.compress(b"x"), "90000 90000 90000", "could hold"),
        (["CompressedData = True"], zlib.compress(bytes(10**6)), "2 2 2", "past the size"),
        (["ElementType = MET_STRING"], b"", "2 2 2", "MET_STRING"),
        (["Offset = 1 2"], bytes(16), "2 2 2", "Offset has 2"),
        ([], bytes(16), "2 2", "NDims"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(tmp_path, lines, data, sizes, cause):
    refusal(save(tmp_path / "bad.mha", [*lines, "ElementDataFile = LOCAL"], data, sizes), cause)


def test_corpus_geometry(corpus):
    for path in sorted((corpus / "mha").glob("*.mha")):
        assert_geometry_is_itks(opened(path).header, path)

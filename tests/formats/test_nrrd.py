import bz2
import gzip

import nrrd
import numpy as np
import pytest
import SimpleITK

from tests.formats.conformance import check_reader
from tests.formats.samples import assert_geometry_is_itks, noise, oblique_itk_image, opened, refusal

VOLUME = noise((6, 20, 30))


def save(path, lines, data=b"", sizes="30 20 6", newline="\n"):
    fields = ["NRRD0005", "type: unsigned short", f"dimension: {len(sizes.split())}", f"sizes: {sizes}"]
    path.write_bytes(newline.join([*fields, "endian: little", *lines, "", ""]).encode() + data)
    return path


@pytest.mark.parametrize("encoding", ["raw", "gzip", "bzip2", "ascii"])
@pytest.mark.parametrize(("dtype", "suffix"), [("i1", "nrrd"), (">i2", "nhdr"), ("u8", "nrrd"), (">f4", "nrrd")])
def test_what_pynrrd_writes(tmp_path, encoding, dtype, suffix):
    array, path = noise((6, 20, 30), dtype), tmp_path / f"a.{suffix}"
    array = array >> 12 if (dtype, encoding) == ("u8", "ascii") else array  # pynrrd prints 17 digits
    nrrd.write(str(path), array, {"encoding": encoding}, index_order="C")
    header = check_reader(path, array[None]).header
    assert header.dtype == array.dtype.newbyteorder("=") and header.affine is None
    assert (header.unit is None) == (encoding == "raw")


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize(
    ("shape", "vector"), [((6, 20, 30), 0), ((20, 30), 0), ((6, 200, 300, 3), 1), ((20, 30, 3), 1)]
)
def test_what_itk_writes(tmp_path, shape, vector, compress):
    array, path = noise(shape), tmp_path / "a.nrrd"
    SimpleITK.WriteImage(oblique_itk_image(array, bool(vector)), path, compress)
    expected = np.moveaxis(array, -1, 0) if vector else array[None]
    header = check_reader(path, expected if expected.ndim == 4 else expected[:, None]).header
    assert header.planar == (expected.ndim == 3)
    assert_geometry_is_itks(header, path)


@pytest.mark.parametrize(
    "lines",
    [
        *(
            [f"space: {space}", "space directions: (0,2,0) (-1,0,0.5) (0,0,3)", "space origin: (4,5,6)"]
            for space in ("RAS", "left-anterior-superior", "LPS", "scanner-xyz", "right-anterior-superior")
        ),
        ["spacings: 0.5 2 3"],
        ["spacings: 0.5 -2 3", "axis mins: 1 2 3", "centerings: cell node cell"],
    ],
)
def test_geometry_agrees_with_itk(tmp_path, lines):
    path = save(tmp_path / "a.nrrd", ["encoding: raw", *lines], VOLUME.tobytes())
    assert_geometry_is_itks(opened(path).header, path)


@pytest.mark.parametrize("position", range(4))
def test_a_list_axis_goes_to_c_wherever_it_lies(tmp_path, position):
    array = noise((2, 6, 20, 30))
    stored = np.moveaxis(array, 0, 3 - position)
    directions = ["(1,0,0)", "(0,2,0)", "(0,0,3)"]
    directions.insert(position, "none")
    lines = ["encoding: gzip", "space: RAS", f"space directions: {' '.join(directions)}"]
    path = save(tmp_path / "a.nrrd", lines, gzip.compress(stored.tobytes()), " ".join(map(str, stored.shape[::-1])))
    assert check_reader(path, array).header.spacing == (3, 2, 1)


@pytest.mark.parametrize(
    ("lines", "data"),
    [
        (["encoding: raw", "line skip: 2", "byte skip: 3"], b"one\ntwo\nabc" + VOLUME.tobytes()),
        (["encoding: raw", "byteskip: -1"], b"anything" + VOLUME.tobytes()),
        (["encoding: gz", "lineskip: 1", "byte skip: 3"], b"one\n" + gzip.compress(b"abc" + VOLUME.tobytes())),
        (["encoding: bz2", "byte skip: 3"], bz2.compress(b"abc" + VOLUME.tobytes())),
        (["encoding: raw", "# a: b", "sizes:=mine", "note:=1", "note:=2"], VOLUME.tobytes()),
    ],
    ids=["skips", "from the end", "gzip", "bzip2", "own pairs"],
)
def test_skips_and_windows_line_ends(tmp_path, lines, data):
    check_reader(save(tmp_path / "a.nrrd", lines, data, newline="\r\n"), VOLUME[None])


@pytest.mark.parametrize("encoding", ["raw", "gzip"])
@pytest.mark.parametrize(("names", "count"), [("é %02d.raw 0 5 1", 6), ("LIST 3\né 00.raw\né 01.raw", 2)])
def test_several_data_files(tmp_path, encoding, names, count):
    for number, part in enumerate(np.split(VOLUME, count)):
        (tmp_path / f"é {number:02d}.raw").write_bytes(
            part.tobytes() if encoding == "raw" else gzip.compress(part.tobytes())
        )
    check_reader(save(tmp_path / "a.nhdr", [f"encoding: {encoding}", f"data file: {names}"]), VOLUME[None])


def test_long_text_keeps_numbers_that_straddle_reads(tmp_path):
    array = noise((6, 100, 100))
    text = ", ".join(map(str, array.ravel())).encode()
    check_reader(save(tmp_path / "a.nrrd", ["encoding: text"], text, "100 100 6"), array[None])


@pytest.mark.parametrize(
    ("lines", "data", "sizes", "cause"),
    [
        (["encoding: raw"], b"x" * 64, "90000 90000 90000", "truncated"),
        (["encoding: gzip"], gzip.compress(b"x"), "90000 90000 90000", "could hold"),
        (["encoding: bzip2"], bz2.compress(b"x"), "90000 90000 90000", "could hold"),
        (["encoding: text"], b"1 2 3", "90000 90000 90000", "truncated"),
        (["encoding: gzip"], gzip.compress(bytes(10**6)), "2 2 2", "past the size"),
        (["encoding: bzip2"], bz2.compress(bytes(10**6)), "2 2 2", "past the size"),
        (["encoding: text"], b"1 2 3 4 5", "2 2", "past the size"),
        (["encoding: text"], b"1 2 3 70000", "2 2", "out of bounds"),
        (["encoding: hex"], b"00" * 8, "2 2", "raw or gzip"),
        (["encoding: raw"], b"", "2 -2", "empty"),
        (["encoding: raw", "data file: gone.raw"], b"", "2 2", "gone.raw.*missing"),
        (["encoding: raw", "data file: gone%d 1 99999999999 1"], b"", "2 2", "gone1.*missing"),
        (["encoding: raw", "data file: LIST"], b"", "2 2", "0 data files"),
        ([], b"", "2 2", "lacks encoding"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(tmp_path, lines, data, sizes, cause):
    refusal(save(tmp_path / "bad.nrrd", lines, data, sizes), cause)


def test_corpus_geometry(corpus):
    for path in sorted((corpus / "nrrd").glob("*.n*")):
        assert_geometry_is_itks(opened(path).header, path)

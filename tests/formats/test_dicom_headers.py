"""The header parser against pydicom, and the index on disk."""

import io
import os
import struct
import subprocess
import sys

import numpy as np
import pydicom
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import uid

from tests.formats.conformance import check_reader, read_all
from tests.formats.dicom_files import PATIENT, SERIES, image, item, noise, save, write, write_series
from voxfeed.errors import ReadError, VoxfeedWarning
from voxfeed.formats.dicom import elements, reader
from voxfeed.formats.opening import open_reader
from voxfeed.formats.reader import Options
from voxfeed.io.files import File

SYNTAXES = [uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian, uid.ExplicitVRBigEndian]


def read(source, **options):
    return read_all(open_reader(source, Options(**options)))


def _sequence_item(children, undefined, undefined_sequence, size):
    """Holds elements that must not be taken for the image's own, and bytes that look like delimiters."""
    inner = item(Rows=3, RescaleSlope=7, ReferencedImageSequence=children)
    inner.add_new("PixelData", "OB", b"\xfe\xff\xdd\xe0\0\0\0\0" * size)
    inner.is_undefined_length_sequence_item = undefined
    inner["ReferencedImageSequence"].is_undefined_length = undefined_sequence
    return inner


def _items(children):
    return st.lists(
        st.builds(_sequence_item, children, st.booleans(), st.booleans(), st.sampled_from([0, 1, 3000])), max_size=2
    )


@settings(max_examples=60)
@given(
    syntax=st.sampled_from(SYNTAXES),
    items=st.recursive(st.just([]), _items, max_leaves=4),
    undefined=st.booleans(),
    private=st.lists(st.tuples(st.sampled_from([0x9, 0x19, 0x29]), st.binary(max_size=300)), max_size=5),
)
def test_elements_are_those_that_pydicom_finds(tmp_path_factory, syntax, items, undefined, private):
    group = item(PlanePositionSequence=[item(ImagePositionPatient=[1, 2, 3])], ReferencedImageSequence=items)
    dataset = image(noise((4, 4)), syntax, IconImageSequence=items, SharedFunctionalGroupsSequence=[group])
    dataset["IconImageSequence"].is_undefined_length = undefined
    dataset["SharedFunctionalGroupsSequence"].is_undefined_length = undefined
    for number, (private_group, value) in enumerate(private):
        dataset.private_block(private_group, "maker", create=True).add_new(number, "OB", value)
    path = save(tmp_path_factory.mktemp("header") / "a.dcm", dataset)
    with open(path, "rb") as stream, pytest.MonkeyPatch.context() as patch:
        patch.delattr(elements, "_ask_pydicom")
        found = elements.read_elements(File.at(path), stream)
    oracle = pydicom.dcmread(path)
    pixels = oracle.get_item("PixelData")
    assert (found.pixels.offset, found.pixels.length) == (pixels.value_tell, pixels.length)
    assert {tag: value for tag, value in found.values.items() if tag >> 16 != 2} == elements.raw_values(oracle)


def test_pydicom_takes_a_file_that_breaks_the_rules(tmp_path):
    pixels = noise((12, 10))
    data = write(tmp_path / "a.dcm", pixels).read_bytes()
    at = data.index(b"\xe0\x7f\x10\x00")
    no_items = struct.pack("<HH2sHI", 0x29, 0x1010, b"OB", 0, 0xFFFFFFFF) + b"not items." + b"\xfe\xff\xdd\xe0\0\0\0\0"
    (tmp_path / "a.dcm").write_bytes(data[:at] + no_items + data[at:])
    check_reader(tmp_path / "a.dcm", pixels[None, None])


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_files_without_preamble_or_meta(tmp_path, syntax):
    volume = noise((2, 12, 10))
    for path in write_series(tmp_path, volume, name="IM{}", syntax=syntax):
        data = path.read_bytes()
        path.write_bytes(data[144 + int.from_bytes(data[140:144], "little") :])
    check_reader(tmp_path, volume[None])


@pytest.mark.parametrize("syntax", [*SYNTAXES[:2], uid.DeflatedExplicitVRLittleEndian, uid.RLELossless])
def test_an_end_slice_cut_anywhere_is_an_error(tmp_path, syntax):
    last = write_series(
        tmp_path, noise((2, 4, 4)), name="IM{}", syntax=SYNTAXES[1] if syntax.is_compressed else syntax
    )[-1]
    if syntax.is_compressed:
        dataset, stream = pydicom.dcmread(last), io.BytesIO()
        dataset.compress(syntax)
        dataset.save_as(stream)
        last.write_bytes(stream.getvalue())
    for size in range(last.stat().st_size - 6, -1, -2):
        os.truncate(last, size)
        with pytest.raises(ReadError, match=last.name):
            read(tmp_path)


def test_a_garbled_rescale_is_not_taken_for_none(tmp_path):
    path = write(tmp_path / "a.dcm", noise((4, 4)), RescaleSlope="2.25")
    path.write_bytes(path.read_bytes().replace(b"2.25", b"2.x5"))
    with pytest.raises(ReadError, match="RescaleSlope"):
        read(path)


@pytest.fixture
def index(tmp_path, monkeypatch):
    monkeypatch.setenv("VOXFEED_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "dicom"


def test_headers_are_parsed_once_and_warnings_repeat(tmp_path, index, monkeypatch):
    volume, folder = noise(), tmp_path / "Zebedee"
    write_series(folder, volume)
    write(folder / "scout", noise((6, 6)), ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    write_series(folder, volume[:2], name="other{}", SeriesInstanceUID="1.2.3", SeriesNumber=4)
    with pytest.raises(ReadError, match="2 DICOM series"):
        read(folder)
    monkeypatch.delattr(reader, "read_image")
    np.testing.assert_array_equal(read(folder, series=4)[0], volume[:2])
    for _ in range(2):
        with pytest.warns(VoxfeedWarning, match="localizer.*scout"):
            np.testing.assert_array_equal(read(folder, series=3)[0], volume)
        monkeypatch.setattr(reader, "arrange", None)
    stored = "".join([path.name + path.read_text() for path in index.iterdir()])
    assert stored and not any(detail in stored for detail in (PATIENT[:7], SERIES, "Knee"))


def test_the_index_follows_changed_added_and_removed_files(tmp_path, index):
    volume, folder = noise(), tmp_path / "series"
    paths = write_series(folder, volume, RescaleIntercept=0)
    read(folder)
    status = paths[0].stat()
    paths[0].write_bytes(paths[0].read_bytes().replace(b"DS\x04\x000.0 ", b"DS\x04\x007.0 "))
    os.utime(paths[0], ns=(status.st_atime_ns, status.st_mtime_ns + 1000))
    np.testing.assert_array_equal(read(folder)[0, 0], volume[0].astype(int) + 7)
    paths[0].rename(tmp_path / "aside")
    np.testing.assert_array_equal(read(folder)[0], volume[1:])
    (folder / "nested").mkdir()
    (tmp_path / "aside").rename(folder / "nested" / "back")
    assert read(folder).shape == (1, *volume.shape)


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data.replace(b"1.0", b"2.0")]
)
def test_a_damaged_index_is_rebuilt(tmp_path, index, damage):
    write_series(tmp_path / "series", noise())
    read(tmp_path / "series")
    (entry,) = index.iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(damage(whole))
    np.testing.assert_array_equal(read(tmp_path / "series")[0], noise())
    assert entry.read_bytes() == whole


def test_the_index_is_optional(tmp_path, index):
    index.parent.write_text("a file, so no folder can be made here")
    write_series(tmp_path / "series", noise())
    np.testing.assert_array_equal(read(tmp_path / "series")[0], noise())


def test_a_folder_of_pictures_is_declined_without_pydicom(tmp_path):
    for number in range(3):
        (tmp_path / f"{number}.png").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(200))
    write(tmp_path / "source" / "a.dcm", noise((4, 4)))
    code = (
        "import sys; from voxfeed.formats import dicom, reader, sources;"
        "print(dicom.DicomReader.open(sources.source_at(sys.argv[1]), reader.Options()), 'pydicom' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True).split() == ["None", "False"]

import os
import pickle
import struct
import threading

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import voxfeed as vf
from tests.formats.conformance import check_reader, read_all
from tests.platforms import skip_before
from voxfeed.errors import ReadError
from voxfeed.formats.opening import open_reader
from voxfeed.formats.reader import Options

GREY = {"photometric": "minisblack"}


def noise(*shape, dtype="uint16"):
    return np.random.default_rng(sum(shape)).integers(0, 2 if dtype == "bool" else 120, shape).astype(dtype)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "image.tif"


def patch_tag(path, name, value):
    with tifffile.TiffFile(path, mode="r+b") as tiff:
        tiff.pages[0].tags[name].overwrite(value)


@pytest.mark.parametrize(
    ("dtype", "written"),
    [
        ("uint16", {}),
        ("float64", {"byteorder": ">", "bigtiff": True}),
        ("float16", {"metadata": None, "rowsperstrip": 7}),
        ("int16", {"imagej": True, "truncate": True, "metadata": {"axes": "ZYX"}}),
        ("uint16", {"truncate": True}),
        ("uint16", {"tile": (16, 32)}),
        ("uint16", {"tile": (2, 16, 16), "volumetric": True, "compression": "zlib"}),
        ("uint8", {"volumetric": True}),
        ("int32", {"compression": "lzw", "predictor": True, "byteorder": ">", "rowsperstrip": 3}),
        ("float32", {"compression": "zstd", "predictor": True, "tile": (32, 16)}),
        ("uint8", {"compression": "packbits", "metadata": None}),
        ("uint16", {"compression": "lzma", "ome": True, "metadata": {"axes": "ZYX"}}),
        ("uint16", {"compression": "png"}),
        ("uint16", {"compression": "jpeg2000", "compressionargs": {"reversible": True}}),
        ("bool", {}),
        ("bool", {"compression": "zlib", "rowsperstrip": 5}),
    ],
)
def test_layouts(path, dtype, written):
    values = noise(9, 45, 70, dtype=dtype)
    tifffile.imwrite(path, values, **GREY, **written)
    reader = check_reader(path, values[None])
    assert reader.header.dtype == ("uint8" if dtype == "bool" else dtype)
    assert (reader.header.unit is None) == (dtype != "bool" and not {"compression", "tile"} & set(written))


@pytest.mark.parametrize("written", [{}, {"compression": "lzw"}, {"tile": (16, 16)}])
@pytest.mark.parametrize("planar", ["contig", "separate"])
def test_colour(path, planar, written):
    values = noise(3, 5, 40, 50, dtype="uint8")
    stored = values.transpose((1, 2, 3, 0) if planar == "contig" else (1, 0, 2, 3))
    tifffile.imwrite(path, stored, photometric="rgb", planarconfig=planar, **written)
    check_reader(path, values)


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from([1, 2, 3, 5, 18]), min_size=2, max_size=5),
    st.sampled_from([{}, {"compression": "zlib", "rowsperstrip": 2}, {"byteorder": ">"}]),
    st.randoms(use_true_random=False),
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_any_array_reads_back_under_any_axes(tmp_path_factory, shape, written, random):
    path = tmp_path_factory.mktemp("any") / "array.tif"
    values = noise(*shape)
    tifffile.imwrite(path, values, **written)
    letters = random.sample("TCZYX"[-len(shape) :], len(shape))
    order = [n for n, letter in enumerate(letters) if letter in "TC"] + [
        letters.index(a) for a in "ZYX" if a in letters
    ]
    ordered = values.transpose(order) if "Z" in letters else values.transpose(order)[None]
    reader = open_reader(path, Options(axes="".join(letters)))
    np.testing.assert_array_equal(read_all(reader), ordered.reshape(-1, *ordered.shape[-3:]))


def test_large_compressed_pages_are_cut_into_bands(path):
    values = noise(600, 1000)
    tifffile.imwrite(path, values, compression="zlib", rowsperstrip=1)
    threads = threading.active_count()
    reader = check_reader(path, values[None, None])
    assert reader.header.unit == (1, 1, 66, 1000) and reader.header.planar
    assert len(pickle.dumps(reader)) < 2000
    assert threading.active_count() == threads


def test_jpeg_tiles_and_fax_agree_with_libtiff(path):
    picture = Image.fromarray(noise(40, 50, 3, dtype="uint8"))
    for image, compression in [(picture, "jpeg"), (picture.convert("1"), "group4")]:
        if compression == "group4":
            skip_before("tifffile", "2026.3", "fax compression")
        image.save(path, compression=compression)
        with Image.open(path) as saved:
            check_reader(path, np.moveaxis(np.atleast_3d(np.array(saved) * 1), -1, 0)[:, None])


def test_hyperstack_joins_time_and_channels_and_has_spacing(path):
    values = noise(2, 4, 3, 20, 30)
    metadata = {"axes": "TZCYX", "spacing": 2.5, "unit": "um"}
    tifffile.imwrite(path, values, imagej=True, resolution=(4, 2), metadata=metadata)
    reader = check_reader(path, values.transpose(0, 2, 1, 3, 4).reshape(6, 4, 20, 30))
    assert reader.header.spacing == (2.5, 0.5, 0.25)


def test_imagej_past_4_gb(path):
    tifffile.imwrite(path, shape=(2, 1024, 2048), dtype="uint16", imagej=True, truncate=True, metadata={"axes": "ZYX"})
    with tifffile.TiffFile(path) as tiff:
        start = tiff.pages[0].dataoffsets[0]
    patch_tag(path, "ImageDescription", "ImageJ=1.54\nimages=1100\nslices=1100\n")
    with open(path, "r+b") as stream:
        stream.seek(start + 1100 * 2**22 - 2)
        stream.write(struct.pack("<H", 777))
    volume = vf.open(path)
    assert volume.shape == (1, 1100, 1024, 2048) and volume[0, -1, -1, -1] == 777
    os.truncate(path, 2**32)
    with pytest.raises(ReadError, match=r"image\.tif.*truncated"):
        vf.open(path)


def test_ome_pyramid_levels_and_spacing(path):
    values = noise(2, 3, 64, 96)
    sizes = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.25, "PhysicalSizeZ": 2000, "PhysicalSizeZUnit": "nm"}
    with tifffile.TiffWriter(path, ome=True) as tiff:
        tiff.write(values, subifds=1, tile=(32, 32), metadata={"axes": "CZYX", **sizes}, **GREY)
        tiff.write(values[..., ::2, ::2], subfiletype=1, tile=(32, 32), **GREY)
    assert check_reader(path, values).header.spacing == (2, 0.25, 0.5)
    assert check_reader(path, values[..., ::2, ::2], level=1).header.spacing == (2, 0.5, 1)
    with pytest.raises(ReadError, match=r"level=2.*0 to 1"):
        vf.open(path, level=2)


def test_printing_resolution_is_no_spacing(path):
    tifffile.imwrite(path, noise(8, 9), resolution=(300, 300))
    assert vf.open(path).spacing == (1, 1)


@pytest.mark.parametrize("metadata", [{}, None])
def test_appended_pages_are_one_stack_however_each_is_stored(path, metadata):
    values = noise(12, 20, 30)
    for z, plane in enumerate(values):
        written = {"compression": "zlib", "predictor": z == 4}
        tifffile.imwrite(path, plane, append=True, metadata=metadata, **written)
    check_reader(path, values[None])


def test_several_series_need_a_choice(path):
    image, mask = noise(5, 20, 30), noise(5, 20, 30) + 1
    with tifffile.TiffWriter(path, ome=True) as tiff:
        tiff.write(image, metadata={"axes": "ZYX", "Name": "cells", "PhysicalSizeX": 3})
        tiff.write(mask, metadata={"axes": "ZYX", "Name": "mask", "PhysicalSizeX": 4})
    for series in (None, 2, "nuclei"):
        with pytest.raises(ReadError, match=r"image\.tif.*'cells'.*'mask'.*series="):
            vf.open(path, series=series)
    assert check_reader(path, image[None], series=0).header.spacing[2] == 3
    assert check_reader(path, mask[None], series="mask").header.spacing[2] == 4


def test_a_page_of_another_size_is_not_dropped(path):
    for z in range(10):
        tifffile.imwrite(path, noise(20, 31 if z == 4 else 30), append=True, metadata=None)
    with pytest.raises(ReadError, match=r"\(9, 20, 30\).*\(20, 31\)"):
        vf.open(path)


@pytest.mark.parametrize("flag", [0, 1])
def test_thumbnail_is_ignored(path, flag):
    values = noise(5, 80, 90)
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(noise(10, 11, 3, dtype="uint8"), subfiletype=flag, metadata=None)
        tiff.write(values, metadata=None)
    check_reader(path, values[None])


def write_ome_set(folder, values, described_in=None):
    """One file a plane. The XML is in every file, or else in `described_in` only."""
    space = 'xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06"'
    depth, height, width = values.shape
    planes = "".join(
        f'<TiffData FirstZ="{z}" IFD="0"><UUID FileName="z{z}.ome.tif">urn:uuid:{z}</UUID></TiffData>'
        for z in range(depth)
    )
    image = (
        f'<Image ID="Image:0"><Pixels ID="Pixels:0" DimensionOrder="XYZCT" Type="uint16" SizeX="{width}" '
        f'SizeY="{height}" SizeZ="{depth}" SizeC="1" SizeT="1" PhysicalSizeZ="7">{planes}</Pixels></Image>'
    )
    for z, plane in enumerate(values):
        inner = image if described_in in (None, f"z{z}.ome.tif") else f'<BinaryOnly MetadataFile="{described_in}"/>'
        xml = f'<?xml version="1.0"?><OME {space} UUID="urn:uuid:{z}">{inner}</OME>'
        tifffile.imwrite(folder / f"z{z}.ome.tif", plane, description=xml, metadata=None, ome=False)
    if described_in == "set.companion.ome":
        (folder / described_in).write_text(f'<?xml version="1.0"?><OME {space} UUID="urn:uuid:c">{image}</OME>')


@pytest.mark.parametrize("described_in", [None, "z0.ome.tif", "set.companion.ome"])
def test_ome_set(tmp_path, described_in):
    values = noise(4, 20, 30)
    write_ome_set(tmp_path, values, described_in)
    check_reader(tmp_path, values[None])
    for source in (tmp_path, tmp_path / "z2.ome.tif", tmp_path / "*.tif"):
        volume = vf.open(source)
        np.testing.assert_array_equal(volume.read(), values[None])
        assert volume.spacing == (7, 1, 1)
    picked = [tmp_path / "z3.ome.tif", tmp_path / "z0.ome.tif"]
    np.testing.assert_array_equal(vf.open(picked).read()[0], values[[3, 0]])
    (tmp_path / "z1.ome.tif").unlink()
    with pytest.raises(ReadError, match=r"3 of the 4 planes.*z1\.ome\.tif is missing"):
        vf.open(tmp_path)


@pytest.mark.parametrize("description", ["ImageJ=1.54\nimages=9\nslices=9\n", '{"shape": [9, 20, 30]}'])
@pytest.mark.parametrize("compression", [None, "zlib"])
def test_description_copied_from_a_larger_stack(path, description, compression):
    values = noise(20, 30)
    written = {"description": description, "metadata": None, "compression": compression}
    tifffile.imwrite(path, values, **written)
    check_reader(path, values[None, None])
    # With several pages, it cannot be told from a file whose writer stopped.
    tifffile.imwrite(path, values + 1, append="force", metadata=None, compression=compression)
    with pytest.raises(ReadError, match="2 of the 9 planes"):
        vf.open(path)
    np.testing.assert_array_equal(vf.open([path]).read()[0], [values, values + 1])


@pytest.mark.parametrize(
    "written",
    [
        {},
        {"truncate": True},
        {"compression": "zlib"},
        {"compression": "lzw", "metadata": None, "rowsperstrip": 4},
        {"ome": True, "metadata": {"axes": "ZYX"}},
        {"imagej": True, "truncate": True, "metadata": {"axes": "ZYX"}},
    ],
)
def test_a_cut_anywhere_is_an_error_or_harmless(path, written):
    values = noise(5, 12, 20)
    tifffile.imwrite(path, values, **written)
    refused = 0
    for size in range(path.stat().st_size - 1, 0, -53):
        os.truncate(path, size)
        try:
            np.testing.assert_array_equal(read_all(open_reader(path, Options())), values[None])
        except ReadError as error:
            refused += "image.tif" in str(error)
    assert refused > 20


@pytest.mark.parametrize("compression", [None, "zlib", "lzw"])
def test_header_that_declares_too_much(path, compression):
    tifffile.imwrite(path, noise(20, 30), compression=compression, metadata=None)
    patch_tag(path, "ImageWidth", 2_000_000_000)
    with pytest.raises(ReadError, match=r"image\.tif.*declares"):
        vf.open(path)


@pytest.mark.parametrize("compression", ["zlib", "lzw", "lzma", "zstd", "packbits"])
def test_strip_that_inflates_past_its_size(path, compression):
    tifffile.imwrite(path, noise(20, 3000), compression=compression, metadata=None, rowsperstrip=20)
    patch_tag(path, "ImageWidth", 30)
    with pytest.raises(ReadError, match=r"image\.tif"):
        vf.open(path).read()


@pytest.mark.parametrize("compression", [None, "zlib", "lzw"])
def test_last_strip_padded_to_full_height(path, compression):
    values = noise(32, 30)
    tifffile.imwrite(path, values, compression=compression, metadata=None, rowsperstrip=16)
    patch_tag(path, "ImageLength", 20)
    check_reader(path, values[None, None, :20])


def test_tiles_left_out_of_a_sparse_file_are_empty(path):
    tile = noise(16, 16)
    tifffile.imwrite(path, iter([tile, None, None, tile]), shape=(32, 32), dtype="uint16", tile=(16, 16))
    check_reader(path, np.kron(np.eye(2, dtype="uint16"), tile)[None, None])


def test_complex_values_are_refused(path):
    tifffile.imwrite(path, noise(8, 9, dtype="complex64"))
    with pytest.raises(ReadError, match="complex64"):
        vf.open(path)


def test_tifffile_logs_for_its_own_users_only(tmp_path, caplog):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, noise(5, 20, 30))
    os.truncate(path, 3000)
    with pytest.raises(ReadError, match="truncated"):
        vf.open(path)
    assert not caplog.records
    with tifffile.TiffFile(path) as tiff:
        assert len(tiff.pages) == 1
    assert caplog.records


@pytest.mark.parametrize("mode", ["YCbCr", "LAB"])
def test_other_colour_spaces_do_not_pass_for_rgb(tmp_path, mode):
    Image.new(mode, (9, 8), (10, 20, 30)).save(tmp_path / "a.tif")
    assert vf.open(tmp_path / "a.tif").shape == (3, 8, 9)
    with pytest.raises(ReadError, match=r"a\.tif: channels= cannot convert"):
        vf.open(tmp_path / "a.tif", channels=3)

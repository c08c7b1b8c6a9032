"""Stored numbers to values: encodings, bits, rescale and colour."""

import struct
import tracemalloc
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import uid
from pydicom.encaps import encapsulate
from pydicom.pixels import apply_color_lut, apply_modality_lut, pack_bits

from tests.formats.conformance import check_reader, read_all
from tests.formats.dicom_files import image, item, noise, save, write, write_series
from tests.platforms import skip_before
from voxfeed.errors import ReadError
from voxfeed.formats.opening import open_reader
from voxfeed.formats.reader import Options

SAMPLES = Path(pydicom.__file__).parent / "data" / "test_files"


def read(source, **options):
    return read_all(open_reader(source, Options(**options)))


@pytest.mark.parametrize(
    "syntax",
    [
        uid.ImplicitVRLittleEndian,
        uid.ExplicitVRLittleEndian,
        uid.ExplicitVRBigEndian,
        uid.DeflatedExplicitVRLittleEndian,
    ],
)
def test_uncompressed_series_and_multi_frame(tmp_path, syntax):
    volume = noise(dtype=np.int16)
    write_series(tmp_path / "series", volume, syntax=syntax)
    header = check_reader(tmp_path / "series", volume[None]).header
    assert header.dtype == np.int16
    assert (header.unit is None) == (syntax != uid.DeflatedExplicitVRLittleEndian)
    check_reader(write(tmp_path / "frames.dcm", volume, syntax), volume[None])


ENCODERS = {
    uid.JPEGLosslessSV1: lambda frame: imagecodecs.ljpeg_encode(frame, bitspersample=12),
    uid.JPEGLSLossless: imagecodecs.jpegls_encode,
    uid.JPEG2000Lossless: lambda frame: imagecodecs.jpeg2k_encode(frame, reversible=True, codecformat="j2k"),
    uid.HTJ2KLossless: lambda frame: imagecodecs.htj2k_encode(frame, reversible=True),
}


@pytest.mark.parametrize("fragments", [1, 3])
@pytest.mark.parametrize("syntax", ENCODERS)
def test_compressed_signed_frames(tmp_path, syntax, fragments):
    if syntax == uid.HTJ2KLossless:
        skip_before("imagecodecs", "2026.1", "writing HTJ2K")
    volume = noise((3, 40, 36), np.int16) >> 4
    frames = [bytes(ENCODERS[syntax](frame.view(np.uint16) & 0xFFF)) for frame in volume]
    data = encapsulate(frames, fragments_per_frame=fragments, has_bot=False)
    path = write(tmp_path / "a.dcm", volume, syntax, BitsStored=12, PixelData=data, RescaleIntercept=-5)
    assert check_reader(path, volume[None] - 5).header.unit == (1, 1, 40, 36)


def test_a_series_may_mix_encodings(tmp_path):
    volume = noise((3, 12, 10))
    paths = write_series(tmp_path, volume)
    dataset = pydicom.dcmread(paths[1])
    dataset.compress(uid.RLELossless)
    dataset.save_as(paths[1])
    write(paths[2], volume[2].view(np.int16), ImagePositionPatient=[-10, 20, 5])
    expected = np.stack([volume[0], volume[1], volume[2].view(np.int16)])
    assert check_reader(tmp_path, expected[None]).header.dtype == np.int32


@settings(max_examples=40)
@given(
    signed=st.booleans(),
    bits=st.integers(7, 16),
    low_bit=st.integers(0, 4),
    rescales=st.lists(
        st.tuples(st.sampled_from([1, 1, -1, 3, 0.25]), st.sampled_from([0, -1024])), min_size=2, max_size=2
    ),
)
def test_values_ignore_unused_bits_and_follow_each_rescale(tmp_path_factory, signed, bits, low_bit, rescales):
    low_bit, folder = min(low_bit, 16 - bits), tmp_path_factory.mktemp("series")
    words = noise((2, 50, 47))
    words[:, 0, :4] = np.array([0, -1, 1 << bits - 1, (1 << bits - 1) - 1]) << low_bit
    numbers = words.astype(int) // 2**low_bit % 2**bits
    numbers -= signed * (numbers >= 2 ** (bits - 1)) * 2**bits
    expected = np.stack(
        [plane * slope + intercept for plane, (slope, intercept) in zip(numbers, rescales, strict=True)]
    )
    write_series(
        folder,
        words.view(np.int16 if signed else np.uint16),
        each=lambda z: {"RescaleSlope": rescales[z][0], "RescaleIntercept": rescales[z][1]},
        BitsStored=bits,
        HighBit=bits + low_bit - 1,
    )
    np.testing.assert_array_equal(read(folder)[0], expected)


@pytest.mark.parametrize(
    ("bits", "slope", "intercept", "dtype"),
    [(12, 1, 0, "u2"), (12, 1, -1024, "i2"), (16, 1, -1024, "i4"), (7, 2, 1, "u1"), (12, 1.5, 0, "f4")],
)
def test_the_dtype_is_the_smallest_that_fits(tmp_path, bits, slope, intercept, dtype):
    volume = noise((3, 300, 290)) >> 16 - bits
    write_series(tmp_path, volume, BitsStored=bits, RescaleSlope=slope, RescaleIntercept=intercept)
    assert check_reader(tmp_path, volume[None] * float(slope) + intercept).header.dtype == dtype


def test_modality_lut(tmp_path):
    lut = item()
    lut.add_new("LUTDescriptor", "SS", [200, -100, 16])
    lut.add_new("LUTData", "OW", noise((200,)).tobytes())
    path = write(tmp_path / "a.dcm", noise((12, 10), np.int16) >> 8, ModalityLUTSequence=[lut])
    dataset = pydicom.dcmread(path)
    check_reader(path, apply_modality_lut(dataset.pixel_array, dataset)[None, None])


def test_float_pixels(tmp_path):
    pixels = np.linspace(-1, 1, 120, dtype=np.float32).reshape(12, 10)
    path = write(tmp_path / "a.dcm", pixels, PixelData=None, FloatPixelData=pixels.tobytes())
    assert check_reader(path, pixels[None, None]).header.planar


def test_one_bit_frames_are_not_padded(tmp_path):
    mask = noise((4, 5, 7), np.uint8) & 1
    check_reader(write(tmp_path / "a.dcm", mask, BitsAllocated=1, BitsStored=1, PixelData=pack_bits(mask)), mask[None])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "name",
    """693_J2KI ExplVR_BigEnd J2K_pixelrep_mismatch MR_small_RLE MR_small_padded SC_jpeg_no_color_transform SC_rgb_jpeg
    SC_rgb_dcmtk_+eb+cr SC_rgb_dcmtk_+eb+cy+s2 SC_rgb_rle_16bit_2frame SC_rgb_small_odd_big_endian examples_jpeg2k
    SC_ybr_full_422_uncompressed examples_palette examples_ybr_color liver_1frame liver_expb_1frame rtdose rtdose_expb
    rtdose_rle""".split(),  # noqa: SIM905
)
def test_pydicoms_samples_read_as_in_pydicom(name):
    dataset = pydicom.dcmread(SAMPLES / f"{name}.dcm")
    values = apply_modality_lut(dataset.pixel_array, dataset) * float(dataset.get("DoseGridScaling", 1))
    expected = values.reshape(-1, dataset.Rows, dataset.Columns, dataset.SamplesPerPixel).transpose(3, 0, 1, 2)
    check_reader(SAMPLES / f"{name}.dcm", expected)


@pytest.mark.parametrize("name", ["JPGExtended", "SC_rgb_jls_lossy_line", "SC_rgb_jpeg_gdcm", "GDCMJ2K_TextGBR"])
def test_pydicoms_samples_read_as_in_simpleitk(name):
    expected = sitk.GetArrayFromImage(sitk.ReadImage(SAMPLES / f"{name}.dcm"))
    check_reader(SAMPLES / f"{name}.dcm", expected.reshape(*expected.shape[:3], -1).transpose(3, 0, 1, 2))


def test_channels_converts_palette_and_colour():
    dataset = pydicom.dcmread(SAMPLES / "examples_palette.dcm")
    colours = apply_color_lut(dataset.pixel_array, dataset) >> 8
    check_reader(SAMPLES / "examples_palette.dcm", colours.transpose(2, 0, 1)[:, None], channels=3)
    rgb = pydicom.dcmread(SAMPLES / "examples_rgb_color.dcm").pixel_array
    grey = read(SAMPLES / "examples_rgb_color.dcm", channels=1)
    np.testing.assert_allclose(grey[0, 0], rgb @ [0.299, 0.587, 0.114], atol=0.501)


def _jpeg(cut=None):
    return encapsulate([bytes(imagecodecs.jpeg8_encode(noise((32, 32), np.uint8)))[:cut]])


HUGE = {"Rows": 40000, "Columns": 40000}


@pytest.mark.parametrize(
    ("syntax", "elements", "cause"),
    [
        (uid.ExplicitVRLittleEndian, HUGE, "declares 1,600,000,000 bytes"),
        (uid.DeflatedExplicitVRLittleEndian, HUGE, "declares 1,600,000,000 bytes"),
        (uid.ExplicitVRLittleEndian, {"NumberOfFrames": 2_000_000_000}, "the limit is"),
        (uid.ExplicitVRLittleEndian, {"Rows": 8}, "NumberOfFrames is wrong"),
        (uid.ExplicitVRLittleEndian, {"ImageType": ["ORIGINAL", "MOSAIC"]}, "mosaic"),
        (uid.ExplicitVRLittleEndian, {"TotalPixelMatrixColumns": 4096}, "whole-slide"),
        (uid.RLELossless, {**HUGE, "PixelData": _jpeg()}, "may hold at most"),
        (uid.JPEGBaseline8Bit, {**HUGE, "PixelData": _jpeg()}, r"holds \(32, 32, 1\)"),
        (uid.JPEGBaseline8Bit, {"Rows": 16, "PixelData": _jpeg()}, r"holds \(32, 32, 1\)"),
        (uid.JPEGBaseline8Bit, {"NumberOfFrames": 9, "PixelData": _jpeg()}, "9 frames and it holds 1"),
        (uid.JPEGBaseline8Bit, {"PixelData": _jpeg(cut=600)}, "truncated"),
        (uid.MPEG2MPML, {"PixelData": _jpeg()}, "MPEG2.*not supported"),
    ],
)
def test_what_cannot_be_right_is_refused(tmp_path, syntax, elements, cause):
    path = save(tmp_path / "bad.dcm", image(noise((32, 32), np.uint8), syntax, **elements))
    with pytest.raises(ReadError, match=f"bad.dcm.*{cause}"):
        read(path)


@pytest.mark.parametrize("before_pixels", [True, False])
def test_a_deflate_bomb_is_refused_in_little_memory(tmp_path, before_pixels):
    data = write(tmp_path / "bomb.dcm", noise((8, 8)), uid.DeflatedExplicitVRLittleEndian).read_bytes()
    start = 144 + int.from_bytes(data[140:144], "little")
    plain = zlib.decompress(data[start:], -15)
    at = plain.index(b"\xe0\x7f\x10\x00") if before_pixels else len(plain)
    packer = zlib.compressobj(1, wbits=-15)
    pieces = [
        plain[:at],
        struct.pack("<HH2sHI", 0x29, 0x1010, b"OB", 0, 100 << 20),
        *[bytes(1 << 20)] * 100,
        plain[at:],
    ]
    (tmp_path / "bomb.dcm").write_bytes(data[:start] + b"".join(map(packer.compress, pieces)) + packer.flush())
    tracemalloc.start()
    try:
        with pytest.raises(ReadError, match=r"bomb\.dcm"):
            read(tmp_path / "bomb.dcm")
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()

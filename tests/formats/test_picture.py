import struct
import tracemalloc
import zlib

import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageFile

import voxfeed as vf
from tests.formats.conformance import check_reader
from voxfeed.errors import ReadError
from voxfeed.formats.opening import open_reader
from voxfeed.formats.reader import Options

RNG = np.random.default_rng(0)
COLOURS = RNG.integers(0, 256, (37, 51, 4), np.uint8)
MODES = {
    "png": ["1", "L", "LA", "P", "RGB", "RGBA"],
    "jpeg": ["L", "RGB", "CMYK"],
    "bmp": ["1", "L", "P", "RGB"],
    "gif": ["L", "P"],
    "webp": ["RGB", "RGBA"],
    "tiff": ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK"],
}


def picture(mode):
    if mode == "CMYK":
        return Image.frombytes(mode, (51, 37), COLOURS.tobytes())
    return Image.fromarray(COLOURS if "A" in mode else COLOURS[..., :3]).convert(mode)


def czyx(image):
    values = np.asarray(image)
    return np.moveaxis(np.atleast_3d(values * np.uint8(1)), -1, 0)[:, None]


@pytest.mark.parametrize(("kind", "mode"), [(kind, mode) for kind, modes in MODES.items() for mode in modes])
def test_agrees_with_pillow(tmp_path, kind, mode):
    path = tmp_path / "picture.dat"
    picture(mode).save(path, kind)
    with Image.open(path) as saved:
        assert check_reader(path, czyx(saved)).header.planar
        check_reader(path, czyx(saved.convert("RGB")), channels=3)
        check_reader(path, czyx(saved.convert("L")), channels=1)


@pytest.mark.parametrize("written", [{"compression": "tiff_lzw"}, {}])
def test_conversion_of_a_picture_larger_than_a_tile(tmp_path, written):
    image = Image.fromarray(RNG.integers(0, 256, (300, 400, 3), np.uint8))
    image.save(tmp_path / "a.tif", **written)
    check_reader(tmp_path / "a.tif", czyx(image.convert("L")), channels=1)


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_16_bit_png_keeps_its_bits(tmp_path, channels):
    values = RNG.integers(0, 65536, (20, 30, channels), np.uint16)
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(values))
    check_reader(tmp_path / "a.png", czyx(values))
    check_reader(tmp_path / "a.png", czyx(values[..., [0, 1, 2] if channels > 2 else [0, 0, 0]]), channels=3)


@pytest.mark.parametrize("bits", [1, 2, 4, 8])
def test_palette_png_gives_indices_despite_transparency(tmp_path, bits):
    indices = RNG.integers(0, 2**bits, (20, 31), np.uint8)
    image = Image.fromarray(indices)
    image.putpalette(RNG.bytes(3 * 2**bits))
    image.save(tmp_path / "a.png", bits=bits, transparency=0)
    check_reader(tmp_path / "a.png", czyx(indices))


def write_png(path, width, height, rows, interlaced=0):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, interlaced))
    note = chunk(b"tEXt", b"Comment\0after the pixels")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + note + chunk(b"IEND", b""))


def test_interlaced_png_with_bytes_after_its_end(tmp_path):
    path = tmp_path / "a.png"
    write_png(path, 2, 2, bytes([0, 1, 0, 2, 0, 3, 4]), interlaced=1)
    path.write_bytes(path.read_bytes() + b"\r\n")
    check_reader(path, np.array([[[[1, 2], [3, 4]]]]))


def test_png_with_too_few_rows_or_a_flipped_bit(tmp_path):
    path = tmp_path / "a.png"
    write_png(path, 3, 5, bytes([0, 1, 2, 3] * 4))
    with pytest.raises(ReadError, match=r"a\.png"):
        vf.open(path).read()
    picture("L").save(path, compress_level=0)
    data = bytearray(path.read_bytes())
    data[500] ^= 1
    path.write_bytes(data)
    with pytest.raises(ReadError, match=r"a\.png"):
        vf.open(path).read()


def test_headers_that_declare_too_much(tmp_path):
    write_png(tmp_path / "a.png", 100_000, 100_000, bytes(1000))
    picture("L").save(tmp_path / "a.jpg")
    data = (tmp_path / "a.jpg").read_bytes()
    (tmp_path / "a.jpg").write_bytes(data.replace(struct.pack(">HH", 37, 51), struct.pack(">HH", 60_000, 60_000), 1))
    for name in ("a.png", "a.jpg"):
        with pytest.raises(ReadError, match=rf"{name}.*declares"):
            vf.open(tmp_path / name)


@pytest.mark.parametrize("kind", ["png", "jpeg", "bmp", "gif"])
def test_pillows_globals_change_nothing(tmp_path, monkeypatch, kind):
    path = tmp_path / f"a.{kind}"
    picture("RGB").save(path)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert vf.open(path).read().shape[1:] == (37, 51) and Image.MAX_IMAGE_PIXELS == 10
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ReadError, match=rf"a\.{kind}.*truncated"):
        vf.open(path).read()


@pytest.mark.parametrize("kind", ["jpeg", "png", "webp"])
@pytest.mark.parametrize("orientation", [1, 6])
def test_exif_orientation_is_told_and_not_applied(tmp_path, kind, orientation):
    exif = Image.Exif()
    exif[0x0112], exif[0x010E] = orientation, "a long description " * 400
    picture("RGB").save(tmp_path / "a", kind, exif=exif, icc_profile=bytes(9000))
    with Image.open(tmp_path / "a") as saved:
        header = check_reader(tmp_path / "a", czyx(saved)).header
    assert header.meta.get("exif_orientation") == (None if orientation == 1 else orientation)


@pytest.mark.parametrize("seed", range(24))
def test_jpegs_of_every_kind_have_pillows_values(tmp_path, seed):
    rng, path = np.random.default_rng(seed), tmp_path / "a.jpg"
    image = picture(["L", "RGB", "RGB", "CMYK"][seed % 4]).resize(rng.integers(1, 200, 2).tolist())
    keep_rgb = seed % 8 == 1
    options = {"subsampling": 0 if keep_rgb else int(rng.integers(3)), "restart_marker_rows": int(rng.integers(2))}
    # The comment puts the other segments across the end of the bytes that are read first.
    image.save(path, progressive=seed % 3 == 0, keep_rgb=keep_rgb, comment=bytes(4070 - 9 * seed), **options)
    data = path.read_bytes().replace(b"\xff\xdb", b"stray\xff\xff\xdb", seed % 2)
    path.write_bytes(data + b"a trailer" * (seed % 5 == 0))
    with Image.open(path) as saved:
        np.testing.assert_array_equal(vf.open(path).read(), czyx(saved)[:, 0])
    for length in rng.integers(3, len(data) - 12, 6):
        path.write_bytes(data[:length])
        with pytest.raises(ReadError, match=r"a\.jpg.*truncated"):
            vf.open(path).read()


def test_a_jpeg_that_lacks_only_its_last_marker(tmp_path):
    picture("RGB").save(path := tmp_path / "a.jpg")
    expected = vf.open(path).read()
    path.write_bytes(path.read_bytes()[:-2] + bytes(64))
    np.testing.assert_array_equal(vf.open(path).read(), expected)


@pytest.mark.parametrize("options", [{"lossless": True}, {"save_all": True, "append_images": [picture("L")]}])
@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_lossless_and_animated_webp(tmp_path, mode, options):
    picture(mode).save(tmp_path / "a.webp", **options)
    with Image.open(tmp_path / "a.webp") as saved:
        check_reader(tmp_path / "a.webp", czyx(saved))


def test_large_mask_is_decoded_without_a_copy(tmp_path):
    mask = Image.new("1", (6000, 5000))
    mask.putpixel((5999, 4999), 1)
    mask.save(tmp_path / "mask.png")
    reader = open_reader(tmp_path / "mask.png", Options())
    out = np.empty(reader.header.shape, np.uint8)
    tracemalloc.start()
    reader.fill(tuple(slice(0, n) for n in out.shape), out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert out.sum() == out[0, 0, -1, -1] == 1
    assert max(peak, reader.header.scratch) < out.nbytes / 20

import gzip

import numpy as np
import pytest
from astropy.io import fits

from tests.formats.conformance import check_reader, read_all
from tests.formats.samples import noise, opened, refusal

IMAGE = noise((40, 50), "int16")


def save(path, *extensions, primary=None):
    fits.HDUList([primary or fits.PrimaryHDU(), *extensions]).writeto(path)
    return path


def check_against_astropy(path, hdu=0, **options):
    expected = np.array(fits.getdata(path, hdu, memmap=False), ndmin=4)
    reader = check_reader(path, expected, **options)
    assert reader.header.dtype == expected.dtype.newbyteorder("=")
    return reader


def with_card(path, card, value):
    data = path.read_bytes()
    at = data.rindex(f"{card:8}=".encode())
    path.write_bytes(data[:at] + f"{card:8}= {value:20}".ljust(80).encode() + data[at + 80 :])
    return path


@pytest.mark.parametrize("suffix", ["fits", "fits.gz"])
@pytest.mark.parametrize("dtype", ["u1", "i1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8"])
def test_every_type_keeps_its_dtype(tmp_path, dtype, suffix):
    array = noise((3, 40, 50), dtype)
    path = save(tmp_path / f"a.{suffix}", primary=fits.PrimaryHDU(array))
    assert check_reader(path, array[None]).header.dtype == array.dtype


@pytest.mark.parametrize("dtype", ["u1", "i2", "i4", "f4"])
@pytest.mark.parametrize("cards", [{"BSCALE": 0.25, "BZERO": -3.5}, {"BLANK": 7}, {"BZERO": 9, "BLANK": 7}])
@pytest.mark.filterwarnings("ignore:Invalid 'BLANK'")
def test_scaling_and_blank(tmp_path, dtype, cards):
    stored = (noise((300, 200), "u1") % 100).astype(dtype)  # several blocks of scaling in place
    hdu = fits.PrimaryHDU(stored)
    hdu.header.update(cards)
    expected = stored * float(cards.get("BSCALE", 1)) + cards.get("BZERO", 0)
    if "BLANK" in cards and dtype != "f4":
        expected[stored == 7] = np.nan
    path = save(tmp_path / "a.fits", primary=hdu)
    assert check_reader(path, expected[None, None]).header.planar
    check_against_astropy(path)


@pytest.mark.parametrize(
    ("compression", "dtype", "tile"),
    [
        ("RICE_1", "i2", None),
        ("RICE_1", "u2", (2, 16, 16)),
        ("RICE_1", "f4", (1, 20, 50)),
        ("GZIP_1", "u4", (1, 40, 50)),
        ("GZIP_2", "f8", (1, 40, 50)),
        ("HCOMPRESS_1", "i2", (1, 20, 50)),
        ("PLIO_1", "u1", (1, 20, 50)),
    ],
)
def test_tile_compression(tmp_path, compression, dtype, tile):
    array = noise((3, 40, 50), dtype)
    if array.dtype.kind == "f":
        array[0, 1, 2] = np.nan
    path = save(tmp_path / "a.fz", fits.CompImageHDU(array, compression_type=compression, tile_shape=tile))
    check_against_astropy(path, 1)


def test_scaled_tiles_in_several_units(tmp_path, monkeypatch):
    monkeypatch.setattr("voxfeed.formats.fits_tiles._SMALLEST_UNIT", 2000)
    hdu = fits.CompImageHDU(IMAGE, tile_shape=(16, 16))
    hdu.header.update(BSCALE=0.5, BZERO=3, BLANK=int(IMAGE[1, 2]))
    expected = np.where(IMAGE[1, 2] == IMAGE, np.nan, IMAGE * 0.5 + 3)
    assert check_reader(save(tmp_path / "a.fz", hdu), expected[None, None]).header.unit == (1, 1, 32, 32)


@pytest.mark.parametrize("suffix", ["fits", "fits.gz"])
def test_choosing_an_hdu(tmp_path, suffix):
    table = fits.BinTableHDU.from_columns([fits.Column("a", "PJ()", array=[np.arange(900), np.arange(5)])])
    science, errors = fits.ImageHDU(IMAGE, name="SCI"), fits.ImageHDU(IMAGE // 2, name="ERR")
    path = save(tmp_path / f"one.{suffix}", table, science, errors)
    for key, hdu in ((None, 2), ("err", 3), (3, 3)):
        check_against_astropy(path, hdu, key=key)
    refusal(path, "'SCI', 'ERR'", key=1)
    refusal(path, "no image at key=0", key=0)
    refusal(save(tmp_path / f"two.{suffix}", science, science.copy()), "several images: 1, 2.*key=1")
    refusal(save(tmp_path / f"none.{suffix}", table), "no image")
    check_against_astropy(save(tmp_path / f"primary.{suffix}", science, primary=fits.PrimaryHDU(IMAGE // 3)))


def test_a_cube_with_stokes_and_a_sloppy_header(tmp_path):
    array = noise((2, 3, 40, 50), "f4")
    hdu = fits.PrimaryHDU(array, fits.Header({"OBJECT": "M13", "OBSERVER": "Jose"}))
    path = save(tmp_path / "a.fits", primary=hdu)
    data = path.read_bytes().replace(b"Jose", b"Jos\xe9").replace(b"'M13     '", b" M13 oops ")
    path.write_bytes(data[: 2880 + array.nbytes])  # without the padding, too
    check_reader(path, array)


def test_refusals(tmp_path):
    vast = with_card(save(tmp_path / "vast.fits", primary=fits.PrimaryHDU(IMAGE)), "NAXIS1", 10**12)
    refusal(vast, "truncated")
    (zipped := tmp_path / "vast.fits.gz").write_bytes(gzip.compress(vast.read_bytes()))
    refusal(zipped, "could hold")
    refusal(with_card(save(tmp_path / "vast.fz", fits.CompImageHDU(IMAGE)), "ZNAXIS2", 10**9), "cannot hold")
    (endless := tmp_path / "endless.fits").write_bytes(vast.read_bytes().replace(b"END ", b"    "))
    refusal(endless, "no END")
    refusal(save(tmp_path / "twice.fits.gz", fits.CompImageHDU(IMAGE)), "gunzip")


def test_a_tile_that_inflates_past_its_size_is_refused(tmp_path):
    hdu = fits.CompImageHDU(np.zeros((1, 10**6), "i4"), compression_type="GZIP_1")
    path = save(tmp_path / "long.fz", hdu)
    assert not read_all(opened(path)).any()
    refusal(with_card(path, "ZNAXIS1", 10), "past its declared size")


def test_meta_keeps_a_few_cards(tmp_path):
    path = save(tmp_path / "a.fits", primary=fits.PrimaryHDU(IMAGE, fits.Header({"BUNIT": "Jy", "OTHER": 1})))
    assert opened(path).header.meta == {"format": "fits", "hdu": 0, "BUNIT": "Jy"}

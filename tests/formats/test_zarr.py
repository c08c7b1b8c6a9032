import json
import math
import shutil
import subprocess
import sys

import numcodecs
import numpy as np
import pytest
import zarr

import voxfeed as vf
from tests.formats.conformance import check_reader, fill, read_all
from tests.formats.samples import noise, opened, refusal, save_without_separator
from voxfeed import kernels
from voxfeed.errors import ReadError
from voxfeed.formats.zarr_codecs import Chunk
from voxfeed.util import compat

VOLUME = noise((20, 70, 90))


def save(path, array=VOLUME, **storage):
    zarr.create_array(path, data=array, **storage)
    return path


def save_ome(path, array, names, version=2, **multiscale):
    group = zarr.open_group(path, mode="a", zarr_format=version)
    datasets = []
    for level in range(2):
        group.create_array(f"s{level}", data=array[..., :: level + 1])
        scale = [0.5 * (axis + 1) for axis in range(array.ndim)]
        scale[-1] *= level + 1
        transforms = [{"type": "scale", "scale": scale}, {"type": "translation", "translation": [7] * array.ndim}]
        datasets.append({"path": f"s{level}", "coordinateTransformations": transforms})
    ome = {"multiscales": [{"axes": [{"name": name} for name in names], "datasets": datasets} | multiscale]}
    group.attrs.update(ome if version == 2 else {"ome": ome})
    return path


@pytest.mark.parametrize(
    ("dtype", "storage"),
    [
        ("u2", {"zarr_format": 2}),
        (">i4", {"zarr_format": 2, "order": "F", "compressors": numcodecs.Blosc()}),
        ("f2", {"zarr_format": 2, "compressors": numcodecs.GZip()}),
        ("i1", {"zarr_format": 2, "compressors": None}),
        ("f4", {}),
        ("u8", {"shards": (16, 64, 64), "compressors": zarr.codecs.BloscCodec()}),
        ("i2", {"filters": [zarr.codecs.TransposeCodec(order=(2, 0, 1))]}),
    ],
)
def test_what_zarr_writes(tmp_path, dtype, storage):
    array = noise(VOLUME.shape, dtype)
    header = check_reader(save(tmp_path / "a", array, chunks=(8, 32, 32), **storage), array[None]).header
    assert header.dtype == array.dtype.newbyteorder("=") and header.affine is None


def test_bool_and_dimension_names(tmp_path):
    mask = noise((40, 50, 3)) > 30000
    path = save(tmp_path / "a", mask, chunks=(16, 16, 2), dimension_names=["y", "x", "band"])
    assert check_reader(path, np.moveaxis(mask, -1, 0)[:, None].astype("u1")).header.planar
    check_reader(path, mask[None].astype("u1"), axes="ZYX")


@pytest.mark.parametrize(("chunks", "unit"), [((64, 64, 64), (1, 64, 64, 64)), ((2, 2, 2), (1, 32, 64, 64))])
def test_a_vast_sparse_store_is_read_by_inner_chunk(tmp_path, chunks, unit):
    shards = tuple(8 * n for n in chunks)
    array = zarr.create_array(tmp_path / "a", shape=(4096,) * 3, dtype="u1", chunks=chunks, shards=shards, fill_value=3)
    array[0, 1, 2] = 200
    reader = opened(tmp_path / "a")
    assert reader.header.unit == unit and reader.header.scratch < 2**20
    assert fill(reader, tuple(slice(0, n) for n in unit)).sum() == 3 * math.prod(unit) + 197
    assert reader.stored_windows() == [tuple(slice(0, n) for n in unit)]


@pytest.mark.parametrize("version", [2, 3])
def test_ome_levels_and_geometry(tmp_path, version):
    array = noise((2, 3, 4, 20, 30))
    outer = [{"type": "scale", "scale": [1, 1, 10, 1, 1]}]
    path = save_ome(tmp_path / "a.zarr", array, "tczyx", version, coordinateTransformations=outer)
    expected = array.reshape(6, 4, 20, 30)
    assert check_reader(path, expected).header.spacing == (15, 2, 2.5)
    for source, options in ((path, {"level": 1}), (path, {"key": "s1"}), (path / "s1", {})):
        header = check_reader(source, expected[..., ::2], **options).header
        np.testing.assert_array_equal(header.affine, [[5, 0, 0, 7], [0, 2, 0, 7], [0, 0, 15, 70], [0, 0, 0, 1]])
    refusal(path, "levels are 0 to 1", level=2)
    shutil.rmtree(path / "s1")
    refusal(path, "'s1', which is missing", level=1)


def test_ome_axes_decide_what_is_a_volume(tmp_path):
    header = check_reader(save_ome(tmp_path / "a", VOLUME, "cyx"), VOLUME[:, None]).header
    assert header.planar and header.spacing == (1, 1, 1.5)
    typed = [{"name": "dye", "type": "channel"}, {"name": "row", "type": "space"}, {"name": "col", "type": "space"}]
    check_reader(save_ome(tmp_path / "b", VOLUME, "", axes=typed), VOLUME[:, None])
    check_reader(save_ome(tmp_path / "c", VOLUME, "", axes=["x", "y", "z"]), VOLUME.T[None])


def test_series_labels_and_groups(tmp_path):
    root = zarr.open_group(path := tmp_path / "slide.zarr", zarr_format=2, attributes={"bioformats2raw.layout": 3})
    root.create_group("OME")
    refusal(path, "no image")
    save_ome(path / "0", VOLUME, "zyx")
    root.create_group("0/labels")
    save_ome(path / "0/labels/cells", VOLUME // 2, "zyx")
    check_reader(path, VOLUME[None])
    check_reader(path, VOLUME[None, ..., ::2] // 2, key="0/labels/cells", level=1)
    check_reader(path / "0", VOLUME[None] // 2, key="cells")
    refusal(path / "0", "'labels/cells'", key="nuclei")
    root.create_array("1", data=VOLUME // 3)
    refusal(path, "several images: '0', '1'")
    check_reader(path, VOLUME[None] // 3, key=1)
    refusal(path / "0", "no image at", key="../1")


@pytest.mark.parametrize("storage", [{"zarr_format": 2, "compressors": None}, {}, {"shards": VOLUME.shape}])
def test_a_truncated_chunk_is_an_error(tmp_path, storage):
    path = save(tmp_path / "cut.zarr", chunks=(10, 70, 90), **storage)
    chunk = max((file for file in path.rglob("*") if file.is_file()), key=lambda file: file.stat().st_size)
    chunk.write_bytes(chunk.read_bytes()[:-100])
    refusal(path, "cannot be read")


def save_in_units(path, compressor):
    """Eight chunks, which a window over all of them decodes in one call."""
    array = noise((128, 128, 128), "u1") // 8
    return save(path, array, chunks=(64, 64, 64), compressors=compressor), array


COMPILED_CODECS = [zarr.codecs.BloscCodec(cname="zstd", shuffle="bitshuffle"), zarr.codecs.ZstdCodec(checksum=True)]


@pytest.mark.parametrize("compressor", COMPILED_CODECS)
@pytest.mark.parametrize("is_exported", [True, False])
def test_whole_chunks_are_decoded_in_a_kernel_or_else_by_python(tmp_path, monkeypatch, compressor, is_exported):
    if not is_exported:
        monkeypatch.setattr(compat, "codec_function", lambda *_: 0)
    elif kernels.pread.AVAILABLE:
        monkeypatch.setattr(Chunk, "_decode_whole", None)
    path, array = save_in_units(tmp_path / "a", compressor)
    (path / "c/0/1/0").unlink()
    array[:64, 64:, :64] = 0
    np.testing.assert_array_equal(vf.open(path)[0, 9:99, 9:99, 9:99], array[9:99, 9:99, 9:99])


@pytest.mark.parametrize("compressor", COMPILED_CODECS)
@pytest.mark.parametrize("damage", ["empty", "header only", "cut", "too few voxels", "too many voxels", "noise"])
def test_a_damaged_chunk_among_sound_ones_is_named(tmp_path, compressor, damage):
    path, array = save_in_units(tmp_path / "a", compressor)
    sound, depth = (path / "c/1/0/1").read_bytes(), 63 if "few" in damage else 65
    other = save(tmp_path / "b", array[:depth, :64, :64], chunks=(depth, 64, 64), compressors=compressor) / "c/0/0/0"
    stored = {"empty": b"", "header only": sound[:16], "cut": sound[:-1], "noise": sound[::-1]}
    (path / "c/1/0/1").write_bytes(stored.get(damage, other.read_bytes()))
    volume = vf.open(path)
    with pytest.raises(ReadError, match=r"1.0.1: .*cannot be read"):
        volume[0, 9:99, 9:99, 9:99]
    np.testing.assert_array_equal(volume[0, 9:60, 9:99, 9:99], array[9:60, 9:99, 9:99])


@pytest.mark.parametrize(("dtype", "fill_value"), [("u2", 7), ("f4", np.nan), ("i8", -(2**62) - 1), ("?", True)])
@pytest.mark.parametrize(
    "storage",
    [
        {"zarr_format": 2},
        {"zarr_format": 2, "order": "F", "chunk_key_encoding": {"name": "v2", "separator": "/"}},
        {},
        {"chunk_key_encoding": {"name": "default", "separator": "."}},
        {"chunk_key_encoding": {"name": "v2", "separator": "."}},
        {"chunk_key_encoding": {"name": "v2", "separator": "/"}},
        {"shards": (64, 2, 64, 128), "filters": [zarr.codecs.TransposeCodec(order=(2, 0, 3, 1))]},
    ],
)
def test_absent_chunks_hold_the_fill_value_and_are_not_decoded(tmp_path, dtype, fill_value, storage):
    rng, shape = np.random.default_rng(0), (150, 3, 200, 300)
    stored = zarr.create_array(
        tmp_path / "a", shape=shape, dtype=dtype, chunks=(32, 1, 64, 64), fill_value=fill_value, **storage
    )
    places = [(0, 0, 0, 0), (149, 2, 199, 299), (64, 1, 63, 128), (31, 2, 128, 64)]
    for place in places:
        stored[place] = 0
    volume = vf.open(tmp_path / "a", axes="ZCYX")
    expected = stored[...].swapaxes(0, 1).astype(volume.dtype)
    np.testing.assert_array_equal(volume.read(), expected, strict=True)
    for z, _, y, x in places * 3:
        window = np.s_[:, max(0, z - rng.integers(70)) : z + 9, max(0, y - rng.integers(70)) : y + 9, x : x + 99]
        np.testing.assert_array_equal(vf.open(tmp_path / "a", axes="ZCYX")[window], expected[window], strict=True)
    blank = opened(tmp_path / "a", axes="ZCYX").blank_value(np.s_[0:3, 128:150, 0:128, 0:256])
    np.testing.assert_array_equal(blank, expected[0, -1, 0, 0], strict=True)
    reader = opened(tmp_path / "a", axes="ZCYX")
    rebuilt, windows = np.full(volume.shape, reader.fill_value), reader.stored_windows()
    for window in windows:
        rebuilt[window] = fill(reader, window)
    assert len(windows) == len(places)
    np.testing.assert_array_equal(rebuilt, expected, strict=True)


def test_v2_without_a_fill_value_is_blank_with_zeros(tmp_path):
    zarr.create_array(tmp_path / "a", shape=(9, 9), dtype="f4", chunks=(4, 4), fill_value=None, zarr_format=2)
    np.testing.assert_array_equal(vf.open(tmp_path / "a").read(), np.zeros((1, 9, 9), "f4"), strict=True)


@pytest.mark.parametrize("separator", [".", "/"])
def test_v2_that_does_not_name_its_separator(tmp_path, separator):
    array = VOLUME.copy()
    array[:8] = 0  # so the first chunk is absent
    check_reader(save_without_separator(tmp_path / "a", array, separator), array[None])


def test_a_store_that_is_gone_is_not_read_as_fill(tmp_path):
    reader = opened(path := save(tmp_path / "a.zarr"))
    window = tuple(slice(0, n) for n in reader.header.unit)
    fill(reader, window)
    volume = vf.open(path)
    shutil.rmtree(path)
    for read in (lambda: fill(reader, window), volume.read):
        with pytest.raises(ReadError, match="no such file"):
            read()


def test_a_chunk_may_be_a_link_but_not_a_broken_one(tmp_path):
    path = save(tmp_path / "a.zarr", chunks=(8, 32, 32))
    (path / "c/1/1/1").rename(tmp_path / "annexed")
    (path / "c/1/1/1").symlink_to(tmp_path / "annexed")
    np.testing.assert_array_equal(vf.open(path).read()[0], VOLUME)
    (tmp_path / "annexed").unlink()
    with pytest.raises(ReadError, match=r"c/1/1/1: this chunk is a link to a file that is not there"):
        vf.open(path).read()


def test_refusals(tmp_path):
    path = save(tmp_path / "bad.zarr", VOLUME[0], zarr_format=2, chunks=(70, 90), compressors=numcodecs.Zlib())
    (path / "0.0").write_bytes(numcodecs.Zlib().encode(bytes(10**7)))
    refusal(path, "cannot be read")
    metadata = json.loads((path / ".zarray").read_text())
    for change, cause in (({"chunks": [10**6] * 2}, "limit is 2.0 GiB"), ({"filters": [{"id": "pickle"}]}, "decode")):
        (path / ".zarray").write_text(json.dumps(metadata | change))
        refusal(path, cause)


FORKING = """
import multiprocessing, sys
import numpy as np
from voxfeed.formats.opening import open_reader
from voxfeed.formats.reader import Options

def total(reader):
    out = np.empty(reader.header.shape, reader.header.dtype)
    try:
        reader.fill(tuple(slice(0, n) for n in out.shape), out)
    except Exception as error:
        return error
    return out.sum()

reader = open_reader(sys.argv[1], Options())
for _ in range(2):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        print(pool.apply_async(total, [reader]).get(60))
    total(reader)
"""


def test_a_fork_works_before_and_after_reading(tmp_path):
    path = save(tmp_path / "a.zarr", np.ones((4, 5), "u1"))
    result = subprocess.run([sys.executable, "-c", FORKING, path], capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["20", "20"]


@pytest.mark.parametrize("checksum", [False, True])
def test_v2_zstd_that_names_its_checksum_option(tmp_path, checksum):
    array, path = noise((5, 20, 21)), tmp_path / "a.zarr"
    zarr.create_array(path, data=array, zarr_format=2, compressors=numcodecs.Zstd(3, checksum))
    metadata = json.loads((path / ".zarray").read_text())
    metadata["compressor"]["checksum"] = checksum  # zarr 2 writes it also when it is off
    (path / ".zarray").write_text(json.dumps(metadata))
    np.testing.assert_array_equal(read_all(opened(path))[0], array, strict=True)


def test_v3_attributes_may_hold_nan(tmp_path):
    array = noise((5, 20, 21))
    zarr.create_array(tmp_path / "a.zarr", data=array, attributes={"missing_value": float("nan")})
    np.testing.assert_array_equal(read_all(opened(tmp_path / "a.zarr"))[0], array, strict=True)


def test_a_vast_axis_is_read_and_warped_up_to_the_limit(tmp_path):
    for name, length in (("long", 10**11), ("too long", 2**63)):
        save(tmp_path / name, VOLUME[0], chunks=(70, 90), zarr_format=2)
        described = json.loads((tmp_path / name / ".zarray").read_text())
        (tmp_path / name / ".zarray").write_text(json.dumps(described | {"shape": [length, 90]}))
    refusal(tmp_path / "too long", "the limit for an axis")
    (tmp_path / "long/0.0").rename(tmp_path / f"long/{10**9}.0")
    halved = vf.Resize((None, 45))(vf.open(tmp_path / "long"))[0, 70 * 10**9 : 70 * 10**9 + 70]
    np.testing.assert_allclose(halved, VOLUME[0].reshape(70, 45, 2).mean(axis=2), rtol=1e-6)

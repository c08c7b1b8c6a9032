"""N5 against tensorstore, and .b2nd against blosc2."""

import json

import blosc2
import numpy as np
import pytest
import tensorstore

import voxfeed as vf
from tests.formats.conformance import check_reader
from tests.formats.microscope_files import write_n5
from tests.formats.samples import noise, opened, refusal

VOLUME = noise((7, 18, 21))


def n5_store(path, **options):
    metadata = {"metadata": options.pop("metadata")} if options else {}
    spec = {"driver": "n5", "kvstore": {"driver": "file", "path": str(path)}} | metadata
    return tensorstore.open(spec, **options).result()


@pytest.mark.parametrize(
    ("dtype", "compression"),
    [
        ("uint16", {"type": "raw"}),
        ("int32", {"type": "gzip"}),
        ("uint64", {"type": "gzip", "useZlib": True}),
        ("uint8", {"type": "bzip2"}),
        ("float32", {"type": "xz"}),
        ("int16", {"type": "blosc", "cname": "lz4", "clevel": 5, "shuffle": 1}),
        ("float64", {"type": "zstd"}),
    ],
)
def test_n5(tmp_path, dtype, compression):
    array = noise((2, 7, 18, 21), dtype)
    array[:, :4, :8] = 0
    metadata = {"dimensions": [21, 18, 7, 2], "blockSize": [16, 8, 4, 1], "dataType": dtype, "compression": compression}
    n5_store(path := tmp_path / "a.n5", metadata=metadata, create=True).write(array.T).result()
    assert not (path / "0/0/0/0").exists()
    if compression["type"] == "xz":  # which reserves a window of 8 MiB, and touches only a block's worth
        np.testing.assert_array_equal(vf.open(path).read(), array)
    else:
        check_reader(path, array)


def test_n5_blocks_that_are_cut_short_absent_or_damaged(tmp_path):
    array = noise((70, 80, 100))
    write_n5(path := tmp_path / "cut", array, (64, 64, 64))
    np.testing.assert_array_equal(n5_store(path).read().result().T, array)
    (path / "1/0/0").unlink()
    array[:64, :64, 64:] = 0
    reader = check_reader(path, array[None])
    assert len(reader.stored_windows()) == 7 and np.s_[0:1, 0:64, 0:64, 64:100] not in reader.stored_windows()
    (path / "0/0/0").write_bytes((path / "1/1/1").read_bytes())
    refusal(path, "0/0/0.*not that of a block")


@pytest.mark.parametrize(
    ("group", "own", "unit", "origin"),
    [
        ({"pixelResolution": {"dimensions": [1, 2, 3], "unit": "µm"}}, {"downsamplingFactors": [2, 2, 1]}, "um", None),
        ({"resolution": [1, 2, 3]}, {"downsamplingFactors": [2, 2, 1]}, None, None),
        ({}, {"resolution": [2, 4, 3], "offset": [5, 6, 7], "units": ["nm"] * 3}, "nm", [5, 6, 7]),
        (
            {},
            {"transform": {"axes": list("zyx"), "scale": [3, 4, 2], "translate": [7, 6, 5], "units": ["nm"] * 3}},
            "nm",
            [5, 6, 7],
        ),
    ],
)
def test_n5_levels_and_geometry(tmp_path, group, own, unit, origin):
    write_n5((image := tmp_path / "cells.n5/volumes/raw") / "s0", VOLUME, (4, 8, 8))
    write_n5(image / "s1", small := VOLUME[:, ::2, ::2], (4, 8, 8), **own)
    (image / "attributes.json").write_text(json.dumps(group))
    check_reader(tmp_path / "cells.n5", small[None], level=1)
    for volume in vf.open(image, level=1), vf.open(image / "s1"):
        assert (volume.spacing, volume.meta.get("unit")) == ((3, 4, 2), unit)
        assert volume.affine is None if origin is None else volume.affine[:3, 3].tolist() == origin


def test_n5_keys_and_axes(tmp_path):
    write_n5((root := tmp_path / "store") / "raw", VOLUME, (4, 8, 8), axes=["x", "y", "t"])
    write_n5(root / "labels/cells", VOLUME // 2, (4, 8, 8), compression={"type": "lz4"})
    (root / "attributes.json").write_text('{"n5": "2.0.0"}')
    refusal(root, "several images: 'labels/cells', 'raw'")
    refusal(root, "no image at key='../store'", key="../store")
    refusal(root, "no level=1", key="raw", level=1)
    refusal(root, "'lz4', cannot be decoded", key="labels")
    check_reader(root, VOLUME[[5, 1], None], key="raw", t=[5, 1])


def test_slices_beside_a_file_of_attributes_are_no_n5(tmp_path):
    for z in range(2):
        np.save(tmp_path / f"{z}.npy", VOLUME[z])
    (tmp_path / "attributes.json").write_text("[not json")
    assert vf.open(tmp_path).shape == (1, 2, 18, 21)


@pytest.mark.parametrize(
    ("dtype", "chunks", "blocks", "cparams"),
    [
        ("f4", (1, 4, 16, 16), (1, 2, 8, 8), {"codec": blosc2.Codec.ZSTD, "clevel": 8}),
        ("i1", (2, 5, 11, 21), (1, 3, 4, 10), {"codec": blosc2.Codec.LZ4, "filters": [blosc2.Filter.BITSHUFFLE]}),
        (">u2", (3, 7, 18, 21), (3, 7, 18, 21), {"codec": blosc2.Codec.BLOSCLZ}),
        ("i8", None, None, {"clevel": 0}),
    ],
)
def test_b2nd(tmp_path, dtype, chunks, blocks, cparams):
    array = noise((3, 7, 18, 21), dtype)
    array[:, :4] = 0
    blosc2.asarray(array, urlpath=str(path := tmp_path / "case.b2nd"), chunks=chunks, blocks=blocks, cparams=cparams)
    check_reader(path, array)
    check_reader(path, array[[2, 0]], c=[2, 0])


@pytest.mark.parametrize("value", [0, np.nan, 2.5])
def test_b2nd_chunks_of_one_value_and_chunks_that_were_written_again(tmp_path, value):
    make = {0: blosc2.zeros, 2.5: lambda shape, **more: blosc2.full(shape, 2.5, **more)}.get(value, blosc2.nans)
    path = tmp_path / "edited.b2nd"
    stored = make((1, 64, 64, 70), dtype="f4", urlpath=str(path), chunks=(1, 32, 32, 32), blocks=(1, 8, 32, 32))
    stored[0, 30:34, :9, 60:] = noise((4, 9, 10), "f4")
    stored[0, :2, :2, 60:] = noise((2, 2, 10), "f4")
    assert check_reader(path, stored[...]).header.unit == (1, 32, 32, 32)


def test_b2nd_that_holds_no_plain_values_is_refused(tmp_path):
    array = blosc2.asarray(VOLUME, urlpath=str(tmp_path / "a.b2nd"))
    (array + 1).save(str(path := tmp_path / "expression.b2nd"))
    refusal(path, "does not hold an array's own values")
    blosc2.SChunk(data=bytes(100), urlpath=str(path := tmp_path / "bytes.b2frame"))
    refusal(path, "does not hold an array's own values")
    cparams = {"filters": [blosc2.Filter.SHUFFLE, blosc2.Filter.BYTEDELTA], "filters_meta": [0, 0]}
    blosc2.asarray(VOLUME // 4096, urlpath=str(path := tmp_path / "plugin.b2nd"), cparams=cparams)
    assert opened(path).header.shape == (1, 7, 18, 21)
    refusal(path, "plug-in")
    np.testing.assert_array_equal(vf.open(blosc2.open(str(path))).read()[0], VOLUME // 4096)

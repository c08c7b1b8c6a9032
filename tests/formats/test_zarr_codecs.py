import json

import numcodecs
import numpy as np
import pytest
import tensorstore
import zarr

import voxfeed as vf
from tests.formats.conformance import read_all
from tests.formats.samples import noise, opened, refusal
from tests.platforms import skip_before

COMPRESSORS = [numcodecs.Blosc(name, 3, shuffle) for name, shuffle in (("zstd", 2), ("lz4", 1), ("zlib", 0))]
COMPRESSORS += [
    numcodecs.Zstd(),
    numcodecs.GZip(),
    numcodecs.Zlib(),
    numcodecs.BZ2(),
    numcodecs.LZMA(),
    numcodecs.LZ4(),
]


def random_codecs(rng, shape, depth):
    """The codecs of a cell, by the whole grammar of Zarr v3."""
    codecs = []
    for _ in range(rng.integers(3)):
        order = rng.permutation(len(shape)).tolist()
        codecs.append({"name": "transpose", "configuration": {"order": order}})
        shape = [shape[axis] for axis in order]
    layout = {"name": "bytes", "configuration": {"endian": str(rng.choice(["little", "big"]))}}
    if depth:
        inner = [n // int(rng.choice([1, 2])) for n in shape]
        settings = {
            "chunk_shape": inner,
            "codecs": random_codecs(rng, inner, depth - 1),
            "index_codecs": [layout, {"name": "crc32c"}][: rng.integers(1, 3)],
            "index_location": str(rng.choice(["start", "end"])),
        }
        return [*codecs, {"name": "sharding_indexed", "configuration": settings}]
    steps = rng.choice(["gzip", "zstd", "blosc", "crc32c"], rng.integers(3))
    return [*codecs, layout, *({"name": str(step)} for step in steps)]


@pytest.mark.parametrize("seed", range(40))
def test_what_tensorstore_writes(tmp_path, seed):
    if seed % 3:
        skip_before("tensorstore", "0.1.87", "writing transposed shards")
    rng = np.random.default_rng(seed)
    rank, dtype = int(rng.integers(2, 6)), str(rng.choice(["uint8", "int16", "float32", "uint64"]))
    shape, cell = rng.integers(1, 11, rank).tolist(), rng.choice([4, 8], rank).tolist()
    metadata = {
        "shape": shape,
        "data_type": dtype,
        "fill_value": 5,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": cell}},
        "codecs": random_codecs(rng, cell, seed % 3),
    }
    spec = {"driver": "zarr3", "kvstore": f"file://{tmp_path}", "metadata": metadata}
    store = tensorstore.open(spec, create=True, context=tensorstore.Context({"file_io_sync": False})).result()
    expected, written = np.full(shape, 5, dtype), tuple(slice(int(rng.integers(n)), n) for n in shape)
    store[written] = expected[written] = noise(shape, dtype)[written]
    reader = opened(tmp_path)
    expected = expected.reshape(reader.header.shape)
    np.testing.assert_array_equal(read_all(reader), expected, strict=True)
    for window in reader.stored_windows():
        expected[window] = 5
    assert (expected == 5).all()


@pytest.mark.parametrize("compressor", COMPRESSORS, ids=repr)
def test_a_chunk_of_the_wrong_length_is_refused(tmp_path, compressor):
    array, path = noise((300, 300)) // 64, tmp_path / "a.zarr"
    zarr.create_array(path, data=array, chunks=array.shape, zarr_format=2, compressors=compressor)
    np.testing.assert_array_equal(vf.open(path).read()[0], array)
    stored, plain = (path / "0.0").read_bytes(), array.tobytes()
    for wrong in (b"", stored[:-3], stored[:9], compressor.encode(plain[:-2]), compressor.encode(plain + b"12")):
        (path / "0.0").write_bytes(wrong)
        refusal(path, r"0\.0: this chunk cannot be read")


def test_a_flipped_bit_fails_the_checksum(tmp_path):
    zarr.create_array(path := tmp_path / "a.zarr", data=noise((9, 9)), compressors=[zarr.codecs.Crc32cCodec()])
    data = bytearray((path / "c/0/0").read_bytes())
    data[7] ^= 1
    (path / "c/0/0").write_bytes(data)
    refusal(path, "checksum")


def test_fill_values_as_bits_and_extensions(tmp_path):
    zarr.create_array(path := tmp_path / "a.zarr", shape=(4, 4), dtype="f4")
    metadata = json.loads((path / "zarr.json").read_text()) | {"fill_value": "0x3fc00000"}
    (path / "zarr.json").write_text(json.dumps(metadata | {"extra": {"must_understand": False}}))
    assert (vf.open(path).read() == 1.5).all() and opened(path).stored_windows() == []
    for change in ({"extra": {"name": "x"}}, {"storage_transformers": [{"name": "x"}]}, {"codecs": [{"name": "x"}]}):
        (path / "zarr.json").write_text(json.dumps(metadata | change))
        refusal(path, "cannot decode this array")


@pytest.mark.parametrize("folder", ["back\\slash", "100%d {0}"])
def test_odd_names_of_folders(tmp_path, folder):
    zarr.create_array(tmp_path / "a.zarr", data=noise((5, 6, 7)))
    (tmp_path / folder).mkdir()
    path = (tmp_path / "a.zarr").rename(tmp_path / folder / "a.zarr")
    np.testing.assert_array_equal(vf.open(path).read()[0], noise((5, 6, 7)))

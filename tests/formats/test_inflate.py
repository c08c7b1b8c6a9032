import gzip
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from voxfeed.errors import ReadError
from voxfeed.io.files import File
from voxfeed.io.inflate import inflate_head, inflate_into

# Noise, then zeros: one needs many reads for a piece, the other gives many pieces for a read.
DATA = np.random.default_rng(0).bytes(300_000) + bytes(900_000)
WRAPPERS = {"gzip": 31, "zlib": 15, "raw": -15}


def stored(folder, data):
    (folder / "data.bin").write_bytes(data)
    return File.at(folder / "data.bin")


def inflated(file, count, offset=0, **options):
    out = bytearray(count)
    inflate_into(file, offset, out, **options)
    return out


@settings(max_examples=30)
@given(
    st.sampled_from(list(WRAPPERS)), st.integers(0, len(DATA) - 10), st.integers(0, 9), st.sampled_from([b"", b"\n"])
)
def test_any_part_at_any_offset(tmp_path_factory, wrapper, skip, spare, after):
    file = stored(tmp_path_factory.mktemp("inflate"), b"head" + zlib.compress(DATA, 1, WRAPPERS[wrapper]) + after)
    end = len(DATA) - spare
    assert inflated(file, end - skip, 4, wrapper=wrapper, skip=skip, spare=spare) == DATA[skip:end]
    assert inflate_head(file, 4, 100, wrapper) == DATA[:100]


@pytest.mark.parametrize("after", [b"", bytes(100), b"notes"])
def test_gzip_members_are_one_stream(tmp_path, after):
    members = [gzip.compress(DATA[start : start + 65_000], 1) for start in range(0, len(DATA), 65_000)]
    file = stored(tmp_path, gzip.compress(b"") + b"".join(members) + gzip.compress(b"") + after)
    assert inflated(file, len(DATA)) == DATA


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_wrong_lengths(tmp_path, wrapper):
    packed = zlib.compress(DATA, 1, WRAPPERS[wrapper])
    with pytest.raises(ReadError, match=r"data\.bin.*inflates past"):
        inflated(stored(tmp_path, packed), len(DATA) - 1, wrapper=wrapper)
    with pytest.raises(ReadError, match=r"data\.bin.*truncated"):
        inflated(stored(tmp_path, packed), len(DATA) + 1, wrapper=wrapper)
    for lost in (1, 4, 8, 1000, len(packed) - 1):
        with pytest.raises(ReadError, match=r"data\.bin.*truncated"):
            inflated(stored(tmp_path, packed[:-lost]), len(DATA), wrapper=wrapper)


@pytest.mark.parametrize("wrapper", ["gzip", "zlib"])
def test_checksum_catches_a_flipped_bit(tmp_path, wrapper):
    packed = bytearray(zlib.compress(DATA, 0, WRAPPERS[wrapper]))
    packed[1000] ^= 1
    with pytest.raises(ReadError, match=r"data\.bin.*damaged"):
        inflated(stored(tmp_path, packed), len(DATA), wrapper=wrapper)
